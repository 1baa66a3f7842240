"""From a path and a few flags to the choices that make a config: the files, the task and the fields."""

import posixpath
from dataclasses import dataclass, field
from typing import Any

from mmproc.core.config import escaped
from mmproc.core.errors import ConfigError, DataError, MissingFileError, suggest
from mmproc.core.files import place_of
from mmproc.core.remote.paths import RemotePath, is_url
from mmproc.core.storage import AnyPath, storage
from mmproc.datasets.dataset import BaseDataset
from .columns import Columns, Pictures, has_usual_name
from .layout import Files, Tree, as_annotations, cannot_tell, families, family_of, split_of

NEEDS = {
    "classification": ("label",),
    "image-text": ("image", "text"),
    "chat": ("messages",),
    "detection": ("image", "target"),
    "self-supervised": ("image",),
}
"""The roles that each task cannot do without."""
_USES = {"classification": ("image", "text"), "chat": ("image",)}
_WORDS_IN_FILE_NAMES = {"detection": "instances", "image-text": "caption"}


@dataclass
class Flags:
    """What the user has said. `entry` has further keys of the config, such as `skip_rows`."""

    task: str | None = None
    model: str | None = None
    image: str | None = None
    text: str | None = None
    label: str | None = None
    images: str | None = None
    entry: dict[str, Any] = field(default_factory=dict)


@dataclass
class Proposal:
    root: AnyPath
    task: str
    columns: dict[str, Columns]
    """By split."""
    roles: dict[str, str]
    """The column of each role."""
    annotations: dict[str, Any]
    images: dict[str, str]
    pattern: str | None
    notes: list[str]
    """What the user should know."""


def propose(path: str, flags: Flags) -> Proposal:
    """Look at the data at `path`. Where that is not enough, the error names the flag that would tell."""
    if flags.task is not None and flags.task not in NEEDS:
        raise ConfigError(f"unknown task {flags.task!r}.{suggest(flags.task, NEEDS)}", "--task")
    tree, files = _find_files(path, flags)
    notes: list[str] = []
    annotations = {split: as_annotations(names, tree) for split, names in files.items()}
    images = {} if files else tree.image_folders()
    if not (annotations or images):
        raise ConfigError(
            f"{path} has no pictures, and no table, JSON file or shard. Name the file that holds the data."
        )
    columns: dict[str, Columns] = {}
    for split in annotations or images:
        try:
            columns[split] = _open(tree, {"annotations": annotations} if files else {"images": images}, split, flags)
        except (ConfigError, DataError) as error:
            if split == "train":
                raise
            notes.append(f"The split {split} is left out, since it cannot be read: {error}")
    task, roles = _task_and_roles(columns["train"], flags)
    for split in [
        split
        for split in columns
        if not any(roles.get(role) in columns[split].values for role in ("image", "text", "messages"))
    ]:
        notes.append(f"The split {split} is left out, since it has other columns.")
        del columns[split]
    places = _find_pictures(columns, roles["image"], flags, notes) if files and "image" in roles else {}
    images |= {split: place.folder or "." for split, place in places.items() if place.folder is not None}
    if name := columns["train"].split_column():
        notes.append(f"The column {name!r} names splits, but all rows are in train. Save a file for each split.")
    elif len(columns) == 1:
        notes.append("No evaluation split was found. To add one, name its data as `val`.")
    annotations, images = ({split: each[split] for split in columns if split in each} for each in (annotations, images))
    return Proposal(
        tree.root, task, columns, roles, annotations, images, (places and places["train"].pattern) or None, notes
    )


def _open(tree: Tree, files: dict[str, Any], split: str, flags: Flags) -> Columns:
    entry = escaped({"data_dir": _as_text(tree.root), **files}) | flags.entry
    return Columns(BaseDataset(entry, split).records, split, tree)


def _as_text(place: AnyPath) -> str:
    return place.url if isinstance(place, RemotePath) else str(place)


def _find_files(path: str, flags: Flags) -> tuple[Tree, Files]:
    """The folder of the data, and its files of records. There are none for a folder of pictures."""
    place = place_of(None, path)
    if isinstance(place, RemotePath) and place.suffix:  # A server need not list its folders.
        return Tree(place.parent, {}, []), {"train": [path.removeprefix(place.parent.url).lstrip("/")]}
    if not storage.is_folder(place):
        is_pattern = any(mark in place.name for mark in "*?[{") and storage.is_folder(place.parent)
        if not (is_pattern or storage.is_file(place)):
            raise MissingFileError(f"{path} was not found")
        is_inner = place.parent.name.lower() in ("annotations", "labels") or split_of(place.parent.name)
        tree = Tree.of(place.parent.parent if is_inner else place.parent)
        name = posixpath.join(place.parent.name if is_inner else "", place.name)
        return tree, family_of(name, tree.data_files)
    tree = Tree.of(place)
    found = [] if flags.entry.pop("annotations", ...) is None else families(tree.data_files)
    if any(tree.pictures.values()):
        found = [files for files in found if _may_name_pictures(tree, files, flags)]
    word = _WORDS_IN_FILE_NAMES.get(flags.task or "", "/")
    found = [files for files in found if word in posixpath.basename(files["train"][0]).lower()] or found
    if len(found) > 1:
        raise cannot_tell(
            "which file to read", [files["train"][0] for files in found], "Give its path in place of the folder's."
        )
    return tree, found[0] if found else {}


def _may_name_pictures(tree: Tree, files: Files, flags: Flags) -> bool:
    """False for a file that lies beside the pictures and is about something else, such as a list of classes."""
    try:
        columns = _open(tree, {"annotations": files["train"][0]}, "train", flags)
    except (ConfigError, DataError):
        return not files["train"][0].lower().endswith(".json")  # The error of a table is reported.
    return bool(columns.messages()) or any(
        columns.is_picture(name) or columns.pictures(name) for name in columns.values
    )


def _task_and_roles(columns: Columns, flags: Flags) -> tuple[str, dict[str, str]]:
    found = {"messages": columns.messages(), "target": "target" if columns.has_boxes() else None}
    task = flags.task or ("chat" if found["messages"] else "detection" if found["target"] else None)
    wanted = (*NEEDS[task], *_USES.get(task, ())) if task else ("image", "text", "label")
    found["image"] = columns.choose("image", flags.image, columns.is_picture) or columns.choose(
        "image", None, columns.pictures
    )
    if "text" in wanted:
        found["text"] = columns.choose("text", flags.text, lambda name: name != flags.label and columns.is_text(name))
    # Beside pictures with texts, only a column that is called a label makes the task classification.
    is_pairs = not task and found["image"] and found.get("text")
    if "label" in wanted:
        taken = list(found.values())
        found["label"] = columns.choose(
            "label",
            flags.label,
            lambda name: (
                name not in taken and columns.is_label(name) and (not is_pairs or has_usual_name("label", name))
            ),
        )
    task = task or next((task for task, needs in NEEDS.items() if all(map(found.get, needs))), "classification")
    needs = [*NEEDS[task], *["text"] * (task == "classification" and not found["image"])]
    for role in (role for role in needs if not found.get(role)):
        mends = {"messages": "Its turns need `role` and `content`.", "target": "Boxes are read from COCO's files."}
        raise cannot_tell(
            f"which column is the {role}", list(columns.values), mends.get(role, f"Name it with --{role}.")
        )
    return task, {role: name for role, name in found.items() if name and role in (*NEEDS[task], *_USES.get(task, ()))}


def _find_pictures(columns: dict[str, Columns], name: str, flags: Flags, notes: list[str]) -> dict[str, Pictures]:
    """The pictures' place for each split. One whose pictures are nowhere is taken out of `columns`."""
    places: dict[str, Pictures] = {}
    for split, own in list(columns.items()):
        found = own.pictures(name) if own.values.get(name) else [places.get("train", Pictures())]
        if flags.images:
            folder = flags.images if is_url(flags.images) else _as_text(place_of(None, flags.images))
            found = [Pictures(folder, found[0].pattern if found else None)]
        elif not found and isinstance(own.tree.root, RemotePath):
            found = [Pictures()]
        if len(found) > 1 and len({each.folder for each in found}) > 1:
            raise cannot_tell(
                "which folder has the pictures", [each.folder or "." for each in found], "Name it with --images."
            )
        if found:
            places[split] = found[0]
        elif split == "train":
            example = own.values[name][0]
            raise MissingFileError(
                f"{example!r:.80} is in no folder under {own.tree.root}. Name the pictures' folder with --images."
            )
        else:
            notes.append(f"The split {split} is left out, since its pictures were not found.")
            del columns[split]
    return places
