"""Python objects as sources: sequences, torch datasets and iterables."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import IterableDataset, TensorDataset

from .records import Record, Records, Stream, Streamed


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
