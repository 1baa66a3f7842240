"""`build_loader`: checking its arguments, and putting the parts together."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch

from ...core.build import build_processors, parse_specs
from ...core.errors import ConfigError, config_path
from ...core.processor import BaseProcessor
from ...core.stage import Stage
from ..ranks import group_size
from .batching import BatchMaker, Finisher
from .fetching import draws_of, innermost, stream_of
from .loader import Loader
from .sampling import Grouping, require_count
from .schedule import IndexSchedule, Ranks
from .streaming import StreamSchedule
from .workers import choose_workers


def build_loader(
    dataset: Any,
    batch_size: int | None = None,
    *,
    shuffle: bool = False,
    seed: int | None = None,
    num_workers: int = 0,
    drop_last: bool = False,
    pad_last: bool = False,
    bucket_by: str | None = None,
    bucket_edges: Sequence[int] | None = None,
    max_tokens: int | None = None,
    cut_padding: bool = True,
    num_samples: int | None = None,
    weights: Any = None,
    sampler: Any = None,
    batch_sampler: Any = None,
    shuffle_buffer: int = 1000,
    rank: int | None = None,
    world_size: int | None = None,
    steps_per_epoch: int | None = None,
    training: bool | None = None,
    batch_processors: Any = None,
    worker_type: Literal["auto", "threads", "processes"] = "auto",
    multiprocessing_context: Any = None,
    prefetch_factor: int = 2,
    pin_memory: bool = False,
) -> Loader:
    """A loader over one of our datasets, or any torch dataset. docs/loading.md explains each argument."""
    rebuild = partial(build_loader, **locals())
    for name, value, least in (
        ("num_workers", num_workers, 0),
        ("seed", seed, -(1 << 63)),
        ("shuffle_buffer", shuffle_buffer, 1),
        ("steps_per_epoch", steps_per_epoch, 1),
        ("prefetch_factor", prefetch_factor, 1),
    ):
        require_count(name, value, least)
    grouping = Grouping.given(batch_size, shuffle, drop_last, bucket_by, bucket_edges, max_tokens)
    if pad_last and (drop_last or max_tokens or batch_sampler is not None):
        raise ConfigError("needs a fixed `batch_size`, and cannot go with `drop_last`", "pad_last")
    ranks = Ranks.given(rank, world_size)
    first, *_ = innermost(dataset)
    training = bool(getattr(first, "training", shuffle)) if training is None else training
    seed = int(draws_of(dataset).seed if seed is None else seed)

    selection = {
        "num_samples": num_samples,
        "weights": weights,
        "sampler": sampler,
        "batch_sampler": batch_sampler,
    }
    schedule: IndexSchedule | StreamSchedule
    if (stream := stream_of(dataset)) is not None:
        _check_stream_options(selection, ranks, steps_per_epoch)
        schedule = StreamSchedule(dataset, stream, grouping, ranks, shuffle_buffer)
    else:
        schedule = IndexSchedule(dataset, grouping, ranks, **selection)
        schedule.lengths  # noqa: B018 (measured now, so that a mistake shows now)

    may_fill = not training and (ranks.world_size > 1 or steps_per_epoch is not None)
    extra_stages = _batch_stages(batch_processors, getattr(first, "data_dir", None), training)
    finisher = Finisher(
        dataset, extra_stages, cut_padding and bool(bucket_by), may_fill, grouping.batch_size if pad_last else None
    )
    job = BatchMaker(dataset, finisher)
    workers = choose_workers(job.thread_hazard(), num_workers, worker_type, prefetch_factor, multiprocessing_context)
    settings = vars(grouping) | {
        "bucket_edges": list(grouping.bucket_edges or ()),
        "seed": seed,
        "world_size": ranks.world_size,
        "pad_last": pad_last,
        "num_samples": num_samples,
        "steps_per_epoch": steps_per_epoch,
        "training": training,
        "shuffle_buffer": shuffle_buffer if isinstance(schedule, StreamSchedule) else None,
        "batch_processors": [
            repr(stage.processor) for stage in extra_stages if isinstance(stage.processor, BaseProcessor)
        ],
    }
    pin = pin_memory and torch.accelerator.is_available()
    awaits_group = rank is None and world_size is None and ranks.world_size == 1
    return Loader(
        dataset, workers, seed, training, steps_per_epoch, pin, ranks, schedule, job, settings, rebuild, awaits_group
    )


def _check_stream_options(selection: dict[str, Any], ranks: Ranks, steps_per_epoch: int | None) -> None:
    for name, value in selection.items():
        if value is not None:
            raise ConfigError("needs a dataset with indices, and this one is a stream", name)
    if ranks.world_size not in (1, group_size()) and steps_per_epoch is None:
        raise ConfigError(
            "A stream on several ranks needs `steps_per_epoch`, or a torch.distributed process group of all the "
            "ranks, so that they can agree on where the epoch ends."
        )


def _batch_stages(block: Any, data_dir: Any, training: bool) -> list[Stage]:
    with config_path("batch_processors"):
        specs = parse_specs(block)
        built = build_processors(specs, data_dir, training=training)
    return [Stage(name, built[name], spec.inputs, spec.outputs) for name, spec in specs.items()]
