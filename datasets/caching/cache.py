"""A dataset's cache, and the pixels in it. They are stored wherever they are decoded, after any fixed resize."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mmproc.core.dependencies import digest
from mmproc.core.encoding import decode_pixels, encode_pixels
from mmproc.core.errors import ConfigError
from mmproc.core.files import under
from mmproc.core.images.decoding import ImageFile
from mmproc.core.processor import environment_digest
from mmproc.datasets.config.entry import CacheParams, Entry
from mmproc.datasets.sources.records import Records, Source
from .store import Store


class Cache:
    """A store for each recipe, opened by the process that first needs it."""

    def __init__(self, entry: Entry, params: CacheParams, samples: int) -> None:
        self._root, self._max_bytes = under(entry.data_dir, params.dir), int(params.max_gb * 1e9)
        try:
            self._root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot make the folder {self._root}: {error.strerror}", "cache", "dir") from None
        # Rounded up, so that a dataset can grow a little and keep its stores.
        self._capacity = 1 << max(samples, 1000).bit_length()
        self._shared = environment_digest(), self._capacity, repr(entry.decode)
        self._stores: dict[str, Store | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stores": {}}

    def store(self, recipe: str) -> Store | None:
        if recipe not in self._stores:
            self._stores[recipe] = Store.open(
                self._root, digest((self._shared, recipe)), self._capacity, self._max_bytes
            )
        return self._stores[recipe]

    def pixels(self, image: ImageFile, recipe: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        store, key = self.store(recipe), image.content_key()
        if store is None or key is None:
            return compute()
        if (stored := store.get(key)) is not None:
            return decode_pixels(stored)
        pixels = compute()
        store.put(key, encode_pixels(pixels))
        return pixels


def cache_for(entry: Entry, source: Source) -> Cache | None:
    samples = len(source) if isinstance(source, Records) else 1_000_000
    return None if entry.cache is None else Cache(entry, entry.cache, samples)
