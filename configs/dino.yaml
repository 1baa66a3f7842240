# DINO: two large views and eight small ones of each picture in the folder `train`. The large ones differ in their blur
# and solarizing, so each is a group: `first` and `second` are [batch, 1, 3, 224, 224], and `small` is [batch, 8, 3, 96, 96].
dataset_config:
  dino:
    data_dir: ???
    images: {train: train}
    fields: {image: image}
    processors:
      image_processor:
        type: multi_view
        params:
          views:
            first:
              transforms:
                - &large {type: RandomResizedCrop, params: {size: 224, scale: [0.4, 1.0], interpolation: bicubic}}
                - RandomHorizontalFlip
                - &jitter {type: RandomApply, params: {p: 0.8, transforms: [{type: ColorJitter, params: [0.4, 0.4, 0.2, 0.1]}]}}
                - &grey {type: RandomGrayscale, params: {p: 0.2}}
                - &blur {type: GaussianBlur, params: {kernel_size: 23}}
                - ToTensor
                - &normalize {type: Normalize, params: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}}
            second:
              transforms:
                - *large
                - RandomHorizontalFlip
                - *jitter
                - *grey
                - {type: RandomApply, params: {p: 0.1, transforms: [*blur]}}
                - {type: RandomSolarize, params: {threshold: 128, p: 0.2}}
                - ToTensor
                - *normalize
            small:
              count: 8
              transforms:
                - {type: RandomResizedCrop, params: {size: 96, scale: [0.05, 0.4], interpolation: bicubic}}
                - RandomHorizontalFlip
                - *jitter
                - *grey
                - {type: RandomApply, params: {p: 0.5, transforms: [*blur]}}
                - ToTensor
                - *normalize
