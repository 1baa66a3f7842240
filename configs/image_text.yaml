# Pictures with captions, for contrastive training of CLIP or SigLIP. Each line of train.jsonl has `image` and `text`.
model: google/siglip-base-patch16-224
dataset_config:
  image_text:
    data_dir: ???
    annotations: {train: train.jsonl, val: val.jsonl}
    fields: {image: image, text: text}
    processors:
      augment:
        type: torchvision_transforms
        params: {transforms: [{type: RandomResizedCrop, params: {size: 224, scale: [0.9, 1.0], interpolation: bicubic}}]}
      # SigLIP reads its last position, so its texts must have the length that it was trained with. CLIP's limit is 77.
      processor: {type: hf_processor, params: {model: "${model}", max_length: 64, padding: max_length}}
    pipeline: [processor]
    splits:
      train: {pipeline: [augment, processor]}
