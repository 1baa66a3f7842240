"""Which files of a folder hold the records, where the pictures lie, and which split each belongs to."""

import posixpath
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from mmproc.core.errors import ConfigError
from mmproc.core.storage import AnyPath, storage
from mmproc.datasets.sources.formats.image_folder import image_extensions
from mmproc.datasets.sources.registry import TAR_SUFFIXES, has_data_suffix

_MAX_FOLDERS, _MAX_DEPTH = 5000, 4
_SPLIT_WORD = re.compile(r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|eval|test(?:ing)?)(?![a-z])", re.I)
_NUMBER = re.compile(r"\d+-of-\d+(-[0-9a-f]{8,})?|\d+")
_NO_RECORDS = re.compile(r"metadata\.\w+|.*submission.*|(.*_stats|dataset_(infos?|dict)|state|_mmproc)\.json|.*\.txt")
Files = dict[str, list[str]]
"""By split."""


def split_of(name: str) -> str | None:
    """The split that a path names, under its usual name."""
    words = _SPLIT_WORD.findall(name)
    return next((name for name in ("train", "test") if words[-1].lower().startswith(name)), "val") if words else None


@dataclass
class Tree:
    """The pictures and the files of records below `root`, by their paths relative to it."""

    root: AnyPath
    pictures: dict[str, set[str]]
    """The names in each folder, which is listed even if it has none."""
    data_files: list[str]

    @classmethod
    def of(cls, root: AnyPath) -> "Tree":
        tree, waiting, extensions = cls(root, {}, []), deque([""]), image_extensions()
        while waiting and len(tree.pictures) < _MAX_FOLDERS:
            folder = waiting.popleft()
            names = {n: inner for n, inner in storage.listing(root / folder).items() if n[0] != "." and n != "__MACOSX"}
            own = tree.pictures[folder] = {name for name in names if name.lower().endswith(extensions)}
            stems = {posixpath.splitext(name)[0] for name in own}
            for name in sorted(names.keys() - own):
                path = posixpath.join(folder, name)
                if names[name] and path.count("/") < _MAX_DEPTH:
                    waiting.append(path)
                # A file with a picture's name is about that picture alone.
                elif has_data_suffix(root / path) and posixpath.splitext(name)[0] not in stems:
                    tree.data_files += [path] * (not _NO_RECORDS.fullmatch(name.lower()))
        return tree

    def has(self, folder: str, name: str) -> bool:
        inner, own = posixpath.split(posixpath.normpath(posixpath.join(folder, name)))
        return own in self.pictures.get(inner, ())

    def image_folders(self) -> dict[str, str]:
        """The folder of pictures for each split, if no file lists them."""
        filled = {folder for folder, names in self.pictures.items() if names}

        def inside(folder: str) -> list[str]:
            start = f"{folder}/".lstrip("/")
            return sorted(
                {start + each[len(start) :].partition("/")[0] for each in filled if each.startswith(start)} - {folder}
            )

        def unwrapped(folder: str) -> str:
            """Archives often unpack into a folder that holds just one other."""
            while folder not in filled and len(inner := inside(folder)) == 1:
                folder = inner[0]
            return folder

        if not filled:
            return {}
        top = unwrapped("")
        named = {split_of(posixpath.basename(folder)): folder for folder in reversed(inside(top))}
        if "train" not in named:
            return {"train": top or "."}
        return {split: unwrapped(named[split]) for split in ("train", "val", "test") if split in named}


def families(names: Sequence[str]) -> list[Files]:
    """The files in groups whose names differ only in a split's name and a shard's number, with the likeliest alone."""
    groups: dict[str, Files] = {}
    for name in names:
        is_shard = name.lower().endswith((*TAR_SUFFIXES, ".parquet")) or any(
            re.search(r"(?<!\d)0\d", other) for other in (name, *_numbered_like(name, names))
        )
        key = _SPLIT_WORD.sub("{}", _NUMBER.sub("*", name) if is_shard else name)
        groups.setdefault(key, {}).setdefault(split_of(name) or "train", []).append(name)
    found = {key: files for key, files in groups.items() if "train" in files} or groups
    for is_likelier in (lambda key: key.lower().endswith(TAR_SUFFIXES), lambda key: "{}" in key):
        found = {key: files for key, files in found.items() if is_likelier(key)} or found
    return [_in_order(files) for files in found.values()]


def _numbered_like(name: str, names: Sequence[str]) -> list[str]:
    """Enough of the names with other numbers to tell whether they are padded with zeros, as those of shards are."""
    return [other for other in names[:100] if _NUMBER.sub("*", other) == _NUMBER.sub("*", name)]


def family_of(name: str, names: Sequence[str]) -> Files:
    """The file `name`, and those of other splits that are named like it."""
    alike = [other for other in names if _SPLIT_WORD.sub("{}", other) == _SPLIT_WORD.sub("{}", name)]
    return _in_order({split_of(each) or "train": [each] for each in (*alike, name)})


def _in_order(files: Files) -> Files:
    """Training comes first. Data that has only another split is taken for training."""
    ordered: Files = {split: files[split] for split in ("train", "val", "test") if split in files}
    return ordered if "train" in ordered else {"train": next(iter(ordered.values()))}


def as_annotations(files: list[str], tree: Tree) -> Any:
    """One file, a pattern that matches just these files, or else their list."""
    pattern = _NUMBER.sub("*", files[0])
    is_exact = [name for name in tree.data_files if fnmatchcase(name, pattern)] == files
    return files[0] if len(files) == 1 else pattern if is_exact else files


def cannot_tell(what: str, options: Sequence[str], mend: str) -> ConfigError:
    shown = ", ".join(options[:12]) + ", …" * (len(options) > 12)
    return ConfigError(f"cannot tell {what}: {shown}. {mend}")
