"""A pass over a whole dataset that stops at no fault, and counts unknown and cut-off tokens on the way."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ..core.config import escaped
from ..core.errors import DataError
from ..core.pipeline import Pipeline
from ..core.processor import BaseProcessor
from ..core.randomness import Draws
from ..core.stage import Stage
from ..core.stats import Stats
from .build import build_dataset
from .entry import find_entry, with_split_overrides
from .loading.batching import BatchMaker, Finisher, Loaded
from .loading.fetching import fetch, is_built_in_reader, stream_of
from .loading.sampling import Grouping
from .loading.schedule import IndexSchedule, Ranks, Task
from .loading.streaming import StreamSchedule
from .loading.workers import choose_workers


def build_for_checking(config: Any, name: str | None, split: str) -> Any:
    """The dataset without its cache, skipping every fault, and with a counter before each tokenizing stage."""
    name, block = find_entry(config, name)
    entry = with_split_overrides(block, split) | {"on_error": "skip", "max_errors": sys.maxsize, "cache": None}
    dataset = build_dataset({"dataset_config": {name: escaped(entry)}}, name, split)
    if is_built_in_reader(dataset):
        dataset.pipeline = Pipeline([part for stage in dataset.pipeline.stages for part in _with_counter(stage)])
    return dataset


def _with_counter(stage: Stage) -> list[Stage]:
    if getattr(stage.processor, "count_tokens", None) is None:
        return [stage]
    return [Stage(stage.name, _TokenCounter(stage.processor, stage.thread_safe), stage.inputs), stage]


class _TokenCounter(BaseProcessor):
    def __init__(self, processor: Any, thread_safe: bool) -> None:
        self._processor, self.thread_safe = processor, thread_safe

    def __call__(self, item: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        with suppress(DataError, KeyError, TypeError):  # The stage itself reports a bad input.
            self.report(self._processor.count_tokens(item))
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


def check_batches(dataset: Any, batch_size: int, workers: int) -> Iterator[Stats]:
    """The counts and faults of each batch."""
    grouping, ranks, stream = Grouping(batch_size), Ranks(0, 1), stream_of(dataset)
    schedule = (
        IndexSchedule(dataset, grouping, ranks)
        if stream is None
        else StreamSchedule(dataset, stream, grouping, ranks, 1)
    )
    finisher = Finisher(dataset, [], cut_padding=False)
    hazard = BatchMaker(dataset, finisher).thread_hazard()
    running = choose_workers(hazard, workers).start(_Checker(dataset, finisher))
    try:
        yield from (loaded.stats for loaded in running.run(schedule.tasks(Draws(getattr(dataset, "seed", 0)))))
    finally:
        running.close()
