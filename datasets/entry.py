"""One entry of `dataset_config`, for one split."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..core.config import as_omegaconf, load_plugins, merge, to_plain
from ..core.errors import ConfigError, nearest, suggest
from ..core.params import convert, param
from ..processors.image.decoding import DEFAULT_DECODING, DecodeParams

_PER_SPLIT = ("annotations", "images")
_ROLES = {"src", "tgt", "align", "questions", "answers", "ocr"}


@dataclass
class FieldSpec:
    column: str | int | None = param("The column. By default, the one named like the field.", None)
    dtype: str | None = param("`image`, `npy`, `str`, `json`, or a tensor type such as `int64` or `float32`.", None)
    pattern: str | None = param("A text with `{}` for the value, such as `{:012d}.jpg`.", None)


@dataclass
class CacheParams:
    dir: str = param("The folder, relative to `data_dir`.")
    max_gb: float = param("The folder never grows past this many gigabytes.", 20.0, minimum=0)


@dataclass
class ParallelFiles:
    src: str = param("One sentence per line.")
    tgt: str | None = param("Their translations, line by line.", None)
    align: str | None = param("Word alignments in Pharaoh format, such as `0-0 1-2`.", None)


@dataclass
class QuestionFiles:
    questions: str = param("The questions of VQA v2 or TextVQA.")
    answers: str | None = param("VQA's annotations, joined by `question_id`.", None)
    ocr: str | None = param("The words in each image, joined by `image_id`.", None)


@dataclass
class Entry:
    type: str | None = param("The name of a registered dataset class.", None)
    data_dir: str | None = param("The folder that the other paths are relative to.", None)
    annotations: str | list[str] | dict[str, Any] | None = param("Files, glob patterns, or role: file.", None)
    encoding: str = param("The encoding of the annotation files.", "utf-8")
    skip_rows: int = param("Lines to leave out at the top of each file, such as a title.", 0, minimum=0)
    delimiter: str | None = param("What separates a table's cells. Default: told from its first line.", None)
    column_names: list[str] | None = param("The columns of a table that has no header.", None)
    quotes: bool = param("False if a table's double quotes are plain text.", True)
    images: str | None = param("The folder of the images. Without `annotations`, its files are the records.", None)
    fields: dict[str, str | int | FieldSpec | None] | None = param("Sample key: column. Default: all columns.", None)
    processors: dict[str, Any] | None = param("Member name: `{type, params}`.", None)
    pipeline: list[str] | None = param("The members to run, in order. Default: all but decoders.", None)
    batch_processors: dict[str, Any] | None = param("Like `processors`, but run on the collated batch.", None)
    decode: DecodeParams = param("How image files become RGB pictures.", DEFAULT_DECODING)
    cache: CacheParams | None = param("Keep decoded pixels and costly results on disk.", None)
    stream: bool = param("Read the records front to back, with no index. Tar shards always are.", False)
    collate: dict[str, Any] | None = param("Field: how its values of unlike sizes are put into a batch.", None)
    on_error: Literal["raise", "skip"] = param("What to do with a bad record or image.", "raise")
    max_errors: int = param("With `skip`: more faults than this in one epoch are an error.", 100, minimum=0)
    seed: int = param("The seed of all draws, unless the loader is given one.", 0)

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise ConfigError(f"unknown encoding {self.encoding!r}. Try cp1252 or utf-16.", "encoding") from None
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n '):
            raise ConfigError(
                f'must be one character, and no space or quote; got {self.delimiter!r}. Write a tab as "\\t".',
                "delimiter",
            )


def is_training(split: str) -> bool:
    return split.lower().startswith("train")


def has_own_data(block: Mapping[str, Any], split: str) -> bool:
    """The entry names files for this very split. If it names none at all, it overrides something for it."""
    merged, own = with_split_overrides(block, split), (block.get("splits") or {}).get(split)
    key = "annotations" if merged.get("annotations") else "images"
    files = merged.get(key)
    return bool(isinstance(files, dict) and files.get(split)) or (own is not None and (key in own or not files))


def evaluation_split(block: Mapping[str, Any]) -> str:
    """The first split that is not for training, if one can be built."""
    listed = [name for key in _PER_SPLIT if _by_split(block.get(key)) for name in block[key]]
    names = [*listed, *(block.get("splits") or ())]
    usable = [name for name in names if has_own_data(block, name)] if listed else names
    return str(min(usable, key=is_training, default="train"))


def find_entry(config: Any, name: str | None) -> tuple[str, Any]:
    """The dataset's name and its block, with the config's plugins loaded."""
    config = as_omegaconf(config)
    load_plugins(config)
    datasets = config.get("dataset_config")
    if not isinstance(datasets, Mapping) or not datasets:
        raise ConfigError(f"the config has no `dataset_config` with a dataset in it. Its keys are: {list(config)}")
    if name is None and len(datasets) > 1:
        raise ConfigError(f"name one of the datasets: {', '.join(map(str, datasets))}", "dataset_config")
    name = str(next(iter(datasets))) if name is None else name
    if name not in datasets:
        raise ConfigError(f"there is no dataset {name!r}.{suggest(name, datasets)}", "dataset_config")
    return name, to_plain(datasets[name])


def with_split_overrides(block: Any, split: str) -> dict[str, Any]:
    block = convert(to_plain(block) or {}, dict[str, Any])
    overrides = convert({"splits": block.pop("splits", None) or {}}, dict[str, dict[str, dict[str, Any] | None]])
    listed = {name for key in _PER_SPLIT if _by_split(block.get(key)) for name in block[key]}
    for name in overrides["splits"]:
        own_files = any(key in (overrides["splits"][name] or ()) for key in _PER_SPLIT)
        if (
            listed
            and name not in listed
            and not own_files
            and (match := _near_split(name, listed, overrides["splits"]))
        ):
            raise ConfigError(f"there is no split {name!r}. Did you mean {match!r}?", "splits", name)
    merged: dict[str, Any] = merge(block, overrides["splits"].get(split) or {})
    return merged


def _near_split(name: str, listed: set[str], overridden: Mapping[str, Any]) -> str | None:
    """An override for a split that has no files is harmless, unless it was meant for one that has."""
    return nearest(name, listed - set(overridden) - {"train"}, cutoff=0.45)


def with_split_files(block: dict[str, Any], split: str) -> dict[str, Any]:
    """The block with only this split's `annotations` and `images`."""
    chosen = dict(block)
    for key in _PER_SPLIT:
        if _by_split(block.get(key)):
            available = [name for name, files in block[key].items() if files]
            if split not in available:
                raise ConfigError(f"there is no split {split!r}.{suggest(split, available)}", key)
            chosen[key] = block[key][split]
    if isinstance(chosen.get("images"), list) and len(set(map(str, chosen["images"]))) == 1:
        chosen["images"] = chosen["images"][0]  # MMF lists the folder once per annotation file.
    return chosen


def _by_split(files: Any) -> bool:
    return isinstance(files, dict) and not (files and files.keys() <= _ROLES)
