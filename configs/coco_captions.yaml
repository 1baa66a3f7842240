# COCO captions in the layout of the 2017 download: a sample per caption, as a sentence vector and a 224×224 image.
dataset_config:
  coco_captions:
    data_dir: ???
    annotations:
      train: annotations/captions_train2017.json
      val: annotations/captions_val2017.json
    images: {train: train2017, val: val2017}
    fields: {image: file_name, text: caption, id: id, image_id: image_id}
    processors:
      text_processor:
        type: fasttext_sentence_vector
        params: {model_file: wiki.en.bin}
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
