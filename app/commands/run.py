"""`mmproc run`: one pass, and what came out of it."""

import dataclasses
from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import Any

import torch

from mmproc.datasets import Loader

from .terminal import print_table, with_progress


def run_pass(loader: Loader) -> None:
    began = perf_counter()
    fields: list[tuple[str, str, str]] = []
    first_after = 0.0
    for batch in with_progress(loader, "batches"):
        if not fields:
            fields, first_after = list(describe_fields(batch)), perf_counter() - began
    seconds, stats = perf_counter() - began, loader.stats
    loader.close()

    print_table(("field", "shape", "dtype"), fields)
    print(f"\nWorkers: {loader.workers}\nSamples: {stats}")
    print(f"Speed:   {stats.read / seconds:,.0f} samples/s ({seconds:.2f} s, of which {first_after:.2f} s to start)")


def describe_fields(value: Any, name: str = "") -> Iterator[tuple[str, str, str]]:
    """The name, shape and dtype of each field of a batch."""
    if isinstance(value, torch.Tensor):
        yield name, str(list(value.shape)), str(value.dtype).removeprefix("torch.")
    elif isinstance(value, Mapping | tuple) or dataclasses.is_dataclass(value):
        parts = (
            enumerate(value)
            if isinstance(value, tuple)
            else (value if isinstance(value, Mapping) else vars(value)).items()
        )
        for key, part in parts:
            yield from describe_fields(part, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list):
        yield name, f"[{len(value)}]", f"list of {type(value[0]).__name__}" if value else "list"
    else:
        yield name, "", type(value).__name__
