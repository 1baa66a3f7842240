"""Timing contenders against each other, and the rows that come of it."""

import gc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter

from mmproc import build_dataset


@dataclass
class Setting:
    data: Path
    """The public data: captions, large_photos, text and so on."""
    scratch: Path
    rounds: int


@dataclass
class Row:
    work: str
    ours: str
    peer: str = ""
    ratio: float | None = None
    target: str = ""
    met: bool | None = None
    bars: dict[str, float] = field(default_factory=dict)
    """Samples a second by contender, for the chart."""


def ratio_row(work: str, ours: float, peer_name: str, peer: float, required: float | None, goal=None) -> Row:
    """`ours` and `peer` are samples a second."""
    target = "" if required is None else f"{required:g}×" + (f" (goal {goal:g}×)" if goal else "")
    met = None if required is None else ours / peer >= required
    return Row(work, f"{ours:,.0f}/s", f"{peer_name}: {peer:,.0f}/s", ours / peer, target, met)


def one_pass(batches: Iterable) -> None:
    for _ in batches:
        pass


def seconds(action: Callable[[], object]) -> float:
    gc.collect()
    began = perf_counter()
    action()
    return perf_counter() - began


def race(contenders: Mapping[str, Iterable], samples: int, rounds: int) -> tuple[dict[str, float], dict[str, float]]:
    """Each contender's best samples a second, and the seconds of its first pass, which is not among them.

    They take turns, so that a drift in the machine's speed hits all alike.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, batches in contenders.items():
            times[name].append(seconds(lambda batches=batches: one_pass(batches)))
    return {name: samples / min(t[1:]) for name, t in times.items()}, {name: t[0] for name, t in times.items()}


def dataset_from(folder: Path, annotations: str, processors: dict, **entry):
    entry = {"data_dir": str(folder), "annotations": annotations, "processors": processors} | entry
    return build_dataset({"dataset_config": {"bench": entry}})


def spec(kind: str, **params) -> dict:
    return {"type": kind, "params": params}


def private_megabytes(pid: int | str = "self") -> float:
    """Memory that this process alone has written to. Linux only."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) / 1000
