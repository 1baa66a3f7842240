# What `mmproc demo` runs, on drawn shapes with captions.
dataset_config:
  demo:
    data_dir: ???
    annotations: {train: captions.jsonl}
    images: images
    fields: {image: file, text: caption, targets: shape}
    processors:
      word_processor:
        type: simple_processor
        outputs: {text: words}
      index_processor:  # Its list and its limit are too short on purpose: `mmproc preview` shows what is lost.
        type: vocab
        inputs: {tokens: words}
        outputs: {text: word_ids, tokens: null, length: null}
        params: {max_length: 5, vocab: {type: random, vocab_file: known_words.txt}}
      text_processor:
        type: fasttext_sentence_vector
        params: {model_file: vectors.bin}
      image_processor:
        type: torchvision_transforms
        params:
          transforms:
            - {type: RandomResizedCrop, params: {size: 224, scale: [0.5, 1.0]}}
            - RandomHorizontalFlip
            - ToTensor
            - GrayScale
            - {type: Normalize, params: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}}
