"""Loading a model's processor with transformers, and calling it."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from mmproc.core.errors import ConfigError, nearest
from mmproc.core.files import SealedFolder
from mmproc.core.images.decoding import ImageFile
from mmproc.core.plugins import import_extra
from mmproc.core.storage import PathLike
from mmproc.processors.transformer.loading import find_model, read_settings

Inputs = dict[str, list[Any]]
"""By the library's names `text`, `images`, `audio` and `videos`: an entry for each sample. Its pictures are a list."""

# No pattern starts with a star, which would also match the checkpoints inside a training run's folder.
_FILES = (
    *("config.json", "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt", "chat_template.jinja"),
    *("tokenizer*", "qformer_tokenizer/*", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *("vocab*", "merges.txt", "bpe.codes", "spiece.model", "spm.model", "sentencepiece*.model", "tekken.json"),
    *("source.spm", "target.spm", "tiktoken.model", "chat_template.*", "additional_chat_templates/*"),
)
KEYS = {"text": ("text",), "images": ("image", "images"), "audio": ("audio",), "videos": ("video",)}
"""The keys of a sample that hold each kind of input."""
_PARTS = {"text": "tokenizer", "images": "image_processor", "audio": "feature_extractor", "videos": "video_processor"}


def transformers() -> Any:
    """The library, or an error with the command that installs it."""
    return import_extra("transformers", "transformers", "A pretrained model's processor")


def load(name: str, data_dir: PathLike | None, trusts_code: bool, options: Mapping[str, Any]) -> tuple[Any, Path]:
    """The processor, tokenizer, image processor or feature extractor of the model `name`, and its folder."""
    library = transformers()
    if "trust_remote_code" in options:
        raise ConfigError("is a param of its own", "options", "trust_remote_code")
    if trusts_code and isinstance(data_dir, SealedFolder) and not data_dir.trusts_remote_code:
        raise ConfigError(
            "would run code from the bundle. If you trust it, call load_bundle(folder, trust_remote_code=True).",
            "trust_remote_code",
        )
    folder = find_model(name, data_dir, (*_FILES, *["*.py"] * trusts_code), "model")
    try:
        loaded = getattr(library, _auto_class(folder)).from_pretrained(folder, trust_remote_code=trusts_code, **options)
    except Exception as error:  # The library refuses with any type.
        cause = " ".join(str(error).split())
        raise ConfigError(f"transformers cannot load a processor from {folder}: {cause:.500}", "model") from error
    # The library passes over a keyword that it does not know.
    settings = getattr(getattr(getattr(loaded, "image_processor", loaded), "valid_kwargs", None), "__annotations__", ())
    for key in options:
        if key not in settings and (match := nearest(key, settings, 0.9)):
            raise ConfigError(f"is no setting of this processor. Did you mean {match!r}?", "options", key)
    return loaded, folder


def _auto_class(folder: Path) -> str:
    """A part that was saved alone still names its whole processor, for whose other parts AutoProcessor would look."""
    has_tokenizer = any(any(folder.glob(pattern)) for pattern in ("tokenizer*", "vocab*", "*.model"))
    settings = read_settings(folder / "preprocessor_config.json")
    if (folder / "processor_config.json").is_file() or has_tokenizer == bool(settings):
        return "AutoProcessor"
    if has_tokenizer:
        return "AutoTokenizer"
    return "AutoFeatureExtractor" if "sampling_rate" in settings else "AutoImageProcessor"


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the library while it works on our own trial samples, which its warnings would be about."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def is_librarys(part: Any) -> bool:
    """Whether the class of `part` is the library's own, and not a user's or a model's."""
    return type(part).__module__.startswith("transformers.")


@dataclass
class Library:
    """One calling convention for whatever `load` gave, with the `options` of each call."""

    loaded: Any
    options: dict[str, Any]
    more_texts: Sequence[str] = ()
    """The keywords of further texts that go with each `text`."""
    nests_pictures: bool = True
    """Whether it takes a list of pictures for each sample, or one list for all."""

    def __post_init__(self) -> None:
        library = transformers()
        self.is_whole = isinstance(self.loaded, library.ProcessorMixin)
        bases = {"text": library.PreTrainedTokenizerBase, "videos": library.BaseVideoProcessor}
        bases["images"] = library.ImageProcessingMixin
        kind = next((kind for kind, base in bases.items() if isinstance(self.loaded, base)), "audio")
        parts = {kind: getattr(self.loaded, name, None) for kind, name in _PARTS.items()} if self.is_whole else {}
        self.parts = {kind: part for kind, part in parts.items() if part is not None} or {kind: self.loaded}
        """The part that takes each kind of input."""
        self.tokenizer: Any = self.parts.get("text")
        self.image_token: str | None = self.mark_of("images")
        if self.tokenizer is not None and self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token  # GPT-2 and Llama have none. The mask hides it.
        is_usual = not self.is_whole or type(self.loaded).__call__ is library.ProcessorMixin.__call__
        images = self.parts.get("images")
        self._takes_tensors = is_usual and is_librarys(images) and getattr(images, "backend", "") == "torchvision"

    def mark_of(self, kind: str) -> str | None:
        """The token that stands in a text for an input of this `kind`, if the model has one."""
        token = getattr(self.loaded, f"{kind.removesuffix('s')}_token", None) if self.is_whole else None
        return str(token) if token and kind in self.parts else None

    def __call__(self, inputs: Inputs, **more: Any) -> dict[str, Any]:
        """The result of one call on these samples."""
        given = {kind: list(values) for kind, values in inputs.items() if kind != "images"}
        options = self.options | more
        if any(inputs.get("images", ())):
            nested = [list(map(self._picture, own)) for own in inputs["images"]]
            given["images"] = nested if self.nests_pictures else [picture for own in nested for picture in own]
        if "audio" in given:
            options.setdefault("sampling_rate", self.parts["audio"].sampling_rate)
        if not given:
            return {}
        alone = [] if self.is_whole else [given.pop(next(iter(self.parts)))]
        return dict(self.loaded(*alone, **given, **options))

    def _picture(self, picture: Any) -> Any:
        pixels = picture.pixels() if isinstance(picture, ImageFile) else picture
        if not isinstance(pixels, np.ndarray):
            return pixels
        if self._takes_tensors and pixels.shape[1] > 4:  # The library would take a width of 3 for the channels.
            return torch.from_numpy(np.require(pixels, requirements="W")).permute(2, 0, 1)
        return Image.fromarray(pixels)
