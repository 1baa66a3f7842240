"""Python objects as sources: sequences, torch datasets, iterables and Hugging Face datasets."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import IterableDataset, TensorDataset
from xxhash import xxh3_64_hexdigest

from .records import Record, Records, Source, Stream, Streamed

_FORMATS = (None, "torch", "numpy")
_SAMPLED_ROWS = 32


def part_name(position: int) -> str:
    """The field that a part of a tuple becomes, where a name is needed and none was given."""
    return "xy"[position] if position < 2 else f"part_{position}"


def as_record(sample: Any) -> Record:
    """The sample as a mapping. The parts of a plain tuple or list are named by `part_name`."""
    if isinstance(sample, Mapping):
        return sample
    if hasattr(sample, "_asdict"):
        return dict(sample._asdict())
    parts = sample if isinstance(sample, tuple | list) else [sample]
    return {part_name(position): part for position, part in enumerate(parts)}


def is_plain_container(dataset: Any) -> bool:
    """Whether indexing it runs none of the user's code."""
    return type(dataset) in (list, tuple, range, TensorDataset)


def is_stream(dataset: Any) -> bool:
    """Whether `dataset` can only be iterated over, and not indexed."""
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


class SequenceRecords(Records):
    """The items of a list, or of any dataset that has a length and can be indexed."""

    def __init__(self, sequence: Any) -> None:
        self._sequence = sequence
        self.runs_user_code = not is_plain_container(sequence)

    def __len__(self) -> int:
        return len(self._sequence)

    def read(self, indices: Sequence[int]) -> list[Record]:
        return [as_record(self._sequence[index]) for index in indices]

    def where(self, index: int) -> str:
        return f"sample {index}"


class GivenRecords(Stream):
    """Stands for records that the caller passes in later. `first` are some of them, which show the columns."""

    def __init__(self, first: Sequence[Record] = (), image_columns: Sequence[str] = ()) -> None:
        self.image_columns = image_columns
        self._first = [(f"record {position} of the batch", record) for position, record in enumerate(first)]

    def head(self) -> list[tuple[str, Record]]:
        return self._first


class IterableStream(Stream):
    """The items of a user's iterable, as a stream with one shard."""

    runs_user_code = True

    def __init__(self, iterable: Iterable[Any]) -> None:
        self._iterable = iterable

    def scan(self, shard: int) -> Iterator[Streamed]:
        for number, sample in enumerate(self._iterable):
            yield Streamed(number, f"item {number} of the stream", sample)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._iterable, "set_epoch"):
            self._iterable.set_epoch(epoch)

    def head(self) -> list[tuple[str, Record]]:
        """No records, because reading any could use up an iterator."""
        return []


def hugging_face_source(dataset: Any) -> Source | None:
    """A source for a Hugging Face dataset. None for other objects, or if a transform expects decoded images."""
    library: Any = sys.modules.get("datasets")  # If the package is not imported, this is not one of its datasets.
    if type(dataset) is getattr(library, "Dataset", None) and dataset.format["type"] in _FORMATS:
        return HuggingFaceRecords(dataset, library)
    if type(dataset) is getattr(library, "IterableDataset", None):
        images = image_columns_of(dataset, library)
        stream = IterableStream(undecoded(dataset, images, library))
        stream.image_columns = images
        return stream
    return None


def image_columns_of(dataset: Any, library: Any) -> list[str]:
    """The names of the dataset's image columns. `library` is the `datasets` package."""
    return [name for name, feature in (dataset.features or {}).items() if isinstance(feature, library.Image)]


def undecoded(dataset: Any, images: list[str], library: Any) -> Any:
    """The dataset with the columns `images` giving bytes and paths, and not decoded pictures."""
    for name in images:
        dataset = dataset.cast_column(name, library.Image(decode=False))
    return dataset


class HuggingFaceRecords(Records):
    """The rows of a `datasets.Dataset`, in the format and with the columns that it was set to give."""

    def __init__(self, dataset: Any, library: Any) -> None:
        style = dataset.format
        self._names = dataset.column_names if style["output_all_columns"] else style["columns"]
        self.image_columns = [name for name in image_columns_of(dataset, library) if name in self._names]
        self._plain = undecoded(dataset.with_format(None), self.image_columns, library)
        if style["type"] is None:
            self._views = [self._plain.select_columns(self._names)]
        else:  # The images are read separately, since NumPy's strings drop trailing zero bytes.
            others = [name for name in self._names if name not in self.image_columns]
            parts = ((dataset, others), (self._plain, self.image_columns))
            self._views = [view.select_columns(names) for view, names in parts if names]
        # Audio and video are decoded by other libraries, which are not known to be safe in threads.
        features = {name: self._plain.features[name] for name in self._names}
        self.runs_user_code = library.features.features.require_decoding(features)

    def __len__(self) -> int:
        return len(self._plain)

    def read(self, indices: Sequence[int]) -> list[Record]:
        columns = {name: column for view in self._views for name, column in view[list(indices)].items()}
        rows = zip(*(columns[name] for name in self._names), strict=True)
        return [dict(zip(self._names, row, strict=True)) for row in rows]

    def where(self, index: int) -> str:
        return f"row {index} of the Hugging Face dataset"

    def fingerprint(self) -> str:
        """A hash of rows spread over the dataset. The library's own fingerprint depends on paths and file times."""
        rows = self._plain.with_format("arrow")[:: max(len(self) // _SAMPLED_ROWS, 1)]
        return xxh3_64_hexdigest(repr(rows.select(self._names).to_pylist()).encode())
