"""Saving a bundle, and trying it against its dataset before it counts as saved."""

import shutil
from collections.abc import Iterable
from contextlib import ExitStack, chdir, suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import yaml

from ...core.config import to_plain
from ...core.errors import ConfigError, MissingFileError, config_path
from ...core.files import PathLike, find_data, require_new_folder, under
from ...core.needs import NeededFile, noting_needs
from ...core.randomness import borrowed_globals
from ..base import BaseDataset
from ..loading.shares import trial_samples
from ..members import Members
from ..needed_files import users_files
from .bundle import Bundle
from .folder import CONFIG, FILES, MANIFEST, Description, listing, origin_of
from .packing import Packer, with_paths
from .trials import compare, keys_of_stages, refuse_augmentation, result_of

_KEPT_KEYS = ("processors", "pipeline", "batch_processors", "collate", "decode", "seed")
_TRIAL_SAMPLES = 8


def save_bundle(
    dataset: BaseDataset, folder: PathLike, *, files: Iterable[PathLike] = (), allow_random: bool = False
) -> Path:
    """Save the processors of a dataset's evaluation split, with their files, into a new folder.

    `files` names more files or folders under `data_dir`, which your own processors open and no param names.
    Augmentation is refused, unless `allow_random` is set.
    """
    if not isinstance(dataset, BaseDataset):
        raise ConfigError(f"a bundle is saved from a dataset that `build_dataset` made, not from {dataset!r:.80}")
    folder = under(None, folder)
    require_new_folder(folder)
    existed = folder.exists()
    (folder / FILES).mkdir(parents=True)
    try:
        with borrowed_globals():
            description = _fill(folder, dataset, [files] if isinstance(files, str | Path) else files, allow_random)
        # Last, so that a folder which was left half written is no bundle.
        MANIFEST.write(folder, {"mmproc": version("mmproc")} | asdict(description))
    except BaseException:
        shutil.rmtree(folder / FILES)
        (folder / CONFIG).unlink(missing_ok=True)
        if not existed:
            folder.rmdir()
        raise
    return folder


def _fill(folder: Path, dataset: BaseDataset, more_files: Iterable[PathLike], allow_random: bool) -> Description:
    config = to_plain(dataset.config)
    block = {key: config[key] for key in _KEPT_KEYS if config.get(key) is not None}
    members, samples = Members(block), trial_samples(dataset, _TRIAL_SAMPLES)
    if not allow_random:
        refuse_augmentation(dataset, members, samples)
    # The processors are built and run once more, to see what they look up.
    with noting_needs() as needs:
        with config_path("dataset_config", dataset.dataset_name):
            members.attach(anew := SimpleNamespace(), dataset.data_dir, dataset.training)
        stage_keys = {} if dataset.has_own_getitem else keys_of_stages(dataset, members.stages(anew), samples)
        for look_up in needs.later:
            with suppress(MissingFileError):  # The dataset works without it too.
                look_up()

    packer, users = Packer(folder / FILES), list(users_files(needs, dataset))
    more = [NeededFile(str(name), find_data(name, dataset.data_dir, "files", folders_too=True)) for name in more_files]
    for needed in (*needs.files, *users, *more):
        packer.add(needed)
    _write_config(folder / CONFIG, dataset, with_paths(block, packer.renamed))
    opened_as_named = [file.name for file in users if file.path == under(None, file.name)]
    description = Description(
        split=dataset.dataset_type,
        files=listing(folder),
        classes={needed.name: origin_of(type(needed.processor)) for needed in needs.processors},
        full_paths=sorted({packer.renamed.get(name, name) for name in opened_as_named}),
        stage_keys=stage_keys,
        own_getitem=type(dataset).__name__ if dataset.has_own_getitem else None,
    )
    _try_elsewhere(folder, description, dataset, members, samples)
    return description


def _try_elsewhere(
    folder: Path, description: Description, dataset: BaseDataset, members: Members, samples: list[Any]
) -> None:
    expected = [(sample, result_of(dataset, sample)) for sample in samples]
    try:
        with TemporaryDirectory() as empty, ExitStack() as away:
            away.enter_context(chdir(empty))
            bundle = Bundle(folder, description)
            if dataset.has_own_getitem or dataset.records.runs_user_code:
                away.close()  # The dataset's own code may read from the working directory.
            compare(bundle, dataset, members, expected)
    except FileNotFoundError as error:
        raise MissingFileError(
            f"the processors need a file that is not in the bundle: {error}. Name it in a param. Or open it under "
            "`self.data_dir`, and list it in `files` (in the command, with --file)."
        ) from error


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
