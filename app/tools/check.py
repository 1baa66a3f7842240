"""A pass over a whole dataset that collects every fault, and counts unknown and cut-off tokens."""

import sys
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mmproc.core.chunk import Chunk
from mmproc.core.config import escaped
from mmproc.core.errors import ConfigError, DataError
from mmproc.core.pipeline import Observer, Stage, look_at_inputs
from mmproc.core.processor import token_counter
from mmproc.core.stats import Stats, TokenCounts
from mmproc.datasets.config.splits import find_entry, is_mix, with_split_overrides
from mmproc.datasets.dataset import DatasetView, build_dataset, unwrap
from mmproc.datasets.dataset.build import build_mix
from mmproc.datasets.loading import BatchAssembler, DatasetPass, ShowProgress, TaskResult, workers_for
from mmproc.datasets.loading.packed_rows import PackFill
from mmproc.datasets.sampling import Grouping, Task, batch_count, lengths_in, packed_rows, tasks_in_order


def build_lenient(config: Any, name: str | None, split: str) -> DatasetView:
    """Build the dataset without its cache, so that it skips bad samples instead of raising."""
    name, block = find_entry(config, name)
    if is_mix(block):
        return unwrap(build_mix(config, name, split, lambda *part: build_lenient(*part).dataset))
    entry = with_split_overrides(block, split) | {"on_error": "skip", "max_errors": sys.maxsize, "cache": None}
    return unwrap(build_dataset({"dataset_config": {name: escaped(entry)}}, name, split))


@dataclass
class _TokenCounter(Observer):
    """Counts the tokens of the texts that reach each tokenizing stage."""

    counts: dict[str, TokenCounts] = field(default_factory=dict)
    """By member name."""

    def before(self, stage: Stage, chunk: Chunk) -> Stage:
        if count := token_counter(stage.processor):
            look_at_inputs(stage, chunk, lambda item: _add(self.counts, stage.name, count(item)))
        return stage


def _add(totals: dict[str, TokenCounts], member: str, counts: TokenCounts | None) -> None:
    if counts is not None:
        totals[member] = totals[member].merge(counts) if member in totals else counts


def _check_batch(view: DatasetView, assembler: BatchAssembler, pack: int | None, task: Task) -> TaskResult:
    chunk, lengths = view.load(task.samples, task.seeding, counter := _TokenCounter()), []
    try:
        if chunk.indices:
            assembler(chunk)
        if chunk.indices and pack:
            if "input_ids" not in chunk.columns:
                raise ConfigError("needs samples with `input_ids`", "pack")
            lengths = lengths_in(chunk, "input_ids", ())
    except DataError as error:
        chunk.stats.faults.append(str(error))
    for index, length in zip(chunk.indices, lengths, strict=False):
        if pack and length > pack:
            chunk.stats.faults.append(f"{chunk.describe(index)} has {length:,} tokens, more than `pack` ({pack:,})")
    return TaskResult((counter.counts, lengths), chunk.stats)


def check(
    view: DatasetView, batch_size: int, workers: int, progress: ShowProgress, pack: int | None = None
) -> tuple[Stats, dict[str, TokenCounts]]:
    """Run one epoch. Return its counts and faults, and the token counts of each member that splits text.

    With `pack`, the counts also say how full rows of so many tokens would be.
    """
    if pack:
        Grouping.given(view.batch_layout, batch_size, False, False, None, None, None, pack)
    lengths: list[int] = []
    data_pass, tokens = DatasetPass(view, lenient=True), dict[str, TokenCounts]()
    job = partial(_check_batch, view, BatchAssembler.of(view), pack)
    results = data_pass.run(job, tasks_in_order(view, batch_size), workers_for(view, workers))
    for result in progress(results, batch_count(view, batch_size)):
        for member, counts in result.value[0].items():
            _add(tokens, member, counts)
        lengths += [length for length in result.value[1] if pack and length <= pack]
    if pack and lengths:
        rng = view.seeding().numpy_generator("order")
        rows = len(packed_rows(rng.permutation(lengths), pack, rng))
        data_pass.stats.report("pack", PackFill(rows, sum(lengths), rows * pack))
    if not data_pass.stats.kept:
        data_pass.stats.faults.append("no sample was kept")
    return data_pass.stats, tokens
