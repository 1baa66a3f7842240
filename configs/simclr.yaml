# SimCLR: two views of each picture in the folder `train`, as `views` of [batch, 2, 3, 224, 224].
dataset_config:
  simclr:
    data_dir: ???
    images: {train: train}
    fields: {image: image}
    processors:
      image_processor:
        type: multi_view
        params:
          views:
            views:
              count: 2
              transforms:
                - {type: RandomResizedCrop, params: {size: 224}}
                - RandomHorizontalFlip
                - {type: RandomApply, params: {p: 0.8, transforms: [{type: ColorJitter, params: [0.8, 0.8, 0.8, 0.2]}]}}
                - {type: RandomGrayscale, params: {p: 0.2}}
                - {type: RandomApply, params: {p: 0.5, transforms: [{type: GaussianBlur, params: {kernel_size: 23}}]}}
                - ToTensor
                - {type: Normalize, params: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}}
