"""Checking on a few samples that a bundle gives the same results as its dataset."""

from collections.abc import Mapping
from contextlib import ExitStack, chdir
from copy import copy
from itertools import pairwise, starmap
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL import Image

from mmproc.core.errors import ConfigError, MissingFileError
from mmproc.core.pipeline import NO_OBSERVER, Observer
from mmproc.core.stats import Stats
from mmproc.datasets.dataset import DatasetView, LeafView, unwrap, with_named_parts
from .folder import Description
from .inputs import values_differ
from .loading import Bundle

Row = Mapping[str, Any] | None
_EPOCHS = 4


def result_of(view: DatasetView, sample: Any, epoch: int = 0, observer: Observer = NO_OBSERVER) -> Row:
    """The processed sample in this `epoch`, or None if it is dropped."""
    return next(iter(with_named_parts(view.load([sample], view.seeding(epoch), observer)).rows()), None)


def refuse_augmentation(view: LeafView, samples: list[Any]) -> None:
    """Raise if the dataset's results change from epoch to epoch.

    In an evaluation split only pictures are compared, because evaluation may mask tokens or sample answers.
    """
    stages = view.stages if view.training and view.source is not None else []
    # Whether a user's code is random shows only when it is run.
    varying = [repr(stage.name) for stage in stages if not stage.deterministic and not stage.runs_user_code]
    for sample in () if varying else samples:
        rows = [result_of(view, sample, epoch) for epoch in range(_EPOCHS)]
        rows = rows if view.training else [pictures_of(row) for row in rows if row]
        varying += filter(None, starmap(_difference, pairwise(rows)))
    if varying:
        raise ConfigError(
            f"in the split {view.split!r}, {varying[0]} may change at random, so a model would get augmented "
            "inputs. Save an evaluation split that has fixed steps, or pass --allow-random. If there is none, add "
            "`val` beside `train` under `annotations` or `images`, with the same value."
        )


def pictures_of(row: Mapping[str, Any]) -> Mapping[str, Any]:
    return {key: value for key, value in row.items() if isinstance(value, Image.Image) or getattr(value, "ndim", 0) > 2}


def verify(folder: Path, description: Description, view: LeafView, samples: list[Any]) -> None:
    """Load the bundle in an empty working directory, and compare its results with the dataset's."""
    expected = [result_of(view, sample) for sample in samples]
    try:
        with TemporaryDirectory() as empty, ExitStack() as in_empty_folder:
            in_empty_folder.enter_context(chdir(empty))
            bundle = Bundle(folder, description, trust_remote_code=True)  # The dataset has run that code.
            if view.source is None or view.source.runs_user_code:
                in_empty_folder.close()  # The dataset's own code may read from the working directory.
            for row, sample in zip(expected, samples, strict=True):
                if difference := _difference(row, row and _result_of_bundle(bundle, view, sample)):
                    raise ConfigError(
                        f"the bundle and the dataset differ in {difference}. A bundle is built from the config, so it "
                        "lacks any change that was made to a processor afterwards, and any file that is not declared."
                    )
    except FileNotFoundError as error:
        raise MissingFileError(
            f"the processors need a file that is not in the bundle: {error}. Name it in a param. Or open it under "
            "`self.data_dir`, and list it in `files` (in the command, with --file)."
        ) from error


def _result_of_bundle(bundle: Bundle, view: LeafView, sample: Any) -> Row:
    if view.source is not None:
        raw = view.dataset.reader.read([sample], view.seeding(), Stats())
        return bundle(raw.rows()[0], index=raw.indices[0])
    # The dataset calls its members itself, so a copy of it is given the bundle's.
    dataset = copy(view.dataset)
    for name in view.processors:
        setattr(dataset, name, getattr(bundle, name))
    return result_of(unwrap(dataset), sample)


def _difference(left: Row, right: Row) -> str | None:
    if left is None or right is None:
        return None if left is right else "whether a sample is kept"
    return next((repr(key) for key in (*left, *right) if values_differ(left, right, key)), None)
