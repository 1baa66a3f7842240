# A folder per class under train and val, with RandAugment, erasing, and either MixUp or CutMix on each training batch.
num_classes: 1000
dataset_config:
  supervised:
    data_dir: ???
    images: {train: train, val: val}
    fields: {image: image, targets: label}
    processors:
      image_processor:
        type: torchvision_transforms
        params:
          transforms:
            - {type: Resize, params: {size: 256, interpolation: bicubic}}
            - {type: CenterCrop, params: {size: 224}}
            - ToTensor
            - &normalize {type: Normalize, params: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}}
    splits:
      train:
        processors:
          image_processor:
            params:
              transforms:
                - {type: RandomResizedCrop, params: {size: 224, interpolation: bicubic}}
                - RandomHorizontalFlip
                - {type: RandAugment, params: {interpolation: bilinear}}
                - ToTensor
                - *normalize
                - {type: RandomErasing, params: {p: 0.25, value: random}}
        batch_processors:
          mix: {type: mixup_or_cutmix, params: {alpha: 0.8, cutmix_alpha: 1.0, num_classes: "${num_classes}"}}
