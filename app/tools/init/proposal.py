"""From a path and a few flags to the choices that make a config: the files, the splits and the pictures' folders."""

import posixpath
from collections.abc import Sized
from dataclasses import dataclass, replace
from typing import Any

from mmproc.core.config import escaped
from mmproc.core.errors import ConfigError, DataError, MissingFileError, some_of, suggest
from mmproc.core.files import place_of
from mmproc.core.remote.paths import RemotePath, is_url
from mmproc.core.storage import AnyPath, storage
from mmproc.datasets.dataset import BaseDataset
from mmproc.datasets.sources.formats.image_folder import image_extensions
from .columns import Columns, Pictures
from .layout import Files, Tree, as_annotations, cannot_tell, families, family_of, split_of
from .task import BOXES, NEEDS, Flags, task_and_roles

_WORDS_IN_FILE_NAMES = {"detection": "instances", "image-text": "caption"}
_INPUTS = ("image", "text", "messages", "prompt")


@dataclass
class Proposal:
    root: AnyPath
    task: str
    columns: dict[str, Columns]
    """By split, as are `annotations` and `images`."""
    roles: dict[str, str]
    """The column of each role."""
    annotations: dict[str, Any]
    images: dict[str, Pictures]
    entry: dict[str, Any]
    """Further keys of the config."""
    notes: list[str]
    """What the user should know."""


def propose(path: str, flags: Flags) -> Proposal:
    """Look at the data at `path`. Where that is not enough, the error names the flag that would tell."""
    if flags.task is not None and flags.task not in NEEDS:
        raise ConfigError(f"unknown task {flags.task!r}.{suggest(flags.task, NEEDS)}", "--task")
    wants_folder = flags.entry.get("annotations", ...) is None
    flags = replace(flags, entry={key: value for key, value in flags.entry.items() if key != "annotations"})
    tree, files = _find_files(path, flags, wants_folder)
    annotations = {split: as_annotations(names, tree) for split, names in files.items()}
    folders = {} if files else tree.image_folders()
    if not (annotations or folders):
        raise ConfigError(f"{path} has no pictures, table, JSON file or shard. Name the file that holds the data.")
    entry = _settings_for(tree, files["train"][0], flags) if files else flags.entry
    columns, notes = _open_splits(tree, "annotations" if files else "images", annotations or folders, entry)
    if not (files or wants_folder):
        _refuse_unread_files(tree, columns["train"])
    task, roles = task_and_roles(columns["train"], flags)
    for split, own in list(columns.items())[1:]:
        if task == "self-supervised" or not any(roles.get(role) in own.values for role in _INPUTS):
            cause = "this task needs none" if task == "self-supervised" else "it has other columns"
            notes.append(f"The split {split} is left out, since {cause}.")
            del columns[split]
    images = {split: Pictures([folder]) for split, folder in folders.items()}
    if files and "image" in roles:
        images = _find_pictures(columns, roles["image"], flags, notes)
    annotations, images = ({split: each[split] for split in columns if split in each} for each in (annotations, images))
    proposal = Proposal(tree.root, task, columns, roles, annotations, images, entry, notes)
    notes += _remarks(proposal, tree, files)
    return proposal


def _remarks(proposal: Proposal, tree: Tree, files: Files) -> list[str]:
    """What the proposal leaves out, or may have got wrong."""
    train, label, remarks = proposal.columns["train"], proposal.roles.get("label"), []
    if train.source.labels and label:
        remarks.append(f"The classes are the names of the folders: {some_of(train.source.labels)}.")
    remarks += [
        f"No labels were found for {split}."
        for split, own in proposal.columns.items()
        if label and not own.values.get(label)
    ]
    if label and len(values := train.values[label]) < train.count:
        remarks.append(
            "Some records have no label. Give the field a `default`, or leave them out with `on_error: skip`."
        )
    if label and not train.source.labels and train.label_dtype(label) == "int64":
        numbers = [int(float(each)) for each in values]
        remarks.append(f"In {train.count:,} records, the labels run from {min(numbers)} to {max(numbers)}.")
    if proposal.task == "detection":
        remarks.append("A box's label is its category's id in the file. Those need not start at 0, and may have gaps.")
    if tree.stems and "image" not in proposal.roles:
        remarks.append("The folder's pictures are not used, since no column names them. If one does, pass --image.")
    read = {name for names in files.values() for name in names}
    if unread := [name for name in tree.data_files if name not in read]:
        remarks.append(f"These files are not read: {some_of(unread)}.")
    if name := train.split_column():
        remarks.append(f"The column {name!r} names splits, but all rows are in train. Save a file for each split.")
    elif len(proposal.columns) == 1 and proposal.task != "self-supervised":
        remarks.append("No evaluation split was found. To add one, name its data as `val`.")
    return remarks


def _open(tree: Tree, files: dict[str, Any], entry: dict[str, Any], split: str = "train") -> Columns:
    return Columns(BaseDataset(escaped({"data_dir": _as_text(tree.root), **files}) | entry, split).records, split, tree)


def _open_splits(
    tree: Tree, key: str, files: dict[str, Any], entry: dict[str, Any]
) -> tuple[dict[str, Columns], list[str]]:
    """The columns of each split that can be read, and a note for each other."""
    columns, notes = {"train": _open(tree, {key: files}, entry)}, []
    for split in list(files)[1:]:
        try:
            columns[split] = _open(tree, {key: files}, entry, split)
        except (ConfigError, DataError) as error:
            notes.append(f"The split {split} is left out, since it cannot be read: {error}")
    return columns, notes


def _settings_for(tree: Tree, file: str, flags: Flags) -> dict[str, Any]:
    """The keys that make a table of a text file, and that name its columns if its first row names a picture."""
    entry = dict(flags.entry)
    if file.lower().endswith(".txt"):
        with storage.open(tree.root / file) as stream:
            entry.setdefault("format", "tsv" if b"\t" in stream.readline(1 << 16) else "csv")
    if file.lower().endswith((".txt", ".csv", ".tsv")):
        names = list(_open(tree, {"annotations": file}, entry).values)
        if any(name.endswith(image_extensions()) for name in names):
            entry["column_names"] = [f"column_{number}" for number in range(1, len(names) + 1)]
    return entry


def _as_text(place: AnyPath) -> str:
    return place.url if isinstance(place, RemotePath) else str(place)


def _find_files(path: str, flags: Flags, wants_folder: bool) -> tuple[Tree, Files]:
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
    names = [] if wants_folder else tree.data_files
    if tree.stems:
        # A file of another split must not be taken for training if that has a folder.
        has_training = "train" in map(split_of, (*tree.pictures, *names))
        usable = [
            files for files in families(names) if not has_training or split_of(files["train"][0]) in ("train", None)
        ]
        found = [files for files in usable if _describes_pictures(tree, files["train"][0], flags)]
    else:
        found = families(names)
    word = _WORDS_IN_FILE_NAMES.get(flags.task or "", "/")
    found = [files for files in found if word in posixpath.basename(files["train"][0]).lower()] or found
    if len(found) > 1:
        options = [str(as_annotations(files["train"], tree)) for files in found]
        raise cannot_tell("which files to read", options, "Give one of these in place of the folder, or pass --task.")
    return tree, found[0] if found else {}


def _describes_pictures(tree: Tree, file: str, flags: Flags) -> bool:
    """False for a file that lies beside the pictures and is about something else, such as a list of classes."""
    try:
        columns = _open(tree, {"annotations": file}, _settings_for(tree, file, flags))
    except (ConfigError, DataError):
        return not file.lower().endswith((".json", ".txt"))  # The error of a table is reported.
    places = [place for name in columns.values for place in columns.pictures(name)]
    if file.lower().endswith(".txt") and not (places and len(columns.values) > 1):
        return False
    # The numbers of a few classes may be pictures' names by chance.
    counts = [sum(len(tree.pictures.get(folder, ())) for folder in place.folders) for place in places]
    has_ids = any(not isinstance(columns.source, Sized) or 3 * len(columns.source) > count for count in counts)
    return bool(has_ids or columns.messages() or any(map(columns.is_picture, columns.values)))


def _refuse_unread_files(tree: Tree, columns: Columns) -> None:
    """The folders' names are not the whole truth if files that cannot be read are about the pictures too."""
    is_captioned = any(name not in ("image", "label", "label_name") for name in columns.values) and (
        "text" not in columns.values or columns.is_text("text")
    )
    if not is_captioned and (unread := tree.files_about_pictures()):
        raise ConfigError(
            "these files seem to give the pictures' labels or splits, in a form that cannot be read: "
            f"{some_of(unread, 4)}. Convert them into a table for each split, with a column of file names. {BOXES} "
            "To go by the folders alone, add annotations=null to the command."
        )


def _find_pictures(columns: dict[str, Columns], name: str, flags: Flags, notes: list[str]) -> dict[str, Pictures]:
    """The pictures' place for each split. One whose pictures are nowhere is taken out of `columns`."""
    places: dict[str, Pictures] = {}
    for split, own in list(columns.items()):
        found = own.pictures(name) if own.values.get(name) else [places.get("train", Pictures())]
        if flags.images:
            folder = flags.images if is_url(flags.images) else _as_text(place_of(None, flags.images))
            found = [Pictures([folder], found[0].pattern if found else None)]
        elif not found and isinstance(own.tree.root, RemotePath):
            found = [Pictures()]
        if len(folders := list(dict.fromkeys(each.folders[0] or "." for each in found if each.folders))) > 1:
            raise cannot_tell("which folder has the pictures", folders, "Name it with --images.")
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
