"""One processor at work on a collated batch."""

from collections.abc import Mapping
from contextlib import nullcontext
from time import perf_counter
from typing import Any

from .chunk import Chunk
from .errors import ProcessorError, raise_with_context
from .randomness import batch_seed, borrowed_globals, seed_globals
from .sample import SampleList
from .stage import Stage
from .stats import running_stage


def run_on_batch(stage: Stage, batch: Any, chunk: Chunk) -> Any:
    """A dict result is merged into a copy of the batch. Any other result, such as a tuple, replaces it."""
    began = perf_counter()
    seed = chunk.draws.for_group(stage.name, chunk.indices)
    stage_token, seed_token = running_stage.set((chunk.stats, stage.name)), batch_seed.set(seed)
    try:
        with borrowed_globals() if stage.uses_globals else nullcontext():
            if stage.uses_globals:
                seed_globals(seed)
            return _merged(stage, batch)
    except Exception as error:
        where = f"batch stage {stage.name!r}, the batch that starts with {chunk.describe(chunk.indices[0])}"
        raise_with_context(error, where)
    finally:
        running_stage.reset(stage_token)
        batch_seed.reset(seed_token)
        chunk.stats.seconds[stage.name] += perf_counter() - began


def _merged(stage: Stage, batch: Any) -> Any:
    if not isinstance(batch, SampleList):
        raise ProcessorError(f"it needs a batch with named fields, but got a {type(batch).__name__}")
    seen = batch.copy()
    if stage.inputs:
        seen = SampleList.of({key: getattr(batch, source) for key, source in stage.inputs.items()})
    result = stage.processor(seen)
    if result is None:
        raise ProcessorError("it returned None, but a whole batch cannot be dropped. Filter under `processors`.")
    if not isinstance(result, Mapping):
        return result
    merged = batch.copy()
    merged.update(stage.renamed(result))
    return merged
