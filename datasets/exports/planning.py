"""What an export is made from, and how large its shards are."""

import math
from importlib.metadata import version
from typing import Any
from uuid import uuid4

import pyarrow as pa

from ...core.build import build_processors
from ...core.chunk import Chunk
from ...core.files import checksum, signature, under
from ...core.needs import noting_needs
from ...core.randomness import Draws, borrowed_globals
from ...core.stats import Stats
from ..caching.fingerprint import code_fingerprint
from ..loading.fetching import fetch_records, innermost, is_built_in_reader, stream_of
from ..loading.shares import trial_samples
from ..loading.state import describe_dataset, digest
from ..members import members_of
from ..needed_files import files_of, users_files
from ..reading import with_files_kept
from ..sources.records import FileStream
from .shard import table_of

_SHARD_BYTES = 1 << 27
_FEWEST_SHARDS = 16
_SHARD_SAMPLES = 256, 16_384
"""Within these bounds, unless the samples are so large that fewer fill a shard."""


def processed(dataset: Any, samples: list[Any], draws: Draws, stats: Stats) -> Chunk:
    if is_built_in_reader(dataset):
        return with_files_kept(dataset.pipeline.run(dataset.reader.read(samples, draws, stats)))
    return fetch_records(dataset, samples, draws, stats)


def trial_table(dataset: Any, draws: Draws) -> pa.Table:
    samples = trial_samples(dataset)
    return table_of([processed(dataset, samples, draws, Stats())] if samples else [])


def fitting_shard_size(dataset: Any, trial: pa.Table) -> int:
    """A power of two that fills about 128 MiB, and leaves enough shards to share out and to resume from."""
    least, most = _SHARD_SAMPLES
    if stream_of(dataset) is None:
        most = min(max(len(dataset) // _FEWEST_SHARDS, least), most)
    fitting = _SHARD_BYTES * len(trial) // trial.nbytes if len(trial) else least
    return 1 << int(math.log2(max(min(fitting, most), 1)))


def traits_of(dataset: Any, trial: pa.Table) -> dict[str, Any]:
    """More than a loader's, which may resume after its data has moved. Here, old and new samples would be mixed."""
    parts = list(innermost(dataset))
    readers = list(filter(is_built_in_reader, parts))
    streamed = [path for part in readers if isinstance(part.records, FileStream) for path in part.records.paths]
    folders = [
        under(part.data_dir, part.entry.images or "").resolve()
        for part in readers
        if {"image", "npy"} & {*part.fields.dtypes.values()}
    ]
    traits = describe_dataset(dataset) | {
        "the version of mmproc": version("mmproc"),
        "the code of your processors or dataset": digest(list(map(code_fingerprint, parts))),
        "a file that the processors read": digest(list(map(_checksums, parts))),
        "a streamed file": digest([signature(path)[:2] for path in streamed]),
        "the folder of the images or arrays": digest(list(map(str, folders))),
    }
    if len(readers) < len(parts) or any(part.records.fingerprint() is None for part in readers):
        # Python objects have no file to know them by. Of an iterator, not even samples can be tried.
        known_by = trial.to_pydict() if trial_samples(dataset) else uuid4()
        traits["the content of the samples, as far as it can be told,"] = digest(known_by)
    return traits


def _checksums(dataset: Any) -> list[str]:
    """The processors are built once more, to see what they look up."""
    members = members_of(dataset)
    with noting_needs() as needs, borrowed_globals():
        build_processors(
            members and members.specs, getattr(dataset, "data_dir", None), training=getattr(dataset, "training", True)
        )
    return [checksum(file) for needed in (*needs.files, *users_files(needs, dataset)) for file in files_of(needed)]
