"""What an export is made from, and how large its shards are."""

import math
from importlib.metadata import version
from typing import Any
from uuid import uuid4

import pyarrow as pa

from mmproc.core.chunk import Chunk
from mmproc.core.deferred import Deferred, has_deferred
from mmproc.core.files import place_of
from mmproc.core.pipeline import NoStages
from mmproc.core.processor import code_digest, dependencies_of, trait
from mmproc.core.remote.paths import RemotePath
from mmproc.core.remote.reading import Group
from mmproc.core.rng import SeedContext
from mmproc.core.stats import Stats
from mmproc.core.storage import storage
from mmproc.datasets.dataset import DatasetView, KeepFiles, files_of_processors, short_digest, with_named_parts
from mmproc.datasets.sampling import trial_samples
from mmproc.datasets.sources.file_stream import FileStream
from mmproc.datasets.sources.formats.export.shard import SOURCE_INDEX, table_of

CODE = "the code of your processors or dataset"
_FILE_TYPES = {"image", "images", "mask", "video", "audio", "npy"}
_SHARD_BYTES = 1 << 27
_MIN_SHARDS = 16
_SHARD_SIZE_RANGE = 256, 16_384
"""The usual bounds on the samples in a shard. Very large samples may fill a shard with fewer."""


def processed(view: DatasetView, samples: list[Any], seeding: SeedContext, stats: Stats) -> Chunk:
    """Run the pipeline on `samples`. Images that no stage has read stay as files."""
    return with_named_parts(view.fetch(samples, seeding, stats, KeepFiles()))


def inputs_digest(view: DatasetView, samples: list[Any], seeding: SeedContext) -> str:
    """Changes with the images and arrays that `samples` name, without opening any. Empty if there can be none."""
    if not any(leaf.fields and _FILE_TYPES & {*leaf.fields.dtypes.values()} for leaf in view.leaves):
        return ""
    if any(leaf.source is None or leaf.source.runs_user_code for leaf in view.leaves):
        return ""
    columns = filter(has_deferred, view.fetch(samples, seeding, Stats(), NoStages()).columns.values())
    return short_digest([value.content_key() for column in columns for value in column if isinstance(value, Deferred)])


def trial_table(view: DatasetView, seeding: SeedContext) -> pa.Table:
    """Process a few samples, to learn their size and to find mistakes before anything is written."""
    samples = trial_samples(view)
    return table_of([processed(view, samples, seeding, Stats())] if samples else [])


def fitting_shard_size(view: DatasetView, trial: pa.Table) -> int:
    """The samples per shard: a power of two that fills about 128 MiB, and leaves enough shards for parallel work."""
    least, most = _SHARD_SIZE_RANGE
    if view.stream is None:
        most = min(max(len(view) // _MIN_SHARDS, least), most)
    fitting = _SHARD_BYTES * len(trial) // trial.nbytes if len(trial) else least
    return 1 << int(math.log2(max(min(fitting, most), 1)))


def identity_of(view: DatasetView, trial: pa.Table) -> dict[str, Any]:
    """What must be unchanged for an export to be resumed. The keys are stored, and appear in error messages."""
    leaves = view.leaves
    group = Group()
    streamed = [path for leaf in leaves if isinstance(leaf.source, FileStream) for path in leaf.source.paths]
    streamed = [group.add(path) if isinstance(path, RemotePath) else path for path in streamed]
    folders = [
        place_of(leaf.data_dir, folder).resolve()
        for leaf in leaves
        if leaf.entry and leaf.fields and _FILE_TYPES & {*leaf.fields.dtypes.values()}
        for folder in (leaf.entry.images if isinstance(leaf.entry.images, list) else [leaf.entry.images or ""])
    ]
    files = [[c for f in files_of_processors(leaf) if f.affects_samples for c in f.checksums()] for leaf in leaves]
    identity = view.identity("the dataset") | {
        "the version of mmproc": version("mmproc"),
        CODE: short_digest(code) if (code := users_code(view)) else None,
        "a file that the processors read": short_digest(files),
        "a streamed file": short_digest([storage.signature(path)[:2] for path in streamed]),
        "the folder of the images or arrays": short_digest(list(map(str, folders))),
    }
    if any(leaf.source is None or leaf.source.fingerprint() is None for leaf in leaves):
        # Python objects have no file, so a few samples identify them. An iterator cannot be sampled: it never matches.
        known_by = trial.to_pydict() if trial_samples(view) else uuid4()
        identity["the content of the samples, as far as it can be told,"] = short_digest(known_by)
    return identity


def users_code(view: DatasetView) -> list[Any]:
    """Digests and cache keys of the user's dataset and processor classes. Empty if only built-ins run."""
    code: list[Any] = [code_digest(type(leaf.dataset)) for leaf in view.leaves if leaf.source is None]
    for processor in (processor for leaf in view.leaves for processor in leaf.processors.values()):
        if (record := dependencies_of(processor)).runs_user_code:
            code.append((record.code, [trait(part, "cache_key") for part in (processor, *record.users_parts)]))
    return code


def sample_digests(view: DatasetView, trial: pa.Table) -> dict[str, str]:
    """Digests of a few results. A resumed export compares them, since a user's code may depend on anything."""
    return {str(row[SOURCE_INDEX]): short_digest(row) for row in trial.to_pylist()} if users_code(view) else {}
