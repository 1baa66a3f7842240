# A folder per class under train and val, as for ImageNet.
dataset_config:
  image_folder:
    data_dir: ???
    images: {train: train, val: val}
    fields: {image: image, targets: label}
    processors:
      image_processor:
        type: torchvision_transforms
        params:
          transforms:
            - {type: Resize, params: {size: 256}}
            - {type: CenterCrop, params: {size: 224}}
            - ToTensor
            - &normalize {type: Normalize, params: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}}
    splits:
      train:
        processors:
          image_processor:
            params:
              transforms:
                - {type: RandomResizedCrop, params: {size: 224}}
                - RandomHorizontalFlip
                - ToTensor
                - *normalize
