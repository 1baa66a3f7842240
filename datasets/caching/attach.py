"""Putting the cache into a pipeline.

Pixels are cached wherever they are decoded, after any fixed resize and crop. A deterministic stage's results are
cached under a hash of what it was given, up to the first stage that could make those inputs differ by epoch.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from ...core.chunk import Chunk
from ...core.errors import ConfigError
from ...core.files import signature, under
from ...core.pipeline import Pipeline
from ...core.stage import Result, Stage
from ...core.stats import Stats
from ...processors.image.decoding import ImageFile
from ..encoding import NotStorable, decode, decode_pixels, encode, encode_pixels
from ..entry import CacheParams, Entry
from ..fields import Fields
from .fingerprint import digest, environment, processor_fingerprint
from .store import Store


class Cache:
    """A store for each recipe, opened by the process that first needs it."""

    def __init__(self, root: Path, most_bytes: int, samples: int, decoding: Any) -> None:
        self._root, self._most_bytes = root, most_bytes
        # Rounded up, so that a dataset can grow a little and keep its stores.
        self._capacity = 1 << max(samples, 1000).bit_length()
        self._shared = environment(), self._capacity, repr(decoding)
        self._stores: dict[str, Store | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stores": {}}

    def store(self, recipe: str) -> Store | None:
        if recipe not in self._stores:
            self._stores[recipe] = Store.open(
                self._root, digest((self._shared, recipe)), self._capacity, self._most_bytes
            )
        return self._stores[recipe]

    def pixels(self, image: ImageFile, recipe: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        store, key = self.store(recipe), _file_key(image)
        if store is None or key is None:
            return compute()
        if (stored := store.get(key)) is not None:
            return decode_pixels(stored)
        pixels = compute()
        store.put(key, encode_pixels(pixels))
        return pixels


def _file_key(image: ImageFile) -> bytes | None:
    if isinstance(image.source, bytes):
        return xxh3_128_digest(image.source)
    try:
        return xxh3_128_digest(b"%b %d %d %d" % (os.fsencode(image.source), *signature(image.source)))
    except (OSError, ValueError):
        return None  # Decoding reports it.


class CachedStage(Stage):
    def __init__(self, stage: Stage, cache: Cache, fingerprint: str) -> None:
        vars(self).update(vars(stage))
        self._cache, self._fingerprint = cache, fingerprint

    def __str__(self) -> str:
        return f"{super().__str__()}, cached"

    def run(self, chunk: Chunk) -> tuple[Chunk, Chunk | None]:
        store = self._cache.store(self._fingerprint)
        if store is None:
            return super().run(chunk)
        rows = chunk.rows({key: key for key in self.sources(chunk.columns)})
        keys = list(map(_row_key, rows))
        stored = [key and store.get(key) for key in keys]
        missing = [position for position, data in enumerate(stored) if data is None]
        computed = dict(zip(missing, self._compute(chunk, missing, keys, rows, store), strict=False))
        done = missing[len(computed)] if len(computed) < len(missing) else len(chunk)
        return self.merge(chunk, [decode(data) if data else computed[i] for i, data in enumerate(stored[:done])])

    def _compute(
        self,
        chunk: Chunk,
        positions: list[int],
        keys: list[bytes | None],
        rows: list[dict[str, Any]],
        store: Store,
    ) -> list[Result]:
        if not positions:
            return []
        part = chunk.take(positions)
        part.stats = Stats()
        results = self.results(part)
        chunk.stats += part.stats
        if part.stats.counters or part.stats.custom or part.stats.skipped:
            return results  # Read back, they would not be counted again.
        for position, result in zip(positions, results, strict=False):
            row = rows[position]
            changed = result and {
                key: value for key, value in result.items() if key not in row or row[key] is not value
            }
            with suppress(NotStorable):
                if key := keys[position]:
                    store.put(key, [encode(changed)])
        return results


def _row_key(row: dict[str, Any]) -> bytes | None:
    files = {key: _file_key(value) for key, value in row.items() if isinstance(value, ImageFile)}
    try:
        return xxh3_128_digest(encode(row | {key: ["file", found and found.hex()] for key, found in files.items()}))
    except NotStorable:
        return None


def attach_cache(pipeline: Pipeline, fields: Fields, entry: Entry, params: CacheParams, samples: int) -> Pipeline:
    root = under(entry.data_dir, params.dir)
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make the folder {root}: {error.strerror}", "cache", "dir") from None
    cache = fields.pixel_cache = Cache(root, int(params.max_gb * 1e9), samples, entry.decode)

    stages = list(pipeline.stages)
    changing: set[str] = set()
    for position, stage in enumerate(stages):
        steady = not changing or (bool(stage.inputs or stage.reads) and not stage.sources(changing))
        if not (stage.deterministic and steady):
            if stage.writes is None:
                break
            changing.update(stage.outputs.get(key) or key for key in stage.writes)
        elif getattr(stage.processor, "worth_caching", True):
            spec = (entry.processors or {}).get(stage.name)
            stages[position] = CachedStage(stage, cache, processor_fingerprint(stage.processor, spec, entry.data_dir))
    return Pipeline(stages)
