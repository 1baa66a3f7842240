"""Trying a dataset on a few samples, to learn what its stages need and whether a bundle can stand for it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import pairwise, starmap
from typing import Any

from PIL import Image

from ...core.chunk import Chunk, resolved
from ...core.errors import ConfigError
from ...core.pipeline import Pipeline
from ...core.sample import Sample
from ...core.stage import Stage
from ...core.stats import Stats
from ..base import BaseDataset
from ..encoding import NotStorable, encode
from ..loading.fetching import draws_of, fetch_records
from ..members import Members, runs_user_code
from ..reading import own_copy
from .bundle import Bundle

Row = Mapping[str, Any] | None
_EPOCHS = 4


def result_of(dataset: BaseDataset, sample: Any, epoch: int = 0) -> Row:
    return _only_row(fetch_records(dataset, [sample], draws_of(dataset, epoch), Stats()))


def _only_row(chunk: Chunk) -> Row:
    return next(iter(chunk.rows()), None)


def _raw(dataset: BaseDataset, sample: Any) -> Chunk:
    return dataset.reader.read([sample], draws_of(dataset), Stats())


def refuse_augmentation(dataset: BaseDataset, members: Members, samples: list[Any]) -> None:
    """Evaluation may mask tokens or sample answers, but a picture that changes there is a forgotten override."""
    stages = members.stages(dataset) if dataset.training and not dataset.has_own_getitem else []
    # Of users' code, only trying can tell that it draws.
    drawing = [repr(stage.name) for stage in stages if not stage.deterministic and not runs_user_code(stage)]
    for sample in () if drawing else samples:
        rows = [result_of(dataset, sample, epoch) for epoch in range(_EPOCHS)]
        rows = rows if dataset.training else [_pictures(row) for row in rows if row]
        drawing += filter(None, starmap(_difference, pairwise(rows)))
    if drawing:
        raise ConfigError(
            f"in the split {dataset.dataset_type!r}, {drawing[0]} may change at random, so a model would get augmented "
            "inputs. Save an evaluation split that has fixed steps under `splits`, or pass --allow-random."
        )


def _pictures(row: Mapping[str, Any]) -> Row:
    return {key: value for key, value in row.items() if isinstance(value, Image.Image) or getattr(value, "ndim", 0) > 2}


def keys_of_stages(
    dataset: BaseDataset, stages: Sequence[Stage], samples: list[Any]
) -> dict[str, dict[str, list[str]]]:
    """For each stage: the keys without which it fails on every sample, and those that it changes."""
    needs: dict[str, list[str]] = {}
    changes: defaultdict[str, set[str]] = defaultdict(set)
    for sample in samples:
        chunk = _raw(dataset, sample)
        for stage in stages:
            if (before := _only_row(chunk)) is None:
                break
            suspects = needs.get(stage.name, stage.sources(before))
            needs[stage.name] = [key for key in suspects if key in before and _fails_without(key, stage, chunk)]
            chunk = Pipeline([stage]).run(_without(None, chunk))
            after = _only_row(chunk) or {}
            changes[stage.name].update(key for key in after if _differ(before, after, key))
    return {name: {"needs": needs[name], "changes": sorted(changes[name])} for name in needs}


def _without(left_out: str | None, chunk: Chunk) -> Chunk:
    """A copy, since users' code may change its input."""
    return replace(chunk, columns={key: own_copy(column) for key, column in chunk.columns.items() if key != left_out})


def _fails_without(key: str, stage: Stage, chunk: Chunk) -> bool:
    try:
        stage.run(replace(_without(key, chunk), skips_faults=False))
    except Exception:
        return True
    return False


def compare(bundle: Bundle, dataset: BaseDataset, members: Members, expected: list[tuple[Any, Row]]) -> None:
    twin = copy(dataset)
    for name in members.specs if dataset.has_own_getitem else ():
        setattr(twin, name, getattr(bundle, name))
    for sample, row in expected:
        if dataset.has_own_getitem:
            actual = result_of(twin, sample)
        else:
            raw = _raw(dataset, sample)
            actual = row and bundle(raw.rows()[0], index=raw.indices[0])
        if difference := _difference(row, actual):
            raise ConfigError(
                f"the bundle and the dataset differ in {difference}. A bundle is built from the config, so it lacks "
                "any change that was made to a processor afterwards."
            )


def _difference(left: Row, right: Row) -> str | None:
    if left is None or right is None:
        return None if left is right else "whether a sample is kept"
    return next((repr(key) for key in (*left, *right) if _differ(left, right, key)), None)


def _differ(left: Mapping[str, Any], right: Mapping[str, Any], key: str) -> bool:
    if key not in left or key not in right:
        return True
    if left[key] is right[key]:
        return False
    with suppress(NotStorable):
        # As samples, in which any mapping becomes a Sample.
        return encode(Sample(value=resolved(left[key]))) != encode(Sample(value=resolved(right[key])))
    return type(left[key]) is not type(right[key])
