"""A pass over a whole dataset that stops at no fault, and counts unknown and cut-off tokens on the way."""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from ..core.config import escaped
from ..core.errors import DataError
from ..core.pipeline import Pipeline
from ..core.processor import BaseProcessor
from ..core.stage import Stage
from ..core.stats import MarkedTokens, Statistic, Stats, TokenCounts, running_stage
from .build import build_dataset
from .entry import find_entry, with_split_overrides
from .loading.batching import BatchMaker, Finisher, Loaded
from .loading.fetching import fetch, is_built_in_reader
from .loading.schedule import Task
from .loading.shares import tasks_in_order
from .loading.workers import Job, choose_workers

TOKENS = " (tokens)"
"""Follows a member's name in `stats.custom`, where the name alone is for the member's own statistics."""


def build_lenient(config: Any, name: str | None, split: str) -> Any:
    """The dataset without its cache, and skipping every fault."""
    name, block = find_entry(config, name)
    entry = with_split_overrides(block, split) | {"on_error": "skip", "max_errors": sys.maxsize, "cache": None}
    return build_dataset({"dataset_config": {name: escaped(entry)}}, name, split)


def build_for_checking(config: Any, name: str | None, split: str) -> Any:
    """The lenient dataset, with a counter before each tokenizing stage."""
    dataset = build_lenient(config, name, split)
    if is_built_in_reader(dataset):
        dataset.pipeline = Pipeline([part for stage in dataset.pipeline.stages for part in _with_counter(stage)])
    return dataset


def token_counter(processor: Any) -> Callable[[Any], TokenCounts] | None:
    """Its `count_tokens`. If it has no such attribute, counts of what `mark_tokens` lists."""
    if hasattr(processor, "count_tokens") or token_marker(processor) is None:
        return getattr(processor, "count_tokens", None)
    return partial(_counts_of_marks, processor)


def _counts_of_marks(processor: Any, item: Any) -> TokenCounts:
    return TokenCounts.of(processor.mark_tokens(item))


def token_marker(processor: Any) -> Callable[[Any], list[MarkedTokens]] | None:
    """Its `mark_tokens`, unless a subclass counts in its own way, which the inherited marks would contradict."""
    for cls in type(processor).__mro__:
        if "mark_tokens" in vars(cls):
            return getattr(processor, "mark_tokens", None)
        if "count_tokens" in vars(cls):
            break
    return None


def _with_counter(stage: Stage) -> list[Stage]:
    count = token_counter(stage.processor)
    return [stage] if count is None else [watching(stage, count), stage]


def watching(stage: Stage, look: Callable[[Any], Statistic | None]) -> Stage:
    """To run before `stage`. `look` gets each sample as that will, with its draws, and may return a statistic."""
    return Stage(stage.name, _Watcher(look, stage.thread_safe), stage.inputs)


class _Watcher(BaseProcessor):
    def __init__(self, look: Callable[[Any], Statistic | None], thread_safe: bool) -> None:
        self._look, self.thread_safe = look, thread_safe

    def __call__(self, item: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        token = running_stage.set(None)  # Or a preprocessor would count each sample twice.
        try:
            statistic = self._look(item)
        except (DataError, KeyError, TypeError):  # The stage itself reports a bad input.
            return {}
        finally:
            running_stage.reset(token)
        if statistic is not None and (running := running_stage.get()):
            stats, member = running
            stats.report(f"{member}{TOKENS}", statistic)
        return {}


class _Checker:
    """Makes a batch, and throws it away."""

    def __init__(self, dataset: Any, finisher: Finisher) -> None:
        self._dataset, self._finisher = dataset, finisher

    def __call__(self, task: Task) -> Loaded:
        stats = Stats(read=len(task.samples))
        chunk = fetch(self._dataset, task.samples, task.draws, stats)
        stats.kept = len(chunk)
        try:
            if chunk.indices:
                self._finisher(chunk)
        except DataError as error:
            stats.faults.append(str(error))
        return Loaded(None, stats)


def run_tasks(
    dataset: Any, make_job: Callable[[Any, Finisher], Job], tasks: Iterator[Task], workers: int
) -> Iterator[Loaded]:
    """Does a job in the place of making batches, on the kind of workers that a loader would use."""
    finisher = Finisher(dataset, [], cut_padding=False)
    hazard = BatchMaker(dataset, finisher).thread_hazard()
    running = choose_workers(hazard, workers).start(make_job(dataset, finisher))
    try:
        yield from running.run(tasks)
    finally:
        running.close()


def check_batches(dataset: Any, batch_size: int, workers: int) -> Iterator[Stats]:
    """The counts and faults of each batch."""
    return (loaded.stats for loaded in run_tasks(dataset, _Checker, tasks_in_order(dataset, batch_size), workers))
