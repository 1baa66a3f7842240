"""What building a processor looked up: the files and classes that it will need on another machine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


class NeededFile(NamedTuple):
    name: str
    """What it was looked for under."""
    path: Path
    companions: Sequence[str] = ()
    """Patterns of the files that are read in this folder, or beside this file."""
    content: bytes | None = None
    """What to ship in the file's place, if that is a pickle."""
    given_as: str | None = None
    """The config's value, if the name was worked out from that."""


class NeededProcessor(NamedTuple):
    name: str
    processor: Any
    params: Mapping[str, Any]


@dataclass
class Needs:
    files: list[NeededFile] = field(default_factory=list)
    processors: list[NeededProcessor] = field(default_factory=list)
    later: list[Callable[[], Any]] = field(default_factory=list)
    """Look-ups that wait until a user asks for their result."""


_noted: ContextVar[Needs | None] = ContextVar("needs", default=None)


def needs() -> Needs:
    """The lists to add to. Outside `noting_needs`, nobody reads them."""
    return _noted.get() or Needs()


@contextmanager
def noting_needs() -> Iterator[Needs]:
    token = _noted.set(noted := Needs())
    try:
        yield noted
    finally:
        _noted.reset(token)
