# COCO detection in the layout of the 2017 download, with DETR's augmentation: a sample per image.
dataset_config:
  coco_detection:
    data_dir: ???
    annotations:
      train: annotations/instances_train2017.json
      val: annotations/instances_val2017.json
      test: annotations/image_info_test-dev2017.json
    images: {train: train2017, val: val2017, test: test2017}
    decode: {orientation: false}  # The boxes refer to the stored pixels.
    processors:
      detection_processor:
        type: detr_image_and_target
        params:
          train_image_sizes: [480, 512, 544, 576, 608, 640, 672, 704, 736, 768, 800]
          train_resize_random_sizes: [400, 500, 600]
          train_crop_size: [384, 600]
          test_image_size: 800
          max_size: 1333
    collate: {image: pad, target: list}
