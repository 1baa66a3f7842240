"""One processor at work on a chunk: key mapping, seeding, merging, dropping and blame."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from .chunk import Chunk, Column, columns_of, entries, has_deferred, resolved
from .errors import BadSample, ProcessorError, raise_with_context
from .item import Item
from .processor import KEEP, Columns, checked_columns, claim, keys_read
from .randomness import borrowed_globals, seed_globals
from .stats import Stats, running_stage

MOST_DECODED_BYTES = 1 << 28
"""Past this many decoded pixels, the samples so far finish the pipeline before any more are decoded."""

Result = dict[str, Any] | None
_SKIPPED: dict[str, Any] = {}
"""The result for a sample whose fault has been counted already."""


class Stage:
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
        self.batched = claim(processor, "process_batch") is not None
        self.deterministic = bool(claim(processor, "deterministic"))
        self.thread_safe = bool(claim(processor, "thread_safe"))
        self.takes_files = self.batched and bool(claim(processor, "takes_files"))
        self.reads = claim(processor, "reads")
        self.writes = claim(processor, "writes")
        self.uses_globals = not (self.deterministic or self.thread_safe)

    def __str__(self) -> str:
        return f"{self.name}: {type(self.processor).__name__}, {'by batch' if self.batched else 'by sample'}"

    def sources(self, keys: Iterable[str]) -> list[str]:
        """Those of a sample's `keys` that the processor might read."""
        if self.inputs:
            return [key for key in keys if key in self.inputs.values()]
        if self.reads is None:
            return list(keys)
        return [key for key in keys if any(key == w if isinstance(w, str) else key in w for w in self.reads)]

    def run(self, chunk: Chunk) -> tuple[Chunk, Chunk | None]:
        """The samples that are done and kept, and those that are still to do, if memory ran short."""
        if self.batched and (columns := self._try_whole(chunk)) is not None:
            keep = columns.pop(KEEP, None)
            chunk.columns.update(columns)
            chunk.patchy -= columns.keys()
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
        if chunk.patchy and self.sources(chunk.patchy):
            return None
        try:
            if not chunk.skips_faults:
                return self._call_batch(chunk, chunk.stats)
            columns = self._call_batch(chunk, counts := Stats())
            chunk.stats += counts  # Only now, since a batch that fails is run again.
            return columns
        except Exception as error:
            failure = error
        if chunk.skips_faults and isinstance(failure, BadSample):
            return None
        # Going through them singly raises for the sample that is at fault, if it is any one's.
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
        seeds = None if self.deterministic else chunk.draws.for_samples(self.name, chunk.indices)
        token = running_stage.set((stats, self.name))
        try:
            with borrowed_globals() if self.uses_globals else nullcontext():
                if self.uses_globals:
                    seed_globals(chunk.draws.for_group(self.name, chunk.indices))
                result = self.processor.process_batch(Columns(given, len(chunk), seeds))
        finally:
            running_stage.reset(token)
        columns = checked_columns(result, len(chunk))
        return self.renamed({k: c if isinstance(c, list | torch.Tensor) else list(c) for k, c in columns.items()})

    def _decoded(self, columns: dict[str, Column]) -> dict[str, Column]:
        """Without the files that the processor does not read, and with those that it does decoded."""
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
        seeds = chunk.draws.for_samples(self.name, chunk.indices) if self.uses_globals else None
        rows = [] if self.batched else chunk.rows(self.inputs)
        files = [column for column in chunk.columns.values() if has_deferred(column)]
        held = 0
        token = running_stage.set((chunk.stats, self.name))
        try:
            with borrowed_globals() if seeds else nullcontext():
                for position, index in enumerate(chunk.indices):
                    if seeds:
                        seed_globals(seeds[position])
                    try:
                        results.append(
                            self._call_singly(chunk, position) if self.batched else self._call(rows[position])
                        )
                    except Exception as error:
                        chunk.skip_or_raise(error, f"stage {self.name!r}, {chunk.describe(index)}")
                        results.append(_SKIPPED)
                    if files and (held := held + _held_bytes(files, position)) > MOST_DECODED_BYTES:
                        break
        finally:
            running_stage.reset(token)
        return results

    def _call_singly(self, chunk: Chunk, position: int) -> Result:
        return _split(self._call_batch(chunk.take([position]), chunk.stats), 1)[0]

    def _call(self, row: dict[str, Any]) -> Result:
        item = Item(row)
        if getattr(self.processor, "wants_bare_value", False):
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
