dataset_config:
  made:
    fields:
      id: id
      image:
        dtype: image
      text: text
    processors:
      words:
        type: vocab
        params:
          vocab:
            type: random
            vocab_file: words.txt
          preprocessor:
            type: simple_sentence
          max_length: 4
      picture:
        type: torchvision_transforms
        params:
          transforms:
          - type: Resize
            params:
              size:
              - 4
              - 4
          - ToTensor
