# TextVQA 0.5.1 and its Rosetta OCR under the names of their downloads, with M4C's decoder targets.
# The answer vocabulary has a word a line, and starts with <pad>, <s>, </s> and <unk>.
dataset_config:
  textvqa:
    data_dir: ???
    annotations:
      train: {questions: TextVQA_0.5.1_train.json, ocr: TextVQA_Rosetta_OCR_v0.2_train.json}
      val: {questions: TextVQA_0.5.1_val.json, ocr: TextVQA_Rosetta_OCR_v0.2_val.json}
      test: {questions: TextVQA_0.5.1_test.json, ocr: TextVQA_Rosetta_OCR_v0.2_test.json}
    images: {train: train_images, val: train_images, test: test_images}
    fields:
      image: file_name
      text: question
      answers: answers
      ocr_tokens: ocr_words
      question_id: question_id
      image_id: image_id
    processors:
      text_processor:
        type: bert_tokenizer
        params:
          tokenizer_config: {type: bert-base-uncased, params: {do_lower_case: true}}
          max_seq_length: 32
      answer_processor:
        type: m4c_answer
        inputs: {answers: answers, tokens: ocr_tokens}
        params:
          vocab_file: fixed_answer_vocab_textvqa_5k.txt
          preprocessor: {type: simple_word}
          num_answers: 10
          max_length: 50
          max_copy_steps: 12
      image_processor:
        type: torchvision_transforms
        params:
          transforms:
            - {type: Resize, params: {size: [224, 224]}}
            - ToTensor
            - {type: Normalize, params: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}}
    splits:
      test:  # It has no answers.
        fields: {answers: null}
        processors: {answer_processor: null}
