"""One processor at work on a chunk: mapping keys, seeding, merging results, dropping samples and naming faults."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from mmproc.core.chunk import Chunk, Column, columns_of, entries
from mmproc.core.deferred import has_deferred, resolved
from mmproc.core.errors import BadSample, ProcessorError, raise_with_context
from mmproc.core.held_rngs import HeldRng, HeldRngs
from mmproc.core.layout import BatchLayout
from mmproc.core.processor import KEEP, Columns, Padding, checked_columns, dependencies_of, keys_read, trait
from mmproc.core.reachable import attributes
from mmproc.core.registry import is_built_in
from mmproc.core.rng import preserve_rngs, seed_rngs
from mmproc.core.sample import own_copy
from mmproc.core.stats import Stats, running_stage
from .item import Item

MAX_DECODED_BYTES = 1 << 28
"""Past this many decoded pixels, the samples so far finish the pipeline before any more are decoded."""

Result = dict[str, Any] | None
_SKIPPED: dict[str, Any] = {}
"""The result for a sample whose fault has been counted already."""


class Stage:
    """A processor under its member name, with the `inputs` and `outputs` of its config entry."""

    make_item: Callable[..., Item] = Item
    make_columns: Callable[..., Columns] = Columns

    def __init__(
        self,
        name: str,
        processor: Any,
        inputs: Mapping[str, str] | None = None,
        outputs: Mapping[str, str | None] | None = None,
    ) -> None:
        self.name = name
        self.processor = processor
        self.inputs = inputs or None
        self.outputs = outputs or {}
        self.is_built_in = is_built_in(type(processor))
        self._held_rngs = HeldRngs()
        self.refresh()

    def refresh(self) -> None:
        """Read the processor's traits again, since a user may have changed it between epochs."""
        processor = self.processor
        self._held_rngs.forget()
        self.batched = trait(processor, "process_batch") is not None
        self.deterministic = bool(trait(processor, "deterministic"))
        self._may_hold_rngs = self._is_untried = not self.deterministic and self.runs_user_code
        self.thread_safe = bool(trait(processor, "thread_safe")) and not self.held_rngs
        self.takes_files = self.batched and bool(trait(processor, "takes_files"))
        self.reads = trait(processor, "reads")
        self.writes = trait(processor, "writes")
        self._also_reads = trait(processor, "also_reads")
        used_up = [key for key in trait(processor, "uses_up") if not self.inputs or key in self.inputs]
        self.used_up = set(map(self.source, used_up)) - set(self.targets())
        self._wants_bare_value = trait(processor, "wants_bare_value")

    @property
    def held_rngs(self) -> Sequence[HeldRng]:
        """The generators that the processor holds, which are seeded together with the global ones."""
        return self._held_rngs.of(self.processor) if self._may_hold_rngs else ()

    @property
    def needs_seeding(self) -> bool:
        """Whether it may draw from generators that are shared between samples."""
        return not self.deterministic and not (self.thread_safe and not self.held_rngs)

    def __str__(self) -> str:
        return f"{self.name}: {type(self.processor).__name__}, {'by batch' if self.batched else 'by sample'}"

    @cached_property
    def runs_user_code(self) -> bool:
        """Whether its class, or a step or preprocessor inside it, is a user's."""
        return dependencies_of(self.processor).runs_user_code

    @property
    def padding(self) -> Padding | None:
        """The processor's padded results, under the keys that the sample has for them."""
        padding = trait(self.processor, "padding")
        return padding and Padding(tuple(self.targets(padding.keys)), padding.length and self.target(padding.length))

    @property
    def batch_layout(self) -> BatchLayout | None:
        """The processor's layout, under the keys that the sample has for its results."""
        layout = trait(self.processor, "batch_layout")
        return layout and layout.renamed(self.target, self.inputs)

    def source(self, key: str) -> str:
        """The sample's key for this key of the processor's input."""
        return self.inputs.get(key, key) if self.inputs else key

    def target(self, key: str) -> str | None:
        """The sample's key for this key of the processor's result. None if it is discarded."""
        return self.outputs.get(key, key)

    def targets(self, keys: Iterable[str] | None = None) -> list[str]:
        """The sample's keys for these results, by default for those that the processor declares."""
        return [target for key in (self.writes or () if keys is None else keys) if (target := self.target(key))]

    def sources(self, keys: Iterable[str]) -> list[str]:
        """Those of a sample's `keys` that the processor might read."""
        if self.inputs:
            return [key for key in keys if key in self.inputs.values()]
        if self.reads is None:
            return list(keys)
        wanted = [*self.reads, *self._also_reads]
        return [key for key in keys if any(key == w if isinstance(w, str) else key in w for w in wanted)]

    def run(self, chunk: Chunk) -> tuple[Chunk, Chunk | None]:
        """The samples that are done and kept, and those that are still to do, if memory ran short."""
        done, rest = self._first_run(chunk) if self._is_untried else self._run(chunk)
        for key in self.used_up:
            done.columns.pop(key, None)
            done.partial_keys.discard(key)
        return done, rest

    def _first_run(self, chunk: Chunk) -> tuple[Chunk, Chunk | None]:
        """A processor may set itself up in its first call. If that involves a generator, the chunk is run again."""
        self._is_untried, known, before, stats = False, len(self.held_rngs), attributes(self.processor), chunk.stats
        spare = self._copy_of(chunk)
        chunk.stats = counts = Stats()
        done, rest = self._run(chunk)
        made = [
            name for name, value in attributes(self.processor).items() if before.get(name) is None and value is not None
        ]
        if known and made:
            # It may have drawn something to keep, such as a projection. That must come from the user's own seed.
            for name in made:
                object.__setattr__(self.processor, name, None) if name in before else object.__delattr__(
                    self.processor, name
                )
            held, self._may_hold_rngs = self.held_rngs, False
            try:
                with preserve_rngs(held=held):
                    self._run(replace(self._copy_of(spare.take([0])), stats=Stats()))
            finally:
                self._may_hold_rngs = True
        self._held_rngs.forget()
        if len(self.held_rngs) > known or (known and made):
            return self._run(spare)
        stats += counts
        return replace(done, stats=stats), rest and replace(rest, stats=stats)

    def _copy_of(self, chunk: Chunk) -> Chunk:
        copies = {key: own_copy(chunk.columns[key]) for key in self.sources(chunk.columns)}
        return replace(chunk, columns=chunk.columns | copies, partial_keys=set(chunk.partial_keys))

    def _run(self, chunk: Chunk) -> tuple[Chunk, Chunk | None]:
        if self.batched and (columns := self._try_whole(chunk)) is not None:
            keep = columns.pop(KEEP, None)
            chunk.columns.update(columns)
            chunk.partial_keys -= columns.keys()
            return (chunk if keep is None else self._keep(chunk, list(keep))), None
        return self.merge(chunk, self._one_by_one(chunk))

    def results(self, chunk: Chunk) -> list[Result]:
        """What the processor returns for the first samples of the chunk, under the sample's keys."""
        if self.batched and (columns := self._try_whole(chunk)) is not None:
            return _split(columns, len(chunk))
        return self._one_by_one(chunk)

    def merge(self, chunk: Chunk, results: list[Result]) -> tuple[Chunk, Chunk | None]:
        rest = None
        if len(results) < len(chunk):
            chunk, rest = chunk.take(range(len(results))), chunk.take(range(len(results), len(chunk)))
        if chunk.skips_faults and any(result is _SKIPPED for result in results):
            chunk = chunk.take(position for position, result in enumerate(results) if result is not _SKIPPED)
            results = [result for result in results if result is not _SKIPPED]
        chunk = self._keep(chunk, [result is not None for result in results])
        for key, column in columns_of([result for result in results if result is not None])[0].items():
            chunk.set_column(key, column)
        return chunk, rest

    def _keep(self, chunk: Chunk, keep: list[Any]) -> Chunk:
        if all(keep):
            return chunk
        kept = chunk.take(position for position, stays in enumerate(keep) if stays)
        chunk.stats.dropped[self.name] += len(chunk) - len(kept)
        return kept

    def _try_whole(self, chunk: Chunk) -> dict[str, Any] | None:
        """The batch path's columns, or None if the samples have to go through it singly."""
        if chunk.partial_keys and self.sources(chunk.partial_keys):
            return None
        try:
            if not chunk.skips_faults:
                return self._call_batch(chunk, chunk.stats)
            columns = self._call_batch(chunk, counts := Stats())
            chunk.stats += counts  # A batch that fails is run again, so its counts are added only on success.
            return columns
        except Exception as error:
            failure = error
        if chunk.skips_faults and (isinstance(failure, BadSample) or chunk.lack_in(0)):
            return None
        # If one sample is at fault, running them singly raises an error that names it.
        self._one_by_one(chunk)
        raise_with_context(
            failure, f"stage {self.name!r}, the batch that starts with {chunk.describe(chunk.indices[0])}"
        )

    def _call_batch(self, chunk: Chunk, stats: Stats) -> dict[str, Any]:
        given = chunk.columns
        if self.inputs:
            given = {key: given[source] for key, source in self.inputs.items() if source in given}
        if not self.takes_files:
            given = self._decoded(given)
        seeds = None if self.deterministic else chunk.seeding.for_samples(self.name, chunk.indices)
        token = running_stage.set((stats, self.name))
        try:
            seed = chunk.seeding.for_group(self.name, chunk.indices) if self.needs_seeding else None
            with nullcontext() if seed is None else preserve_rngs(seed, self.held_rngs):
                result = self.processor.process_batch(self.make_columns(given, len(chunk), seeds))
        finally:
            running_stage.reset(token)
        columns = checked_columns(result, len(chunk))
        return self.renamed({k: c if isinstance(c, list | torch.Tensor) else list(c) for k, c in columns.items()})

    def _decoded(self, columns: dict[str, Column]) -> dict[str, Column]:
        """The columns, with the files that the processor may read loaded, and the other files left out."""
        files = [key for key, column in columns.items() if has_deferred(column)]
        if not files:
            return columns
        wanted = columns if self.inputs else self.sources(columns)
        return {
            key: [resolved(value) for value in column] if key in files else column
            for key, column in columns.items()
            if key in wanted or key not in files
        }

    def _one_by_one(self, chunk: Chunk) -> list[Result]:
        results: list[Result] = []
        seeds = chunk.seeding.for_samples(self.name, chunk.indices) if self.needs_seeding else None
        rows = [] if self.batched else chunk.rows(self.inputs)
        files = [column for column in chunk.columns.values() if has_deferred(column)]
        held = 0
        token = running_stage.set((chunk.stats, self.name))
        try:
            with preserve_rngs(held=self.held_rngs) if seeds else nullcontext():
                for position, index in enumerate(chunk.indices):
                    if seeds:
                        seed_rngs(seeds[position])
                    try:
                        results.append(
                            self._call_singly(chunk, position) if self.batched else self._call(rows[position])
                        )
                    except Exception as error:
                        chunk.skip_or_raise(
                            chunk.lack_in(position) or error, f"stage {self.name!r}, {chunk.describe(index)}"
                        )
                        results.append(_SKIPPED)
                    if files and (held := held + _held_bytes(files, position)) > MAX_DECODED_BYTES:
                        break
        finally:
            running_stage.reset(token)
        return results

    def _call_singly(self, chunk: Chunk, position: int) -> Result:
        return _split(self._call_batch(chunk.take([position]), chunk.stats), 1)[0]

    def _call(self, row: dict[str, Any]) -> Result:
        item = self.make_item(row)
        if self._wants_bare_value:
            key = next(iter(self.inputs)) if self.inputs else keys_read(self.reads or ["image"], row)[0]
            result = self.processor(item[key])
        else:
            result = self.processor(item)
        if result is None:
            return None
        if isinstance(result, Item):
            result = result.undecoded()
        elif not isinstance(result, dict | Mapping):
            result = {self._key_for_bare(item, result): result}
        if self.inputs or self.outputs:
            return self.renamed(result)
        # Tensors that were only passed on stay in their stacked columns.
        return {k: v for k, v in result.items() if not (v is row.get(k) and isinstance(v, torch.Tensor))}

    def _key_for_bare(self, item: Item, result: Any) -> str:
        """A bare result replaces the one value that it was made from."""
        keys = set(self.outputs) if len(self.outputs) == 1 else set(item.read)
        if len(keys) != 1 or isinstance(result, bool):
            raise ProcessorError(
                f"{type(self.processor).__name__} returned a bare {type(result).__name__}, and it is unclear "
                "under which key that belongs. Return a dict, or None to drop the sample."
            )
        return keys.pop()

    def renamed(self, result: Mapping[str, Any]) -> dict[str, Any]:
        if not self.outputs:
            return dict(result)
        if lacking := self.outputs.keys() - result.keys():
            raise ProcessorError(f"`outputs` names {sorted(lacking)}, but the result has only {list(result)}")
        renamed = {key: value for key, value in result.items() if key not in self.outputs}
        return renamed | {target: result[key] for key, target in self.outputs.items() if target is not None}


def _held_bytes(columns: list[Column], position: int) -> int:
    return sum(getattr(column[position], "held_bytes", 0) for column in columns)


def _split(columns: dict[str, Any], size: int) -> list[Result]:
    keep = columns.pop(KEEP, [True] * size)
    values = {key: entries(column) for key, column in columns.items()}
    return [{key: column[i] for key, column in values.items()} if keep[i] else None for i in range(size)]
