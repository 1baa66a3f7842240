# VQA v2 under the names of its downloads, beside COCO's image folders and answers_vqa.txt, which has an answer a line.
# Questions ask about left and right, and about any part of the picture, so there is no flip or crop.
dataset_config:
  vqa2:
    data_dir: ???
    annotations:
      train:
        questions: v2_OpenEnded_mscoco_train2014_questions.json
        answers: v2_mscoco_train2014_annotations.json
      val:
        questions: v2_OpenEnded_mscoco_val2014_questions.json
        answers: v2_mscoco_val2014_annotations.json
      test:
        questions: v2_OpenEnded_mscoco_test2015_questions.json
    images: {train: train2014, val: val2014, test: test2015}
    fields: {image: file_name, text: question, answers: answers, question_id: question_id, image_id: image_id}
    processors:
      text_processor:
        type: bert_tokenizer
        params:
          tokenizer_config: {type: bert-base-uncased, params: {do_lower_case: true}}
          max_seq_length: 32
      answer_processor:
        type: vqa_answer
        params:
          vocab_file: answers_vqa.txt
          preprocessor: {type: simple_word}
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
