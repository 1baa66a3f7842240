"""From a task to a finished batch: fetching, cutting padding, collating, and running the batch processors."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple, Self

import torch
from torch.nn.utils.rnn import pad_sequence

from mmproc.core.chunk import Chunk, Column, entries
from mmproc.core.collation import Collation, Rule
from mmproc.core.deferred import DeferredTensor, has_deferred, resolved
from mmproc.core.errors import ConfigError, DataError
from mmproc.core.layout import BatchLayout
from mmproc.core.pipeline import NO_OBSERVER, Observer, Stage, run_on_batch
from mmproc.core.processor import Padding
from mmproc.core.rng import SeedContext
from mmproc.core.sample import SampleList, label_batch
from mmproc.core.stats import Stats
from mmproc.core.structured.splitting import emptied
from mmproc.core.structured.tree import is_record, record_parts
from mmproc.datasets.config.collate import merged_rules
from mmproc.datasets.dataset import WHOLE, DatasetView, chunk_of, hazard_in, unwrap, with_named_parts
from mmproc.datasets.sampling import Task, lengths_in, unpadded
from mmproc.datasets.sources.objects import as_record
from .packed_rows import Packer


class TaskResult(NamedTuple):
    value: Any
    """What the job made. For a loader that is the batch, or None if every sample was dropped."""
    stats: Stats
    valid_rows: int = 0
    """How many of a batch's rows count. They come first."""


Job = Callable[[Task], TaskResult]


@dataclass
class BatchAssembler:
    """Makes a batch of a chunk. A row of the batch is one sample, or with a `packer` several."""

    stages: list[Stage]
    """The batch processors."""
    rules: Mapping[str, Rule]
    label: tuple[str, str]
    """The batch's `dataset_name` and `dataset_type`."""
    layout: BatchLayout = field(default_factory=BatchLayout)
    packer: Packer | None = None
    paddings: Sequence[Padding] = ()
    """The fields to cut to the longest row."""
    has_users_fields: bool = False
    masked: bool = False
    """Add the field `valid`."""
    pad_to: int | None = None
    """Fill short batches up to this size, with repeats that are false in `valid`."""

    @classmethod
    def of(
        cls,
        view: DatasetView,
        more_stages: Sequence[Stage] = (),
        cut_padding: bool = False,
        pack: int | None = None,
        **options: Any,
    ) -> Self:
        leaves = view.leaves
        specs = [leaf.members.batch_specs if leaf.members else {} for leaf in leaves]
        if any(other != specs[0] for other in specs):
            raise ConfigError("must be the same in datasets that are loaded together", "batch_processors")
        stages = leaves[0].members.batch_stages(leaves[0].dataset) if leaves[0].members else []
        rules = merged_rules(leaf.members.collate_rules for leaf in leaves if leaf.members)
        label = "+".join(dict.fromkeys(leaf.name for leaf in leaves)), leaves[0].split
        if cut_padding:
            is_ours = all(leaf.source is not None and all(s.is_built_in for s in leaf.stages) for leaf in leaves)
            options |= {"paddings": view.paddings, "has_users_fields": not is_ours}
        layout = view.batch_layout
        return cls(
            [*stages, *more_stages],
            rules,
            label,
            layout,
            Packer(layout, pack, cut_padding) if pack else None,
            **options,
        )

    def rows(self, chunk: Chunk) -> Chunk:
        """The rows of the batch. Nothing after this assumes that a row is one sample."""
        return self.packer.rows(chunk) if self.packer else chunk

    def __call__(
        self, rows: Chunk, is_filler: bool = False, seeded: bool = True, observer: Observer = NO_OBSERVER
    ) -> Any:
        """The batch. In a filler no row is valid. Unless it is `seeded`, random fields use torch's global generator."""
        began = perf_counter()
        real = 0 if is_filler else len(rows)
        size = self.pad_to or (1 if is_filler else len(rows))
        if size != len(rows):
            rows = rows.take(position % len(rows) for position in range(size))
        fit_padding(rows, self.paddings, self.has_users_fields)
        batch = self._collate(rows, rows.seeding if seeded else None)
        if self.packer:
            self.packer.finish(batch)
        valid = torch.arange(size, device="cpu") < real if self.masked or self.pad_to else None
        if isinstance(batch, SampleList):
            label_batch(batch, *self.label)
            if valid is not None and "valid" in batch:
                raise DataError("the loader needs the name `valid` for its mask. Give the samples' field another.")
            if valid is not None:
                batch["valid"] = valid
        rows.stats.seconds["collating"] += perf_counter() - began
        observer.after_batch_stage(None, batch)
        for stage in self.stages:
            observer.after_batch_stage(stage, batch := run_on_batch(stage, batch, rows))
        return batch if valid is None or isinstance(batch, SampleList) else self._marked(batch, valid)

    def _collate(self, rows: Chunk, seeding: SeedContext | None) -> Any:
        collation = Collation(
            SampleList.wrapping, lambda row: rows.describe(rows.indices[row]), self.rules, seeding, rows.indices
        )
        if WHOLE not in rows.columns:
            return collation.columns(*self._joined(rows))
        batch = collation.samples(list(rows.columns[WHOLE]))
        if not self.stages:
            return batch
        return SampleList.wrapping(record_parts(batch) if is_record(batch) else as_record(batch))

    def _joined(self, rows: Chunk) -> tuple[dict[str, Column], set[str]]:
        """The columns, with those of the layout joined already, and the keys that some rows still lack."""
        if not self.layout.joins:
            return rows.columns, rows.partial_keys
        columns, partial_keys = dict(rows.columns), set(rows.partial_keys)
        for key, column in rows.columns.items():
            join, is_list = self.layout.joins.get(key), isinstance(column, list)
            if join and join.kind == "tokens" and key in partial_keys:
                continue  # Collation names the sample, which would otherwise have no labels without a word.
            if join and key not in self.rules and (is_list or join.kind == "concatenated") and join.takes(column):
                partial_keys.discard(key)
                if (batch := join(entries(column))) is None:
                    del columns[key]
                else:
                    columns[key] = batch
            elif has_deferred(column):
                columns[key] = list(map(resolved, column))
        return columns, partial_keys

    def _marked(self, batch: Any, valid: torch.Tensor) -> Any:
        """A tuple has no field `valid`. So a padded one gets the mask as its last part, and a filler gets no rows."""
        parts = batch if isinstance(batch, tuple) else (batch,)
        if any(part is valid for part in parts):
            return batch
        if self.pad_to:
            return (*parts, valid)
        return batch if valid.any() else emptied(batch)


class _WriteLater(Observer):
    """Loads each DeferredTensor and leaves it one, so that its values are written only once, into the batch."""

    def finish(self, chunk: Chunk) -> Chunk:
        return chunk.whole_samples().resolved(self._loaded)

    @staticmethod
    def _loaded(value: Any) -> Any:
        if not isinstance(value, DeferredTensor):
            return resolved(value)
        value.load()
        return value


@dataclass
class BatchMaker:
    """A loader's job."""

    view: DatasetView
    assembler: BatchAssembler

    def __call__(self, task: Task) -> TaskResult:
        chunk = self._load(task)
        if not chunk.indices:
            return TaskResult(None, chunk.stats)
        rows = self.assembler.rows(chunk)
        return TaskResult(self.assembler(rows, task.is_filler), chunk.stats, len(rows))

    def _load(self, task: Task) -> Chunk:
        """A draw that is too rare for the plan's trial may break the limits. The samples then get other draws."""
        observer = _WriteLater() if self.assembler.layout.joins else NO_OBSERVER
        chunk, limits = self.view.load(task.samples, task.seeding, observer), task.limits
        if limits is None:
            return chunk
        for seeding in (
            task.seeding.branch("lengths"),
            task.seeding.branch("lengths again"),
            self.view.seeding(),
            None,
        ):
            lengths = lengths_in(with_named_parts(chunk), str(limits.bucket_by), self.view.paddings)
            if not lengths or limits.allows(lengths):
                return chunk
            if seeding is not None:
                chunk = self.view.load(task.samples, seeding, observer)
        raise DataError(
            f"in the batch that starts with {chunk.describe(chunk.indices[0])}, {limits.bucket_by!r} has the lengths "
            f"{lengths!s:.80}, which differ from those measured and break the loader's limits. "
            "A batch path must draw by `columns.seeds`. If you have changed a stage, build the loader again."
        )

    def thread_hazard(self) -> str | None:
        """Why it cannot run in threads, if it cannot."""
        hazards = (leaf.thread_hazard() for leaf in self.view.leaves)
        return next(filter(None, hazards), None) or hazard_in(self.assembler.stages)

    @property
    def is_built_in_image_work(self) -> bool:
        """Whether it reads pictures, and runs none of the user's code, which could tell a process from a thread."""
        leaves = self.view.leaves
        stages = [*(stage for leaf in leaves for stage in leaf.stages), *self.assembler.stages]
        is_ours = all(leaf.source is not None for leaf in leaves) and not any(stage.runs_user_code for stage in stages)
        return is_ours and any(stage.takes_files for stage in stages)

    @property
    def needs_seeding(self) -> bool:
        """Whether it seeds the global generators."""
        return any(part.needs_seeding for part in (*self.view.leaves, *self.assembler.stages))  # type: ignore[attr-defined]


class Collator:
    """A plain DataLoader's `collate_fn`, which follows the dataset's `collate:` block and runs its batch processors.

    Args:
        dataset: The dataset that the DataLoader reads.
        cut_padding: Cut padded fields to the batch's longest sample.
    """

    def __init__(self, dataset: Any, *, cut_padding: bool = False) -> None:
        self._assembler = BatchAssembler.of(unwrap(dataset), cut_padding=cut_padding)

    def __call__(self, samples: Iterable[Any]) -> Any:
        """The batch of `samples`, without those that are None."""
        samples = list(samples)
        # It cannot know the epoch or the indices, so it uses the caller's generator, as a direct call does.
        seeding = SeedContext.from_torch() if self._assembler.stages else SeedContext()
        chunk = chunk_of(list(range(len(samples))), samples, seeding, Stats())
        return self._assembler(chunk, seeded=False) if chunk.indices else SampleList()


def fit_padding(chunk: Chunk, paddings: Sequence[Padding], has_users_fields: bool) -> None:
    """Make each padded field as long as its longest sample, and never shorter than 1."""
    for padding in paddings:
        lengths = unpadded(chunk, padding)
        if lengths is None:
            continue
        keys = [key for key in padding.keys if key in chunk.columns and key not in chunk.partial_keys]
        if has_users_fields and (other := _field_of_same_shape(chunk, keys, paddings)):
            message = (
                f"{keys[0]!r} is not cut to the batch's longest sample, since {other!r} would then no longer fit it."
            )
            warnings.warn(
                f"{message} Declare both in the processor's `padding`, or pass cut_padding=False.", stacklevel=2
            )
            continue
        fitted = {key: _fitted(chunk.columns[key], max(*lengths, 1)) for key in keys}
        if all(column is not None for column in fitted.values()):
            chunk.columns.update(fitted)  # type: ignore[arg-type]


def _field_of_same_shape(chunk: Chunk, keys: list[str], paddings: Sequence[Padding]) -> str | None:
    """A field of whole numbers in the shape of a padded one, such as a mask that user code has renamed."""
    shapes = {tuple(value.shape[:1]) for key in keys if isinstance(value := chunk.columns[key][0], torch.Tensor)}
    for key in chunk.columns.keys() - {key for padding in paddings for key in padding.keys}:
        value = chunk.columns[key][0]
        if isinstance(value, torch.Tensor) and not value.is_floating_point() and tuple(value.shape) in shapes:
            return key
    return None


def _fitted(column: Column, longest: int) -> Column | None:
    """The column cut to `longest`. None if that would cut off more than padding, which a later stage can cause."""
    if isinstance(column, list) and all(isinstance(value, list) for value in column):
        return (
            [value[:longest] for value in column]
            if all(len(set(map(repr, value[longest:]))) < 2 for value in column)
            else None
        )
    if isinstance(column, list):
        if not all(isinstance(value, torch.Tensor) and value.ndim for value in column):
            return None
        if min(map(len, column)) >= longest:  # They may have been padded to different sizes.
            only_padding = all((value[longest:] == value.flatten()[-1]).all() for value in column)
            return [value[:longest] for value in column] if only_padding else None
        column = pad_sequence(column, batch_first=True)
    if column.ndim < 2:
        return None
    excess = column[:, longest:]
    return column[:, :longest].contiguous() if not excess.numel() or (excess == excess.flatten()[0]).all() else None
