"""`build_loader`: checking its arguments, and putting the parts together."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch

from mmproc.core.errors import ConfigError, config_path
from mmproc.core.pipeline import Stage
from mmproc.core.processor import BaseProcessor, build_processors, parse_specs
from mmproc.datasets.dataset import unwrap
from mmproc.datasets.sampling import Grouping, IndexSchedule, StreamSchedule, UserSampler, require_count
from mmproc.datasets.sampling.ranks import RankOptions, group_size
from .assembly import BatchAssembler
from .loader import Loader
from .passes import map_in_processes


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
    pack: int | None = None,
    cut_padding: bool = True,
    num_samples: int | None = None,
    weights: Any = None,
    sampler: Any = None,
    batch_sampler: Any = None,
    sampler_is_split: bool | None = None,
    shuffle_buffer: int = 1000,
    rank: int | None = None,
    world_size: int | None = None,
    steps_per_epoch: int | None = None,
    training: bool | None = None,
    batch_processors: Any = None,
    worker_type: Literal["auto", "threads", "processes"] = "auto",
    multiprocessing_context: Any = None,
    prefetch_factor: int = 2,
    persistent_workers: bool = False,
    pin_memory: bool = False,
) -> Loader:
    """A loader over one of our datasets, or any torch dataset. Each loop over it is one epoch.

    The batches depend on the seed and the epoch, and never on the number or kind of workers.

    Args:
        dataset: The result of `build_dataset`, a Subset, ConcatDataset or Mix of such, or any dataset or iterable.
        batch_size: Samples per batch, on each rank. The default is 1, or no limit with `max_tokens`.
        shuffle: Give each epoch another order.
        seed: The seed of the order and of all stages. The default is the `seed` in the dataset's config.
        num_workers: The number of threads or processes. With 0, the caller does the work.
        drop_last: Leave out batches that are not full.
        pad_last: Fill short batches with repeats, which are false in `batch.valid`.
        bucket_by: A field, to put samples of like length into one batch.
        bucket_edges: Rising lengths at which buckets end. No batch mixes two buckets.
        max_tokens: The limit on a batch's samples times its longest length. It needs `bucket_by`.
        pack: Fill each row with whole samples, up to this many `input_ids`. `batch_size` then counts rows.
        cut_padding: With `bucket_by` or `pack`, cut padded fields to the batch's longest row.
        num_samples: How many samples an epoch has. They are chosen anew each epoch.
        weights: One number per sample, to draw by, with replacement.
        sampler: An iterable of indices, to take the place of our order.
        batch_sampler: An iterable of lists of indices, to take the place of our batches.
        sampler_is_split: Whether that sampler, or a stream, gives each rank its own. By default, the ranks compare.
        shuffle_buffer: How many records of a stream are shuffled, and put into buckets, together.
        rank: This process's number. The default comes from `torch.distributed`.
        world_size: The number of processes that share the data. Pass 1 to read all of it here.
        steps_per_epoch: Cut or fill each epoch to this many batches. It gives a stream a length.
        training: Whether a step with no samples gets others, and not a filler. Default: the dataset's, else `shuffle`.
        batch_processors: A block of further batch processors, which run after the dataset's own.
        worker_type: `auto` takes threads if every stage is safe in them and they prove fast, and otherwise processes.
        multiprocessing_context: How processes start, as in torch. Giving one asks for processes.
        prefetch_factor: How many batches each worker makes ahead.
        persistent_workers: Keep processes between epochs. They then miss changes to your processors and globals.
        pin_memory: Pin each batch's memory, if there is an accelerator.

    Example:
        >>> loader = build_loader([{"id": i} for i in range(5)], batch_size=2)
        >>> [batch.id.tolist() for batch in loader]
        [[0, 1], [2, 3], [4]]
    """
    rebuild = partial(build_loader, **locals())
    require_count("num_workers", num_workers, 0)
    require_count("seed", seed, -(1 << 63))
    require_count("shuffle_buffer", shuffle_buffer, 1)
    require_count("steps_per_epoch", steps_per_epoch, 1)
    require_count("prefetch_factor", prefetch_factor, 1)
    if pad_last and (drop_last or max_tokens or batch_sampler is not None):
        raise ConfigError("needs a fixed `batch_size`, and cannot go with `drop_last`", "pad_last")
    ranks, view = RankOptions(rank, world_size), unwrap(dataset)
    grouping = Grouping.given(
        view.batch_layout, batch_size, shuffle, drop_last, bucket_by, bucket_edges, max_tokens, pack
    )
    if pack and any("input_ids" in padding.keys for padding in view.paddings):
        raise ConfigError(
            "these samples cannot be packed, since they are padded. Use `hf_processor` or `chat`.", "pack"
        )
    first = view.leaves[0]
    if training is None:
        training = bool(shuffle if first.training is None else first.training)
    seed = int(first.seed if seed is None else seed)

    schedule: IndexSchedule | StreamSchedule
    if view.stream is not None:
        _refuse_for_streams(num_samples=num_samples, weights=weights, sampler=sampler, batch_sampler=batch_sampler)
        if ranks.current().world_size not in (1, group_size()) and steps_per_epoch is None:
            raise ConfigError(
                "A stream on several ranks needs `steps_per_epoch`, or a torch.distributed process group of all the "
                "ranks, so that they can agree on where the epoch ends."
            )
        is_split = view.stream.is_split if sampler_is_split is None else sampler_is_split
        schedule = StreamSchedule(view, view.stream, grouping, shuffle_buffer, is_split)
    else:
        if sampler is not None and batch_sampler is not None:
            raise ConfigError("a sampler of your own cannot go with `num_samples`, `weights` or another sampler")
        own = sampler if batch_sampler is None else batch_sampler
        users = None if own is None else UserSampler(own, batch_sampler is not None, sampler_is_split)
        # A model's own processor takes long over each sample. Other stages are done before processes have started.
        is_slow = num_workers > 1 and bool(view.batch_layout.joins)
        map_chunks = partial(map_in_processes, num_workers, multiprocessing_context) if is_slow else map
        schedule = IndexSchedule(view, grouping, num_samples, weights, users, map_chunks)
        if users:
            users.announce(seed, len(view), ranks.current())

    stages = _batch_stages(batch_processors, first.data_dir, training)
    settings = vars(grouping) | {
        "bucket_edges": list(grouping.bucket_edges or ()),
        "seed": seed,
        "pad_last": pad_last,
        "num_samples": num_samples,
        "steps_per_epoch": steps_per_epoch,
        "training": training,
        "shuffle_buffer": None if view.stream is None else shuffle_buffer,
        "batch_processors": [repr(stage.processor) for stage in stages if isinstance(stage.processor, BaseProcessor)],
    }
    pad_to = grouping.batch_size if pad_last else None
    assemble = partial(BatchAssembler.of, view, stages, cut_padding and bool(grouping.bucket_by), pack, pad_to=pad_to)
    workers = num_workers, worker_type, prefetch_factor, multiprocessing_context, persistent_workers
    pin = pin_memory and torch.accelerator.is_available()
    return Loader(view, schedule, ranks, settings, assemble, workers, pin, rebuild)


def _refuse_for_streams(**options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise ConfigError("needs a dataset with indices, and this one is a stream", name)


def _batch_stages(block: Any, data_dir: Any, training: bool) -> list[Stage]:
    with config_path("batch_processors"):
        specs = parse_specs(block)
        built = build_processors(specs, data_dir, training=training)
    return [Stage(name, built[name], spec.inputs, spec.outputs) for name, spec in specs.items()]
