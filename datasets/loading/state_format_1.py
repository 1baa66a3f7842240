"""Reading a loader state of format 1, which knew the files of a processor by the names of its params."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import repeat
from pathlib import Path, PurePath
from typing import Any

from xxhash import xxh3_64_hexdigest

from mmproc.core.files import asset_places
from mmproc.core.storage import PathLike
from mmproc.datasets.dataset import DatasetView, short_digest


def upgrade_format_1(identity: dict[str, Any], view: DatasetView, current_files: dict[str, str]) -> dict[str, Any]:
    """The identity in today's format. A processor whose files pass format 1's own comparison gets today's digest."""
    failed = {}
    for name, leaf in view.named_leaves():
        specs = leaf.members.specs | leaf.members.batch_specs if leaf.members else {}
        for member, spec in specs.items():
            key = f"a file of {member!r} in {name}"
            digests = sorted(set(_file_digests(spec.params, "", leaf.data_dir)))
            if identity.pop(key, None) != (short_digest(digests) if digests else None):
                failed[key] = short_digest(None)
    return identity | current_files | failed


def _file_digests(value: Any, key: str, data_dir: PathLike | None) -> Iterator[str]:
    """A hash of the size and the first 16 MiB of each file under a key with `file` or `vocab` in it."""
    if isinstance(value, dict | list | tuple):
        for inner, item in value.items() if isinstance(value, dict) else zip(repeat(key), value):
            yield from _file_digests(item, str(inner), data_dir)
    elif isinstance(value, str | PurePath) and ("file" in key or "vocab" in key) and str(value).strip("./"):
        with suppress(RuntimeError, OSError, ValueError):
            for place in (each for each in asset_places(value, data_dir) if isinstance(each, Path)):
                for file in filter(Path.is_file, place.iterdir() if place.is_dir() else [place]):
                    with file.open("rb") as stream:
                        yield xxh3_64_hexdigest(stream.read(1 << 24), file.stat().st_size)
