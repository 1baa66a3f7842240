"""Which files of a folder hold the records, where the pictures lie, and which split each belongs to."""

import posixpath
import re
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from mmproc.core.errors import ConfigError, some_of
from mmproc.core.storage import AnyPath, storage
from mmproc.datasets.sources.formats.image_folder import image_extensions, visible_names
from mmproc.datasets.sources.registry import TAR_SUFFIXES, has_data_suffix

_MAX_FOLDERS, _MAX_DEPTH = 5000, 4
_SPLIT_WORD = re.compile(r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|eval|test(?:ing)?)(?![a-z])", re.I)
_NUMBER = re.compile(r"\d+-of-\d+(-[0-9a-f]{8,})?|\d+")
_NO_RECORDS = re.compile(r"metadata\.\w+|.*submission.*|(.*_stats|dataset_(infos?|dict)|state|_mmproc)\.json")
_NOTES = (".txt", ".xml", ".json", ".jsonl", ".csv", ".tsv")
_MAX_NOTES_READ, _BYTES_READ = 50, 1 << 16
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
    notes: list[str] = field(default_factory=list)
    """All files of text, whether or not they hold records."""

    @classmethod
    def of(cls, root: AnyPath) -> "Tree":
        tree, waiting, extensions = cls(root, {}, []), deque([""]), image_extensions()
        while waiting and len(tree.pictures) < _MAX_FOLDERS:
            folder = waiting.popleft()
            files, folders = visible_names(root / folder)
            tree.pictures[folder] = {name for name in files if name.lower().endswith(extensions)}
            inner = [posixpath.join(folder, name) for name in sorted(folders)]
            waiting += [path for path in inner if path.count("/") < _MAX_DEPTH]
            for name in sorted(set(files) - tree.pictures[folder]):
                path = posixpath.join(folder, name)
                if name.lower().endswith(_NOTES):
                    tree.notes.append(path)
                if has_data_suffix(root / path) and not _NO_RECORDS.fullmatch(name.lower()):
                    tree.data_files.append(path)
        # A file with a picture's name is about that picture alone. A text file is a table only if it lies near the top.
        tree.data_files = [
            path
            for path in tree.data_files
            if not (_stem(path) in tree.stems and path.lower().endswith(_NOTES))
            and not (path.lower().endswith(".txt") and (path.count("/") > 1 or not tree.stems))
        ]
        return tree

    @cached_property
    def stems(self) -> set[str]:
        """The pictures' names without their extensions."""
        return {_stem(name) for names in self.pictures.values() for name in names}

    def files_about_pictures(self) -> list[str]:
        """The files of text that have a picture's name, or that list several. Short names may match by chance."""
        found = [path for path in self.notes if _stem(path) in self.stems]
        for path in [path for path in self.notes if _stem(path) not in self.stems][:_MAX_NOTES_READ]:
            with storage.open(self.root / path) as file:
                words = set(re.findall(r"[\w-]+(?:\.\w+)?", file.read(_BYTES_READ).decode(errors="replace")))
            found += [path] * (sum(len(word) > 4 and _stem(word) in self.stems for word in words) > 1)
        return found

    def has(self, folder: str, name: str) -> bool:
        inner, own = posixpath.split(
            posixpath.normpath(posixpath.join(folder, name)).removeprefix(f"../{self.root.name}/")
        )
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


def _stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def numbered_like(name: str, names: Iterable[str]) -> list[str]:
    """The names that differ from `name` in their numbers at most."""
    return [other for other in names if _NUMBER.sub("*", other) == _NUMBER.sub("*", name)]


def families(names: Sequence[str]) -> list[Files]:
    """The files in groups whose names differ only in a split's name and a shard's number, with the likeliest alone."""
    groups: dict[str, Files] = {}
    for name in names:
        # Shards' numbers are padded with zeros, unlike those of years or versions.
        is_shard = name.lower().endswith((*TAR_SUFFIXES, ".parquet")) or any(
            re.search(r"(?<!\d)0\d", other) for other in (name, *numbered_like(name, names[:100]))
        )
        key = _SPLIT_WORD.sub("{}", _NUMBER.sub("*", name) if is_shard else name)
        groups.setdefault(key, {}).setdefault(split_of(name) or "train", []).append(name)
    found = {key: files for key, files in groups.items() if "train" in files} or groups
    for is_likelier in (lambda key: key.lower().endswith(TAR_SUFFIXES), lambda key: "{}" in key):
        found = {key: files for key, files in found.items() if is_likelier(key)} or found
    return [_in_order(files) for files in found.values()]


def family_of(name: str, names: Sequence[str]) -> Files:
    """The files of each split that are named like `name`. It may be a pattern, or one of N shards for all of them."""
    pattern = _SPLIT_WORD.sub("{}", _NUMBER.sub(lambda number: "*" if "-of-" in number[0] else number[0], name))
    found: Files = {}
    for other in names:
        if (alike := _SPLIT_WORD.sub("{}", other)) == pattern or fnmatchcase(alike, pattern):
            found.setdefault(split_of(other) or "train", []).append(other)
    own = split_of(name) or "train"
    return _in_order(found if "*" in pattern and own in found else found | {own: [name]})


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
    return ConfigError(f"cannot tell {what}: {some_of(options)}. {mend}")
