"""`mmproc run`: one pass, and what came out of it."""

from collections.abc import Iterator
from time import perf_counter
from typing import Any

from mmproc import Stats
from mmproc.core.structured.display import branches, shape_and_type
from mmproc.core.structured.field import Field
from mmproc.core.structured.tree import joined_path
from mmproc.datasets import Loader
from .terminal import print_table, with_progress


def run_pass(loader: Loader) -> None:
    """Read one epoch of `loader`, and print the fields of its first batch and the throughput."""
    began = perf_counter()
    fields: list[tuple[str, str, str]] = []
    first_after = 0.0
    for batch in with_progress("batches", loader):
        if not fields:
            fields, first_after = list(describe_fields(batch)), perf_counter() - began
    seconds, stats = perf_counter() - began, loader.stats
    loader.close()
    print_pass(fields, str(loader.workers), stats, seconds, f", of which {first_after:.2f} s to start")


def print_pass(fields: list[tuple[str, str, str]], workers: str, stats: Stats, seconds: float, note: str = "") -> None:
    """Print the report of a pass. `note` is added after the time that it took."""
    print_table(("field", "shape", "dtype"), fields)
    print(f"\nWorkers: {workers}\nSamples: {stats}")
    print(f"Speed:   {stats.read / seconds:,.0f} samples/s ({seconds:.2f} s{note})")


def describe_fields(value: Any, name: str = "") -> Iterator[tuple[str, str, str]]:
    """Yield the name, shape and dtype of each field of a batch. A field type and its tensors each get a row."""
    parts = branches(value)
    if isinstance(value, Field) or not parts:
        yield name, *shape_and_type(value)
    for key, part in parts:
        yield from describe_fields(part, joined_path(name, key))
