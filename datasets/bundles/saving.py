"""Saving a bundle, and trying it against its dataset before it counts as saved."""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import yaml

from ...core.chunk import Chunk
from ...core.config import to_plain
from ...core.errors import ConfigError, MissingFileError, config_path
from ...core.files import PathLike, find_data, require_new_folder, under
from ...core.item import Item
from ...core.needs import NeededFile, Needs, noting_needs
from ...core.pipeline import Pipeline
from ...core.randomness import Draws, borrowed_globals
from ...core.sample import Sample
from ...core.stage import Stage
from ...core.stats import Stats
from ..base import BaseDataset
from ..build import attach_block
from ..encoding import NotStorable, encode
from ..loading.shares import trial_samples
from ..members import Members
from .bundle import Bundle
from .folder import CONFIG, FILES, MANIFEST, Description, listing, origin_of
from .packing import Packer, users_files, with_paths

_KEPT_KEYS = ("processors", "pipeline", "batch_processors", "collate", "decode", "seed")
_TRIAL_SAMPLES = 8
_TRIAL_EPOCHS = 4


def save_bundle(dataset: BaseDataset, folder: PathLike, *, files: Iterable[PathLike] = ()) -> Path:
    """Save the processors of a dataset's evaluation split, with their files, into a new folder.

    `files` names more files or folders under `data_dir`, which your own processors open and no param names.
    """
    if not isinstance(dataset, BaseDataset):
        raise ConfigError(f"a bundle is saved from a dataset that `build_dataset` made, not from {dataset!r:.80}")
    folder = under(None, folder)
    require_new_folder(folder)
    existed = folder.exists()
    (folder / FILES).mkdir(parents=True)
    try:
        with borrowed_globals():
            description = _fill(folder, dataset, [files] if isinstance(files, str | Path) else files)
        # Last, so that a folder which was left half written is no bundle.
        MANIFEST.write(folder, {"mmproc": version("mmproc")} | asdict(description))
    except BaseException:
        shutil.rmtree(folder / FILES)
        (folder / CONFIG).unlink(missing_ok=True)
        if not existed:
            folder.rmdir()
        raise
    return folder


def _fill(folder: Path, dataset: BaseDataset, more_files: Iterable[PathLike]) -> Description:
    config = to_plain(dataset.config)
    block = {key: config[key] for key in _KEPT_KEYS if config.get(key) is not None}
    samples = [] if dataset.has_own_getitem else trial_samples(dataset, _TRIAL_SAMPLES)
    if dataset.training:
        _refuse_augmentation(dataset, samples)
    needs, keys_used = _rehearse(dataset, block, samples)

    packer = Packer(folder / FILES)
    users = list(users_files(needs, dataset.data_dir))
    more = [NeededFile(str(name), find_data(name, dataset.data_dir, "files", folders_too=True)) for name in more_files]
    for needed in (*needs.files, *(file for file, _ in users), *more):
        packer.add(needed)
    _write_config(folder / CONFIG, dataset, with_paths(block, packer.renamed))
    description = Description(
        split=dataset.dataset_type,
        files=listing(folder),
        classes={needed.name: origin_of(type(needed.processor)) for needed in needs.processors},
        full_paths=sorted({packer.renamed.get(file.name, file.name) for file, as_it_is in users if as_it_is}),
        keys_used=keys_used,
        own_getitem=type(dataset).__name__ if dataset.has_own_getitem else None,
    )
    try:
        _compare(Bundle(folder, description), dataset, samples)
    except FileNotFoundError as error:
        raise MissingFileError(
            f"the processors need a file that no param names: {error}. "
            "List it, relative to `data_dir`, in `files` (in the command, with --file)."
        ) from error
    return description


def _result(dataset: BaseDataset, sample: Any, epoch: int = 0) -> Mapping[str, Any] | None:
    return next(iter(dataset.run([sample], Draws(dataset.seed, epoch), Stats()).rows()), None)


def _refuse_augmentation(dataset: BaseDataset, samples: list[Any]) -> None:
    for sample in samples:
        first = _result(dataset, sample)
        for epoch in range(1, _TRIAL_EPOCHS):
            if difference := _difference(first, _result(dataset, sample, epoch)):
                raise ConfigError(
                    f"in the split {dataset.dataset_type!r}, {difference} changes at random, so a model would get "
                    "augmented inputs. Save an evaluation split, such as `val`."
                )


def _rehearse(dataset: BaseDataset, block: dict[str, Any], samples: list[Any]) -> tuple[Needs, dict[str, list[str]]]:
    """Builds and runs the processors once more, to see what they look up and which keys they read."""
    keys_used: dict[str, list[str]] = {}
    with noting_needs() as needs:
        with config_path("dataset_config", dataset.dataset_name):
            attach_block(holder := SimpleNamespace(), block, dataset.dataset_type, dataset.data_dir)
        chunk = dataset.reader.read(samples, Draws(dataset.seed), Stats()) if samples else Chunk([], {})
        for stage in Members(block).stages(holder):
            if used := _keys_read(stage, chunk):
                keys_used[stage.name] = used
            chunk = Pipeline([stage]).run(chunk)
        for look_up in needs.later:
            with suppress(MissingFileError):  # The dataset works without it too.
                look_up()
    return needs, keys_used


def _keys_read(stage: Stage, chunk: Chunk) -> list[str]:
    if stage.batched or stage.inputs or stage.reads is not None or getattr(stage.processor, "wants_bare_value", False):
        return []
    items = [Item(row) for row in chunk.rows()]
    for item in items:
        with suppress(Exception):  # The stage's own run reports it.
            stage.processor(item)
    return sorted({key for item in items for key in item.read})


def _write_config(file: Path, dataset: BaseDataset, block: dict[str, Any]) -> None:
    if not dataset.has_own_getitem and (names := dataset.fields.names):
        dtypes = dataset.fields.dtypes
        block = {"fields": {key: {"dtype": dtypes[key]} if key in dtypes else key for key in names}} | block
    try:
        text = yaml.safe_dump({"dataset_config": {dataset.dataset_name: block}}, sort_keys=False, allow_unicode=True)
    except yaml.representer.RepresenterError as error:
        raise ConfigError(
            f"the config holds the Python object {error.args[1]!r:.80}, and a bundle holds no code. "
            "Register it as a processor, and name that."
        ) from None
    file.write_bytes(text.encode())


def _compare(bundle: Bundle, dataset: BaseDataset, samples: list[Any]) -> None:
    for sample in samples:
        raw = dataset.reader.read([sample], Draws(dataset.seed), Stats())
        if (expected := _result(dataset, sample)) is None:
            continue
        if difference := _difference(expected, bundle(raw.rows()[0], index=raw.indices[0])):
            raise ConfigError(
                f"for {raw.describe(raw.indices[0])}, the bundle and the dataset differ in {difference}. A bundle is "
                "built from the config, so it lacks any change that was made to a processor afterwards."
            )


def _difference(left: Mapping[str, Any] | None, right: Mapping[str, Any] | None) -> str | None:
    if left is None or right is None:
        return None if left is right else "whether a sample is kept"
    for key in (*left, *right):
        with suppress(NotStorable):
            if key not in left or key not in right or _as_bytes(left[key]) != _as_bytes(right[key]):
                return repr(key)
    return None


def _as_bytes(value: Any) -> bytes:
    return encode(Sample(value=value))  # As in a sample, where any mapping becomes a Sample.
