"""Finding a field's value in a record: by a column's name, inside a nested column, or else by its default."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from mmproc.core.errors import ConfigError, DataError, nearest, suggest
from mmproc.datasets.config.entry import FieldSpec
from mmproc.datasets.sources.dtypes import from_json
from mmproc.datasets.sources.objects import part_name
from mmproc.datasets.sources.records import Record, Source, folded

Head = list[tuple[str, Record]]
_NEAR_MISS = 0.8


class MissingColumn(DataError):
    """A record lacks a field's column."""

    is_near_miss = False


@dataclass(frozen=True)
class ColumnPath:
    """A column's `name`, and the keys or positions `inside` it. A `default` of `...` stands for none."""

    name: str
    inside: tuple[str, ...] = ()
    default: Any = ...

    @property
    def is_plain(self) -> bool:
        """Whether its value is just `record[name]`."""
        return not self.inside and self.default is ...

    def of(self, record: Record) -> Any:
        """The value in `record`. An empty text counts as null, since a table has no other way to write that."""
        value: Any = record
        for depth, key in enumerate((self.name, *self.inside)):
            value = _opened(value)
            if key not in value and self.default is ...:
                missing = ".".join((self.name, *self.inside[:depth]))
                error = MissingColumn(f"the record has no {missing!r}.{suggest(key, value) if value else ''}")
                error.is_near_miss = nearest(key, value, _NEAR_MISS) is not None
                raise error
            value = value.get(key)
        is_null = value is None or (isinstance(value, str) and not value)
        return deepcopy(self.default) if is_null and self.default is not ... else value


def _opened(value: Any) -> Mapping[Any, Any]:
    """What lies inside `value`, by key. A shard's member or a table's cell may hold it as JSON text."""
    try:
        value = from_json(value) if isinstance(value, str | bytes) and value else value
    except ValueError as error:
        raise DataError(f"a field looks inside {value!r:.60}, which is no JSON ({error})") from None
    if isinstance(value, list | tuple):
        return {str(position): item for at, item in enumerate(value) for position in (at, at - len(value))}
    return value if isinstance(value, Mapping) else {}


def find_column(key: str, spec: FieldSpec, available: list[str], head: Head, source: Source) -> ColumnPath:
    """The path that the field `key` means, checked against the first records."""
    column = key if spec.column is None else spec.column
    if isinstance(column, int):
        column = str(column) if str(column) in available else part_name(column)
    default = [] if spec.dtype == "images" and spec.default is ... else spec.default
    parts = column.split(".")
    for length in range(len(parts), 0, -1):  # A column's own name may hold dots.
        name = ".".join(parts[:length])
        alike = [each for each in available if folded(each) == folded(source.column_for(name))]
        if name in available or len(alike) == 1:
            return _checked(ColumnPath(name if name in available else alike[0], tuple(parts[length:]), default), head)
    # With a default, the first records may all lack it. But a name that is nearly theirs is a typing mistake.
    if head and (default is ... or nearest(parts[0], available, _NEAR_MISS)):
        raise ConfigError(
            f"the records have no column {column!r} (see {head[0][0]}).{suggest(column, available)}"
            + source.column_advice
        )
    return ColumnPath(parts[0], tuple(parts[1:]), default) if head else ColumnPath(column, (), default)


def _checked(path: ColumnPath, head: Head) -> ColumnPath:
    """Refuse a nested path that no first record has, unless it has a default and is no typing mistake."""
    faults = []
    for where, record in head if path.inside else ():
        try:
            replace(path, default=...).of(record)
            return path
        except DataError as error:
            if path.default is ... or (isinstance(error, MissingColumn) and error.is_near_miss):
                faults.append(f"{where}: {error}")
    if faults:
        raise ConfigError(faults[0])
    return path
