"""From the notes on a split to sentences. A fault spoils a run for certain, and a doubt is something to look at."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import Any

import numpy as np

from mmproc.core.errors import some_of
from mmproc.core.stats import Stats
from mmproc.datasets.dataset import DatasetView, LeafView
from mmproc.datasets.sampling import trial_samples
from mmproc.tools.bundle.inputs import values_differ
from mmproc.tools.bundle.verification import pictures_of, result_of
from .observing import VARIES, Digests, Notes

_TRIAL_SAMPLES, _TRIAL_EPOCHS = 8, 4
_MIN_SAMPLES_FOR_CONSTANT = 4
_MAX_UNKNOWN_SHARE = 0.5


@dataclass
class Checked:
    """The result of a pass over one split. Its faults are those of `stats`."""

    view: DatasetView
    stats: Stats
    notes: Notes
    doubts: list[str]

    @property
    def is_training(self) -> bool:
        return any(leaf.training for leaf in self.view.leaves)


def faults_in(notes: Notes) -> Iterator[str]:
    for key in sorted(notes.pictures_in_batch):
        yield (
            f"{key!r} is still a list of PIL images in the batch, which a model cannot take. End its transforms with "
            f"ToTensor. If you need no pictures, write `fields: {{{key}: null}}`, and if you want that list, "
            f"`collate: {{{key}: list}}`."
        )
    for key, count in notes.not_finite.items():
        yield f"{key!r} holds NaN or infinity in {count:,} of the samples. The first is {notes.first_not_finite[key]}."
    for key, values in notes.normalised.items():
        if fault := values.fault():
            yield f"{key!r} {fault}"


def doubts_about(view: DatasetView, stats: Stats, notes: Notes) -> Iterator[str]:
    for leaf in view.leaves:
        if leaf.training is False and (keys := _random_fields(leaf)):
            stages = " or ".join(repr(stage.name) for stage in leaf.stages if not stage.deterministic)
            yield (
                f"{_listed(keys)} changes at random from epoch to epoch{f', by {stages}' * bool(stages)}, although "
                f"the split {leaf.split!r} is not for training. Give it fixed steps under `splits`, or if it is "
                "for training, set `training: true`."
            )
    if stats.kept >= _MIN_SAMPLES_FOR_CONSTANT:
        for key in _constant_fields(view, notes):
            yield f"{key!r} has the same value in all {stats.kept:,} samples. Is it read from the right column?"
    readers = [stage for leaf in view.leaves for stage in leaf.stages if stage.reads]
    for key in sorted(notes.text_labels - {key for stage in readers for key in stage.sources(notes.text_labels)}):
        yield (
            f"{key!r} is text in the batch. If it holds numbers, give the field `dtype: int64`. If it holds the "
            "names of classes, number them with the processor `multi_class_from_file`."
        )
    for member, counts in notes.tokens.items():
        if (share := counts.shares()["unknown_share"]) > _MAX_UNKNOWN_SHARE:
            yield f"{member!r} does not know {share:.0%} of the tokens. Is its vocabulary meant for these texts?"


def _random_fields(leaf: LeafView) -> list[str]:
    """Built-ins may mask tokens or sample answers in evaluation, so unless a user's code runs, only pictures count."""
    if leaf.source is not None and all(stage.deterministic for stage in leaf.stages):
        return []
    is_users = leaf.source is None or any(stage.runs_user_code and not stage.deterministic for stage in leaf.stages)
    found: dict[str, None] = {}
    for sample in trial_samples(leaf, _TRIAL_SAMPLES):
        rows: Any = filter(None, (result_of(leaf, sample, epoch) for epoch in range(_TRIAL_EPOCHS)))
        for left, right in pairwise(rows if is_users else map(pictures_of, rows)):
            found |= dict.fromkeys(key for key in left if values_differ(left, right, key))
    return list(found)


def _constant_fields(view: DatasetView, notes: Notes) -> list[str]:
    """A tokenizer's masks may well be constant. So a built-in's own results count only if none of them varies."""
    constant = [key for key, digest in notes.only_value.items() if digest is not VARIES]
    harmless = set[str]()
    for leaf in view.leaves:
        read = (leaf.fields and leaf.fields.names) or ()
        for stage in (stage for stage in leaf.stages if stage.is_built_in):
            written = [key for key in stage.targets() or notes.only_value if key in notes.only_value]
            harmless |= {key for key in written if key not in read} if set(written) - set(constant) else set()
    return [key for key in constant if key not in harmless]


def doubts_between(splits: Mapping[str, Checked]) -> Iterator[str]:
    """What differs between training and evaluation, and what the splits have in common."""
    training = [each.notes for each in splits.values() if each.is_training]
    for name, checked in splits.items():
        if training and not checked.is_training:
            yield from _unlike_training(name, checked.notes, training)
    for (first, earlier), (second, later) in combinations(splits.items(), 2):
        records = _shared(earlier.notes.records, later.notes.records)
        pictures = np.setdiff1d(_shared(earlier.notes.pictures, later.notes.pictures), records)
        for indices, what in ((records, "are also in"), (pictures, "have a picture that is also in")):
            if len(indices):
                example = (
                    ""
                    if later.view.stream or later.view.children
                    else f", such as {later.view.describe(int(indices[0]))}"
                )
                yield f"{len(indices):,} of the records of {second!r} {what} {first!r}{example}."


def _unlike_training(name: str, notes: Notes, training: list[Notes]) -> Iterator[str]:
    for key, labels in notes.labels.items():
        known = set().union(*(each.labels.get(key, ()) for each in training))
        if not any(key in each.only_value for each in training):
            yield f"{name!r} has the field {key!r}, but training has none."
        elif unseen := sorted(labels - known, key=repr):
            yield f"{key!r} has values in {name!r} that never occur in training: {_listed(unseen)}."
    for key in notes.only_value.keys() & training[0].only_value.keys():
        own, trained = (str(each.normalised.get(key, "nothing")) for each in (notes, training[0]))
        if own != trained:
            yield f"{key!r} is normalised with {own} in {name!r}, but with {trained} in training."


def _shared(earlier: Digests, later: Digests) -> np.ndarray:
    """The indices of the later samples whose digest is among the earlier ones."""
    return np.unique(np.array(later.indices)[np.isin(np.array(later.values), np.array(earlier.values))])


def _listed(values: list[Any]) -> str:
    return some_of([f"{value!r:.60}" for value in values], 8)
