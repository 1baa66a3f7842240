"""Ready configs. `load_config("coco_captions")` and `includes: [coco_captions]` find them by name."""
