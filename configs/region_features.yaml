# VQA v2 on precomputed region features: for each image, a .npy file of shape (regions, width) in the folder features.
dataset_config:
  region_features:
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
    fields:
      image_feature: {column: image_id, dtype: npy, pattern: "features/COCO_train2014_{:012d}.npy"}
      text: question
      answers: answers
      question_id: question_id
      image_id: image_id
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
    collate: {image_feature: pad}
    splits:
      val:
        fields:
          image_feature: {pattern: "features/COCO_val2014_{:012d}.npy"}
      test:  # It has no answers.
        fields:
          image_feature: {pattern: "features/COCO_test2015_{:012d}.npy"}
          answers: null
        processors: {answer_processor: null}
