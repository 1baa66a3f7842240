"""Which models keep the samples of a packed row apart, given `position_ids` that restart.

Others would let the samples attend to each other without a word: those with a recurrent state or a convolution, with
ALiBi, with cross-attention, or whose code does not pass the positions on. The tests run each type that is listed here.
"""

from collections.abc import Mapping
from typing import Any

from .library import Library

TEXT_MODELS = (
    *("cohere", "cohere2", "gemma", "gemma2", "gemma3_text", "glm4", "gpt2", "gpt_neox", "gpt_oss", "granite", "llama"),
    *("ministral", "mistral", "mixtral", "olmo", "olmo2", "olmo3", "opt", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3"),
    *("qwen3_moe", "smollm3", "stablelm", "starcoder2"),
)
VISION_MODELS = {
    "idefics3": "Idefics3Processor",
    "llava": "LlavaProcessor",
    "llava_next": "LlavaNextProcessor",
    "qwen2_vl": "Qwen2VLProcessor",
    "qwen2_5_vl": "Qwen2_5_VLProcessor",
    "qwen3_vl": "Qwen3VLProcessor",
    "smolvlm": "SmolVLMProcessor",
}
"""With the class of each one's processor. Gemma 3 is left out: it masks a packed row's later pictures wrongly."""
_WITH_GRID_POSITIONS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
NEED_ONE_ROW_FOR_FLASH = ("llava", *_WITH_GRID_POSITIONS)
"""These pass the bounds of the samples in several rows to their vision encoders too, whose flash attention fails."""
_ADVICE = "If you have checked that it does, set `packable: true` on its processor"


def model_refusal(config: Mapping[str, Any]) -> str:
    """Why the model with this `config` cannot take packed rows. It is empty if it can."""
    kind, text = config.get("model_type"), (config.get("text_config") or {}).get("model_type")
    if kind in TEXT_MODELS or kind in _WITH_GRID_POSITIONS or (kind in VISION_MODELS and text in (None, *TEXT_MODELS)):
        return ""
    return f"a {text if kind in VISION_MODELS else kind!r} model is not known to keep packed samples apart. {_ADVICE}"


def packing_refusal(config: Mapping[str, Any], library: Library) -> str:
    """As `model_refusal`. A folder with no model in it is judged by the class of its processor."""
    if config.get("model_type"):
        return model_refusal(config)
    name = type(library.loaded).__name__
    if library.loaded is library.tokenizer or name in VISION_MODELS.values():
        return ""
    return f"the model of a {name} is not known to keep packed samples apart. {_ADVICE}"


def grid_merge_size(library: Library) -> int:
    """The patches along each side of a picture token, if the model places those on a grid. Otherwise 0."""
    names = {VISION_MODELS[kind] for kind in _WITH_GRID_POSITIONS}
    is_grid = any(cls.__name__ in names for cls in type(library.loaded).__mro__)
    return int(library.parts["images"].merge_size) if is_grid else 0
