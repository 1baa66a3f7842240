"""One pass over a dataset whose vocabularies are missing, to count what its members look up."""

import gc
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core.chunk import Chunk, Deferred, has_deferred
from ...core.config import escaped, merge
from ...core.errors import config_path
from ...core.pipeline import Pipeline
from ...core.stage import Stage
from ...core.stats import Stats
from ..base import BaseDataset
from ..build import build_dataset
from ..loading.batching import Loaded, ShowProgress
from ..loading.fetching import fetch, is_built_in_reader, stream_of, thread_hazard
from ..loading.schedule import Task
from ..loading.shares import tasks_in_order
from ..loading.workers import choose_workers
from ..members import members_of, runs_user_code
from ..reading import most_faults, report_faults
from .files import Member
from .lookups import Notes, stand_in_lines, taking_notes, watch, without_results

_TEXTS_AT_ONCE = 2048
_FILES_AT_ONCE = 512
"""A record may hold the bytes of its image."""
_IMAGES_AT_ONCE = 64

Counts = defaultdict[str, Counter[str]]


def count_lookups(
    name: str,
    entry: Mapping[str, Any],
    split: str,
    counted: list[Member],
    missing: list[Member],
    workers: int,
    progress: ShowProgress = lambda parts, total: parts,
) -> tuple[Counts, Stats]:
    """What each of `counted` looks up in the first epoch. `missing` are other members that have no file yet."""
    with tempfile.TemporaryDirectory() as folder:
        with config_path("dataset_config", name):
            stand_ins = {member.name: _stand_in(member, Path(folder)) for member in (*counted, *missing)}
        entry = merge(dict(entry), {"processors": stand_ins, "cache": None})
        dataset = build_dataset({"dataset_config": {name: escaped(entry)}}, name, split)
        _cut_pipeline(dataset, {member.name for member in counted})
        with config_path("dataset_config", name, "processors"):
            for member in (*counted, *missing):
                if not member.only_decodes:
                    watch(member.name, getattr(dataset, member.name))
        return _count(dataset, workers, progress)


def _stand_in(member: Member, folder: Path) -> dict[str, Any]:
    file = Path(tempfile.mkdtemp(dir=folder), "stand_in.txt")
    file.write_text("\n".join(stand_in_lines(member.graph_answers())), encoding="utf-8")
    return {"params": member.params_with(file)}


def _cut_pipeline(dataset: Any, counted: set[str]) -> None:
    """What follows the last counted member cannot change what it looks up. A dataset's own code may need it all."""
    if is_built_in_reader(dataset):
        stages = list(dataset.pipeline.stages)
        while stages and stages[-1].name not in counted:
            stages.pop()
        dataset.pipeline = Pipeline([*stages[:-1], *map(without_results, stages[-1:])])
    elif isinstance(dataset, BaseDataset) and (members := members_of(dataset)):
        dataset.pipeline = Pipeline(members.stages(dataset))  # Now, as `watch` asks.


def _count(dataset: Any, workers: int, progress: ShowProgress) -> tuple[Counts, Stats]:
    job = _Counter(dataset)
    total = -(-len(dataset) // job.task_size) if stream_of(dataset) is None else None
    # Text holds the GIL, so it takes processes. They do not pay where this one has to read all the records.
    is_worth_it = (total or 0) > 8 or (total is None and is_built_in_reader(dataset) and thread_hazard(dataset))
    running = choose_workers(None, workers if is_worth_it else 0, "processes").start(job)
    counts, stats = Counts(Counter), Stats()
    gc.freeze()  # The pass makes millions of short-lived lists, and each full collection would walk all of torch.
    try:
        with taking_notes() as notes:  # A user's stream calls its members while the tasks are made.
            for part in progress(running.run(tasks_in_order(dataset, job.task_size)), total):
                for member, counter in (*part.batch.items(), *_tally(notes).items()):
                    counts[member].update(counter)
                stats += part.stats
                report_faults(part.stats.faults, len(stats.faults), most_faults([dataset]))
    finally:
        running.close()
        gc.unfreeze()
    return counts, stats


def _tally(notes: Notes) -> dict[str, Counter[str]]:
    """It empties the notes."""
    return {member: Counter(notes.pop(member)) for member in list(notes)}


class _FileNeeded(BaseException):
    """No Exception, so that it passes through users' handlers, and is never taken for a sample's fault."""


class _NotMade(Deferred):
    """In the place of a result of a stage that was left out."""

    def resolve(self) -> Any:
        raise _FileNeeded


class _Counter:
    """Leaves out the stages that would open images or arrays, and starts again with them if a result is missed."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._stages: list[Stage] = dataset.pipeline.stages if is_built_in_reader(dataset) else []
        self._optional = {stage.name for stage in self._stages[:-1] if _only_transforms(stage)}
        if not is_built_in_reader(dataset) or any(map(_may_decode, self._stages)):
            self.task_size = _IMAGES_AT_ONCE
        else:
            self.task_size = _FILES_AT_ONCE if dataset.fields.image_keys else _TEXTS_AT_ONCE

    def __call__(self, task: Task) -> Loaded:
        try:
            return self._counted(task, self._optional)
        except _FileNeeded:
            return self._counted(task, set())

    def _counted(self, task: Task, optional: set[str]) -> Loaded:
        stats = Stats(read=len(task.samples))
        with taking_notes() as notes:
            if is_built_in_reader(self._dataset):
                stats.kept = len(self._run(self._dataset.reader.read(task.samples, task.draws, stats), optional))
            else:
                stats.kept = len(fetch(self._dataset, task.samples, task.draws, stats))
        return Loaded(_tally(notes), stats)

    def _run(self, chunk: Chunk, optional: set[str]) -> Chunk:
        for stage in self._stages:
            if stage.name in optional and any(has_deferred(chunk.columns[key]) for key in stage.sources(chunk.columns)):
                targets = filter(None, (stage.outputs.get(key, key) for key in stage.writes))
                chunk = replace(chunk, columns=chunk.columns | {key: [_NotMade()] * len(chunk) for key in targets})
            else:
                chunk = Pipeline([stage]).run(chunk)
        return chunk


def _only_transforms(stage: Stage) -> bool:
    """It is known to drop no sample that has files, and to write no other keys than it says."""
    return bool(stage.reads and stage.writes) and not runs_user_code(stage)


def _may_decode(stage: Stage) -> bool:
    return stage.writes is None or runs_user_code(stage)
