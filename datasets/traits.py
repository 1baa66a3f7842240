"""Telling a user why a saved run does not fit the present one."""

from collections.abc import Mapping
from typing import Any


def first_difference(saved: Mapping[str, Any], current: Mapping[str, Any]) -> str | None:
    for name in (*current, *saved):
        before, now = saved.get(name), current.get(name)
        if before != now:
            is_digest = any(isinstance(value, str) and len(value) == 16 for value in (before, now))
            return f"{name} has changed" if is_digest else f"{name} was {before!r} and is now {now!r}"
    return None
