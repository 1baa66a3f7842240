# train.py writes the annotations into `data_dir`, and has `mmproc vocab` make words.txt and answers.txt beside them.
dataset_config:
  easy_vqa:
    data_dir: ???
    annotations: {train: train.jsonl, val: val.jsonl, test: test.jsonl}
    fields: {image: image, text: question, label: answer}
    cache: {dir: cache}  # About ten questions share a picture, which is decoded once.
    processors:
      text_processor:
        type: vocab
        params:
          max_length: 12
          preprocessor: {type: simple_sentence}
          vocab: {type: random, vocab_file: words.txt}
      answer_processor:
        type: multi_class_from_file
        params: {vocab_file: answers.txt}
        outputs: {class_index: targets}
      image_processor:
        type: torchvision_transforms
        params:
          transforms:
            - &resize {type: Resize, params: {size: 32}}
            - ToTensor
    splits:
      train:
        processors:
          image_processor:
            params:
              # No question asks where a shape is, so a flip keeps every answer true.
              transforms: [*resize, RandomHorizontalFlip, RandomVerticalFlip, ToTensor]

training: {epochs: 6, batch_size: 128, learning_rate: 0.003, workers: 1, seed: 0}
