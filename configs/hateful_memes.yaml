# The Hateful Memes layout: train.jsonl, dev.jsonl and test.jsonl beside the folder img.
# The text is part of the picture, so there is no random crop or flip.
dataset_config:
  hateful_memes:
    data_dir: ???
    annotations: {train: train.jsonl, val: dev.jsonl, test: test.jsonl}
    images: img
    fields: {image: img, text: text, targets: label, id: id}
    processors:
      text_processor:
        type: fasttext_sentence_vector
        params: {model_file: wiki.en.bin}
      image_processor:
        type: torchvision_transforms
        params:
          transforms:
            - {type: Resize, params: {size: [256, 256]}}
            - {type: CenterCrop, params: {size: 224}}
            - ToTensor
            - {type: Normalize, params: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}}
    splits:
      test:
        fields: {targets: null}  # It has no labels.
