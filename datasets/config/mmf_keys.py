"""The keys of MMF's dataset files that steer its own readers."""

from typing import Any

from mmproc.core.config import Mistakes
from mmproc.core.errors import ConfigError

_WITHOUT_EFFECT = {
    *("depth_first", "fast_read", "zoo_requirements", "image_key", "annotation_style", "min_captions_per_img"),
    *("features", "max_features", "return_features_info", "scene_graph_files", "data_folder", "build_attributes"),
    *("two_sentence_probability", "false_caption_probability", "use_images"),
}
"""They choose how or whence MMF reads, or matter only together with one of the switches below."""
_FEATURES = (
    "MMF's region features are pickles, which can run code and are never loaded. If you trust them, save each "
    "picture's array with np.save, read it with `fields: {image_feature: {column: ..., dtype: npy, pattern: ...}}`, "
    "and set this to false. The guide for MMF's users has the code."
)
_OWN_CODE = (
    "MMF's dataset class does this in its own code. Put the data into the records or write a processor for it, and "
    "set this to false. Or keep MMF's dataset, and give it our processors with `import mmproc.frameworks.mmf`."
)
_SWITCHES = dict.fromkeys(("use_features", "use_image_feature_masks"), _FEATURES) | dict.fromkeys(
    (
        *("use_ocr", "use_ocr_info", "use_order_vectors", "two_sentence", "false_caption", "no_unk"),
        *("return_scene_graph", "return_objects", "return_relationships", "return_history", "discriminative"),
    ),
    _OWN_CODE,
)


def without_mmf_keys(block: dict[str, Any], mistakes: Mistakes) -> dict[str, Any]:
    """An entry in our keys alone. What is switched on and cannot be followed is added to `mistakes`."""
    for key in (key for key in block if key in _SWITCHES and block[key]):
        mistakes.add(ConfigError(f"cannot be followed. {_SWITCHES[key]}", key))
    ours = {key: value for key, value in block.items() if key not in _WITHOUT_EFFECT and key not in _SWITCHES}
    if block.get("use_images") is False:
        fields = ours.get("fields") or {"image": None}
        if isinstance(fields, dict) and fields.get("image") is not None:
            mistakes.add(
                ConfigError("is false, but `fields` has `image`. Set it to true, or remove that.", "use_images")
            )
        else:
            ours |= {"images": None, "fields": fields}
    return ours
