"""A pass over a whole dataset that collects every fault and doubt."""

import sys
from functools import partial
from itertools import islice
from typing import Any

from mmproc.core.config import escaped, naming_origins
from mmproc.core.errors import ConfigError, DataError, config_path
from mmproc.datasets.config.splits import find_entry, is_mix, with_split_overrides
from mmproc.datasets.dataset import DatasetView, build_dataset, unwrap, with_named_parts
from mmproc.datasets.dataset.build import build_mix
from mmproc.datasets.loading import BatchAssembler, DatasetPass, ShowProgress, TaskResult, workers_for
from mmproc.datasets.loading.packed_rows import PackFill
from mmproc.datasets.sampling import Grouping, Task, batch_count, lengths_in, packed_rows, tasks_in_order
from .findings import Checked, doubts_about, faults_in
from .observing import Notes, NoteTaker

_MIXED_BATCHES = 4
"""They show whether the samples of a mix's datasets can go into one batch."""


def build_lenient(config: Any, name: str | None, split: str) -> DatasetView:
    """Build the dataset without its cache, so that it skips bad samples instead of raising."""
    name, block = find_entry(config, name)
    if is_mix(block):
        return unwrap(build_mix(config, name, split, lambda *part: build_lenient(*part).dataset))
    with naming_origins(config, split):
        with config_path("dataset_config", name):
            entry = with_split_overrides(block, split) | {"on_error": "skip", "max_errors": sys.maxsize, "cache": None}
        return unwrap(build_dataset({"dataset_config": {name: escaped(entry)}}, name, split))


def _check_batch(
    view: DatasetView, assembler: BatchAssembler, pack: int | None, compares: bool, task: Task
) -> TaskResult:
    chunk, lengths = view.load(task.samples, task.seeding, taker := NoteTaker(compares)), []
    try:
        if chunk.indices:
            taker.note_samples(with_named_parts(chunk))
            taker.note_batch(assembler(chunk), assembler.rules)
        if chunk.indices and pack:
            if "input_ids" not in chunk.columns:
                raise ConfigError("needs samples with `input_ids`", "pack")
            lengths = lengths_in(chunk, "input_ids", ())
    except DataError as error:
        chunk.stats.faults.append(str(error))
    for index, length in zip(chunk.indices, lengths, strict=False):
        if pack and length > pack:
            chunk.stats.faults.append(f"{chunk.describe(index)} has {length:,} tokens, more than `pack` ({pack:,})")
        else:
            taker.notes.lengths.append(length)
    return TaskResult(taker.notes, chunk.stats)


def check(
    view: DatasetView, batch_size: int, workers: int, progress: ShowProgress, pack: int | None, compares_splits: bool
) -> Checked:
    """Run one epoch. With `pack`, its counts also say how full rows of so many tokens would be."""
    if pack:
        Grouping.given(view.batch_layout, batch_size, False, False, None, None, None, pack)
    data_pass, notes = DatasetPass(view, lenient=True), Notes()
    stats = data_pass.stats
    for part in view.children or [view]:  # An epoch of a mix need not have all its records.
        job = partial(_check_batch, part, BatchAssembler.of(part), pack, compares_splits)
        results = data_pass.run(job, tasks_in_order(part, batch_size), workers_for(part, workers))
        for result in progress(results, batch_count(part, batch_size)):
            notes.add(result.value)
            if view.children:
                stats.sources[part.leaves[0].name] += result.stats.kept
    for task in islice(tasks_in_order(view, batch_size), _MIXED_BATCHES) if view.children else ():
        faults = _check_batch(view, BatchAssembler.of(view), pack, False, task).stats.faults
        stats.faults += [fault for fault in faults if fault not in stats.faults]
    if pack and notes.lengths:
        rng = view.seeding().numpy_generator("order")
        rows = len(packed_rows(rng.permutation(notes.lengths), pack, rng))
        stats.report("pack", PackFill(rows, sum(notes.lengths), rows * pack))
    stats.faults += faults_in(notes) if stats.kept else ["no sample was kept"]
    return Checked(view, stats, notes, list(doubts_about(view, stats, notes)))
