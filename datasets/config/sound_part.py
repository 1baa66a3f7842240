"""What is left of an entry without its mistakes, in which further mistakes can still be looked for."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from mmproc.core.errors import MMProcError, current_path, nearest
from .entry import Entry

_KEYS = [field.name for field in fields(Entry)]
_NO_PART_IN_READING = {"processors", "pipeline", "batch_processors", "collate", "decode", "cache", "on_error"}
_NO_PART_IN_READING |= {"max_errors", "seed"}


def sound_part(block: dict[str, Any], mistakes: Iterable[MMProcError]) -> dict[str, Any] | None:
    """The block without the keys that have mistakes. None if one of those may decide what the records are."""
    sound = dict(block, processors=None, batch_processors=None, pipeline=None)
    for mistake in mistakes:
        for key in getattr(mistake, "path", ())[len(current_path()) :][:1]:
            meant = key if key in _KEYS else nearest(key, _KEYS)
            if (meant and meant not in _NO_PART_IN_READING) or (meant != key and meant in ("processors", "pipeline")):
                return None
            sound.pop(key, None)
    return sound
