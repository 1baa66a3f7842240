"""What observers share: looking at a stage's input, and putting a stage off until its result is read."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from mmproc.core.chunk import Chunk
from mmproc.core.deferred import Deferred, has_deferred, resolved
from mmproc.core.errors import DataError
from mmproc.core.rng import preserve_global_rngs, seed_global_rngs
from .item import Item
from .stage import Result, Stage


def look_at_inputs(stage: Stage, chunk: Chunk, look: Callable[[Any], Any]) -> None:
    """Call `look` on each sample as the stage will see it, and with the stage's seeds."""
    seeds = chunk.seeding.for_samples(stage.name, chunk.indices)
    with nullcontext() if stage.thread_safe else preserve_global_rngs():
        for row, seed in zip(chunk.rows(stage.inputs), seeds, strict=True):
            if not stage.thread_safe:
                seed_global_rngs(seed)
            with suppress(DataError, KeyError, TypeError):  # The stage itself reports a bad input.
                look(Item(row))


def opens_files(stage: Stage, chunk: Chunk) -> bool:
    """Whether it is a built-in that would open images or arrays, and whose results can be named beforehand."""
    if not (stage.is_built_in and stage.reads and (stage.writes or stage.takes_files)):
        return False
    return stage.takes_files or any(has_deferred(chunk.columns[key]) for key in stage.sources(chunk.columns))


class DeferredStage(Stage):
    """Runs the stage on a sample only if one of its results is read. It is for stages that drop no sample."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage.name, stage.processor, stage.inputs, stage.outputs)

    def run(self, chunk: Chunk) -> tuple[Chunk, Chunk | None]:
        given = replace(chunk, columns=dict(chunk.columns), partial_keys=set(chunk.partial_keys), skips_faults=False)
        runs = [_LaterRun(self, given, position) for position in range(len(chunk))]
        readable = dict.fromkeys(key for keys in self.reads for key in ([keys] if isinstance(keys, str) else keys))
        # An optional input, such as a detection target, comes back only if it was there.
        returned = [key for key in self.writes or readable if key not in readable or self.source(key) in given.columns]
        for key in self.targets(returned):
            chunk.set_column(key, [_LaterResult(run, key) for run in runs])
        return chunk, None


@dataclass
class _LaterRun:
    stage: Stage
    chunk: Chunk
    position: int
    result: Result = None


@dataclass
class _LaterResult(Deferred):
    run: _LaterRun
    key: str

    def resolve(self) -> Any:
        run = self.run
        sample = run.chunk.take([run.position])
        run.result = run.result or sample.rows()[0] | (run.stage.results(sample)[0] or {})
        return resolved(run.result[self.key])
