"""Stages in order, and the hook through which tools follow them."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

from mmproc.core.chunk import Chunk
from mmproc.core.processor import trait
from .stage import Stage


class Observer:
    """Follows a chunk through a pipeline. A subclass overrides what it needs; this class changes nothing."""

    def start(self, chunk: Chunk) -> None:
        """Called with the records, before any stage has run."""

    def before(self, stage: Stage, chunk: Chunk) -> Stage | None:
        """The stage to run on the chunk: this one, another in its place, or None for none."""
        return stage

    def after(self, stage: Stage, chunk: Chunk) -> None:
        """Called with the samples that the stage kept. The next stage may change them in place."""

    def finish(self, chunk: Chunk) -> Chunk:
        """The pipeline's result. By default, the files that no stage has read are loaded now."""
        return chunk.resolved()

    def after_batch_stage(self, stage: Stage | None, batch: Any) -> None:
        """Called with a batch once it is collated, with no stage, and then after each batch processor."""


NO_OBSERVER = Observer()


class Pipeline:
    """The stages of a dataset. Printing it shows how each will run."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = list(stages)

    def run(self, chunk: Chunk, observer: Observer = NO_OBSERVER) -> Chunk:
        """The samples that every stage kept. The chunk that is passed in is used up."""
        observer.start(chunk)
        return self._run_from(0, chunk, observer)

    def _run_from(self, start: int, chunk: Chunk, observer: Observer) -> Chunk:
        for position, stage in enumerate(self.stages[start:], start):
            if not chunk.indices:
                break
            if (chosen := observer.before(stage, chunk)) is None:
                continue
            finished: list[Chunk] = []
            while True:
                began = perf_counter()
                chunk, rest = chosen.run(chunk)
                chunk.stats.seconds[stage.name] += perf_counter() - began
                observer.after(stage, chunk)
                if rest is None and not finished:
                    break
                # Memory ran short, so these samples finish the pipeline before the stage decodes any more.
                finished.append(self._run_from(position + 1, chunk, observer))
                if rest is None:
                    return Chunk.join(finished)
                chunk = rest
        return observer.finish(chunk)

    def __str__(self) -> str:
        lines = []
        for stage in self.stages:
            lines.append(str(stage))
            lines += [f"  {line}" for line in str(trait(stage.processor, "plan") or "").splitlines()]
        return "\n".join(lines)
