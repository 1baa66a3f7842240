"""Ray Data: the pipeline as a `map_batches` stage, and Ray's actors in the place of our workers."""

import os
import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from mmproc.core.chunk import Chunk, entries
from mmproc.core.errors import ConfigError, DataError, ProcessorError, suggest
from mmproc.core.extras import import_extra
from mmproc.core.plugins import imported_folders
from mmproc.core.stats import Stats
from mmproc.datasets import BatchTransform
from mmproc.datasets.loading.batching import Loaded
from mmproc.datasets.loading.failures import Failure, unless_failed
from mmproc.datasets.loading.fetching import draws_of, fetch_records, innermost, stream_of
from mmproc.datasets.loading.schedule import Task
from mmproc.datasets.loading.workers import Workers
from mmproc.datasets.reading import most_faults, report_faults

from .ray_tally import Tally

ray = import_extra("ray", "ray", "Scaling out on Ray")
import_extra("ray.data", "ray", "Scaling out on Ray")

_MOST_ATTEMPTS = 4


def _start_tally() -> Any:
    node = ray.get_runtime_context().get_node_id()  # The one machine that the run cannot lose anyway.
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=True)
    return ray.remote(num_cpus=0, scheduling_strategy=here)(Tally).remote()


@contextmanager
def _attempting(tally: Any, work: str) -> Iterator[None]:
    """Ray tries again without end, so a sample that crashes every worker would hang the run."""
    if ray.get(tally.begin.remote(work)) >= _MOST_ATTEMPTS:
        raise ProcessorError(f"{_MOST_ATTEMPTS} workers in turn have died on {work}, by a crash or for lack of memory")
    try:
        yield
    finally:
        tally.finish.remote(work)


class _Shipped:
    """An object that is unpickled only once the worker can import the classes in `user_dir`."""

    def __init__(self, value: Any) -> None:
        self._folders, self._pickled = imported_folders(), ray.cloudpickle.dumps(value)

    def open(self) -> Any:
        sys.path += [folder for folder in self._folders if folder not in sys.path]
        return pickle.loads(self._pickled)


class RayStage:
    """A pipeline for Ray Data. It is a dataset, which reads for itself, or a BatchTransform, which takes records.

    A sample draws as it does in a dataset, by its number in `index_column`.
    """

    def __init__(self, pipeline: Any, *, index_column: str = "id", epoch: int = 0) -> None:
        if isinstance(pipeline, BatchTransform):
            if epoch:
                raise ConfigError("is for a dataset. Give a BatchTransform its epoch when you make it.", "epoch")
        elif stream_of(pipeline) is not None:
            raise ConfigError(
                "a stream has no indices to share out. Read its files with Ray, and pass a BatchTransform."
            )
        self._pipeline, self._options = pipeline, (index_column, epoch)

    def __call__(self, rows: Any = None, *, batch_size: int = 64, **options: Any) -> Any:
        """A Ray dataset of the processed samples. Without `rows`, of all of the dataset's.

        The `options` go to `map_batches`. Each call starts the counts anew.
        """
        if rows is None and isinstance(self._pipeline, BatchTransform):
            raise ConfigError("a BatchTransform has no records of its own. Pass a Ray dataset of them.")
        self._tally = _start_tally()
        return (ray.data.range(len(self._pipeline)) if rows is None else rows).map_batches(
            _Processing,
            fn_constructor_args=(_Shipped(self._pipeline), self._tally, *self._options),
            batch_size=batch_size,
            batch_format="pyarrow",
            **options,
        )

    @property
    def stats(self) -> Stats:
        """The counts so far. A batch that Ray runs again counts once."""
        counts = ray.get(self._tally.counts.remote()) if hasattr(self, "_tally") else []
        return sum(map(pickle.loads, counts), Stats())


class _Processing:
    def __init__(self, pipeline: _Shipped, tally: Any, index_column: str, epoch: int) -> None:
        self._pipeline, self._tally, self._index_column, self._epoch = pipeline.open(), tally, index_column, epoch

    def __call__(self, batch: pa.Table) -> Iterator[dict[str, Any]]:
        indices, pipeline = self._indices(batch), self._pipeline
        parts = [pipeline.dataset] if isinstance(pipeline, BatchTransform) else list(innermost(pipeline))
        with _attempting(self._tally, f"the batch that starts with sample {indices[0]}"):
            if isinstance(pipeline, BatchTransform):
                chunk = pipeline.run(batch.to_pydict(), indices)
            else:
                chunk = fetch_records(pipeline, indices, draws_of(pipeline, self._epoch), Stats(read=len(indices)))
                chunk.stats.kept = len(chunk)
        faults = chunk.stats.faults
        total = ray.get(self._tally.add.remote(indices, ray.cloudpickle.dumps(chunk.stats), faults))
        report_faults(faults, total, most_faults(parts))
        if chunk.indices:
            yield _as_arrays(chunk)

    def _indices(self, batch: pa.Table) -> list[int]:
        name, columns = self._index_column, batch.column_names
        if name not in columns:
            raise DataError(
                f"the rows need a number of their own in `index_column`, and have no {name!r}.{suggest(name, columns)}"
            )
        indices: list[int] = batch[name].to_pylist()
        if not all(isinstance(index, int) and index >= 0 for index in indices):
            raise DataError(f"the `index_column` {name!r} must hold whole numbers from 0 up, got {indices!r:.60}")
        return indices


def _as_arrays(chunk: Chunk) -> dict[str, Any]:
    return {key: _as_array(column) for key, column in chunk.whole_columns().items()}


def _as_array(column: Any) -> Any:
    return column.numpy() if isinstance(column, torch.Tensor) else list(map(_as_numpy, entries(column)))


def _as_numpy(value: Any) -> Any:
    if isinstance(value, torch.Tensor | Image.Image):
        return np.asarray(value)[()]
    if isinstance(value, Mapping):
        return {key: _as_numpy(item) for key, item in value.items()}
    return list(map(_as_numpy, value)) if isinstance(value, list | tuple) else value


class RayWorkers(Workers):
    """Does tasks in a pool of actors, and gives their results as they come. Ray redoes those of an actor that dies."""

    def run(self, tasks: Iterator[Task]) -> Iterator[Loaded]:
        rows = [{"task": pickle.dumps(task)} for task in tasks]
        count = max(self._count, 1)
        results = ray.data.from_items(rows, override_num_blocks=len(rows)).map_batches(
            _Doing,
            fn_constructor_args=(_Shipped(self._job), _start_tally()),
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=min(count, cores()), max_size=count),
        )
        for row in results.iter_rows():
            yield unless_failed(pickle.loads(row["result"]))


class _Doing:
    def __init__(self, job: _Shipped, tally: Any) -> None:
        self._shipped, self._tally = job, tally

    @cached_property
    def _job(self) -> Any:
        return self._shipped.open()

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, list[bytes]]:
        return {"result": [ray.cloudpickle.dumps(self._do(pickle.loads(task))) for task in batch["task"]]}

    def _do(self, task: Task) -> Loaded | Failure:
        try:
            with _attempting(self._tally, str(task.samples[0])):
                loaded: Loaded = self._job(task)
        except Exception as error:
            return Failure.of(error)
        return loaded


def cores() -> int:
    return max(int(ray.cluster_resources().get("CPU", 1)), 1)


@contextmanager
def connected(**options: Any) -> Iterator[None]:
    """To the cluster that RAY_ADDRESS names. Without one, to a Ray of our own that talks only to this machine."""
    if ray.is_initialized():
        yield
        return
    if os.environ.get("RAY_ADDRESS"):
        ray.init(**options)
    else:
        _start_on_loopback(options)
    try:
        yield
    finally:
        ray.shutdown()


def _start_on_loopback(options: dict[str, Any]) -> None:
    """By itself, Ray on Linux listens on the machine's outer address."""
    private = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        patch.dict(os.environ, private),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # With no dashboard this process only gathers usage data, and probes clouds' metadata even if that is off.
        patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(address="local", include_dashboard=False, **options)
