"""A dataset's pipeline for records that another library brings, a batch of columns at a time."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from ..core.chunk import Chunk, Column
from ..core.config import require, to_plain
from ..core.errors import ConfigError, DataError, config_path
from ..core.randomness import Draws
from ..core.stats import Stats
from .base import BaseDataset
from .build import entry_in
from .caching.fingerprint import digest, environment, processor_fingerprint
from .entry import with_split_overrides
from .reading import with_files_kept
from .sources.objects import GivenRecords
from .sources.records import Streamed


class BatchTransform:
    """Raw records as columns in, processed samples as columns out. A sample that is dropped has no row.

    `config` is a whole config, one dataset's entry, or a `processors:` block. Its `annotations` are not read.
    """

    def __init__(
        self,
        config: Any,
        name: str | None = None,
        split: str = "train",
        *,
        epoch: int = 0,
        image_columns: Sequence[str] = (),
    ) -> None:
        name, block, path = entry_in(config, name)
        self._epoch, self._image_columns = epoch, list(image_columns)
        self.dataset = object.__new__(BaseDataset)
        """It holds the members, but no records."""
        with config_path(*path):
            block = with_split_overrides(block, split) | {"annotations": None}
            require(block.get("data_dir"), "data_dir")
            if block.get("type"):
                raise ConfigError("a dataset class reads for itself, and cannot be given records", "type")
            self.dataset.configure(name or "records", block, split)

    def __call__(
        self, columns: Mapping[str, Any], indices: Sequence[int] | None = None, *, keep_files: bool = False
    ) -> dict[str, Column]:
        """With `indices`, each sample draws as it does in a dataset. Without, from torch's generator."""
        chunk = self.run(columns, indices, keep_files)
        self.dataset._report(chunk.stats.faults)
        # With no sample left, the given columns have to be emptied, or `map` would keep the raw rows.
        return chunk.whole_columns() if chunk.indices else {key: [] for key in columns}

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the config, the files that it names and the code, for a library that caches results."""
        dataset = self.dataset
        members = [getattr(dataset, name) for name in dataset._members.specs]
        recipes = [processor_fingerprint(member, None, dataset.data_dir) for member in members]
        return digest((environment(), to_plain(dataset.config), dataset.dataset_type, self._epoch, recipes))

    def __getstate__(self) -> dict[str, Any]:
        """Hugging Face hashes the pickle, which by itself has only the names of classes and the paths of models."""
        return vars(self) | {"fingerprint": self.fingerprint}

    def reads_images(self, columns: Sequence[str]) -> bool:
        """Whether records with these columns come with pictures, and so in small batches."""
        entry = self.dataset.entry
        return bool(self._image_columns or entry.images or "image" in (entry.fields or columns))

    def run(self, columns: Mapping[str, Any], indices: Sequence[int] | None, keep_files: bool = False) -> Chunk:
        if not all(hasattr(values, "__len__") and not isinstance(values, str | bytes) for values in columns.values()):
            raise DataError("a BatchTransform takes a list of values for each column. With `map`, pass batched=True.")
        table = {name: list(values) for name, values in columns.items()}
        if len(sizes := set(map(len, table.values()))) > 1:
            raise DataError(f"the columns differ in length: {sorted(sizes)}")
        if not (size := max(sizes, default=0)):
            return Chunk([], {})
        draws = Draws(self.dataset.seed, self._epoch)
        if indices is None:
            indices, draws = range(size), Draws.from_torch()
        if len(set(numbers := list(map(int, indices)))) != size:
            raise DataError(f"each of the {size} records needs an index of its own, got {indices!r:.80}")
        if "pipeline" not in vars(self.dataset):
            self._learn_columns(_records(table))
        chunk = self.dataset.pipeline.run(self._read(table, numbers, draws))
        chunk = with_files_kept(chunk) if keep_files else chunk.resolved()
        chunk.stats.read, chunk.stats.kept = size, len(chunk)
        return chunk

    def _read(self, table: dict[str, list[Any]], indices: list[int], draws: Draws) -> Chunk:
        with suppress(DataError, KeyError):  # The reader finds the record that is at fault.
            columns = self.dataset.fields.from_table(table)
            return Chunk(indices, columns, draws=draws, skips_faults=self.dataset.entry.on_error == "skip")
        items = [Streamed(i, f"sample {i}", record) for i, record in zip(indices, _records(table), strict=True)]
        return self.dataset.reader.read(items, draws, Stats())

    def _learn_columns(self, records: list[dict[str, Any]]) -> None:
        dataset = self.dataset
        dataset.records = GivenRecords(records)
        dataset.records.image_columns = self._image_columns
        vars(dataset).pop("fields", None)  # Those of a call that failed.
        with config_path("dataset_config", dataset.dataset_name):
            dataset.pipeline  # noqa: B018 (checks the keys)
        dataset.records = GivenRecords()


def _records(table: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
