"""What happened to the samples of an epoch."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol, Self


class Statistic(Protocol):
    """A processor's own statistics. `str()` of it is its message."""

    def merge(self, other: Self) -> Self:
        """Both together."""


class MarkedTokens(NamedTuple):
    """One text's tokens before any are cut off. A processor's `mark_tokens(item)` returns a list of these."""

    tokens: Sequence[str]
    unknown: Collection[int] = ()
    """The positions of those that the vocabulary lacks."""
    cut_off: Collection[int] = ()
    """The positions of those that do not reach the result."""
    limit: int | None = None
    added: int = 0
    """How many special tokens count towards the limit too."""
    name: str = ""
    """Tells apart the kinds of text that one processor splits, such as `src` and `tgt`."""


@dataclass
class TokenCounts:
    """What a processor's `count_tokens(item)` returns. `mmproc check` adds them up."""

    total: int = 0
    unknown: int = 0
    cut_off: int = 0

    @classmethod
    def of(cls, texts: Iterable[MarkedTokens]) -> "TokenCounts":
        counts = cls()
        for text in texts:
            counts.total += len(text.tokens)
            counts.unknown += len(text.unknown)
            counts.cut_off += len(text.cut_off)
        return counts

    def merge(self, other: "TokenCounts") -> "TokenCounts":
        return TokenCounts(self.total + other.total, self.unknown + other.unknown, self.cut_off + other.cut_off)

    def shares(self) -> dict[str, float]:
        return {"unknown_share": self.unknown / max(self.total, 1), "cut_off_share": self.cut_off / max(self.total, 1)}

    def __str__(self) -> str:
        return "{:,} tokens, {:.1%} unknown, {:.1%} cut off".format(self.total, *self.shares().values())


@dataclass
class Stats:
    """Counts that add up: over batches, workers, ranks and corpora. `read` is `kept` plus all of `dropped`."""

    read: int = 0
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    """Samples dropped, by member name."""
    counters: Counter[str] = field(default_factory=Counter)
    """Processors' own counters, as `member.counter`."""
    custom: dict[str, Any] = field(default_factory=dict)
    """Processors' own statistics objects, by member name."""
    skipped: Counter[str] = field(default_factory=Counter)
    """Samples that `on_error: skip` left out, by cause. In `dropped` they count under `on_error`."""
    faults: list[str] = field(default_factory=list, compare=False, repr=False)
    """What was wrong with each of those, and in which file."""
    seconds: defaultdict[str, float] = field(default_factory=partial(defaultdict, float), compare=False, repr=False)
    """Time spent in each stage, summed over workers."""

    def report(self, member: str, statistic: Statistic) -> None:
        earlier = self.custom.get(member)
        self.custom[member] = deepcopy(statistic) if earlier is None else earlier.merge(statistic)

    def skip(self, where: str, error: Exception) -> None:
        self.dropped["on_error"] += 1
        self.skipped[getattr(error, "cause", "bad record")] += 1
        self.faults.append(f"{where}: {error}")

    def __iadd__(self, other: "Stats") -> Self:
        self.read += other.read
        self.kept += other.kept
        self.faults += other.faults
        if other.dropped or other.counters:
            self.dropped.update(other.dropped)
            self.counters.update(other.counters)
            self.skipped.update(other.skipped)
        for stage, spent in other.seconds.items():
            self.seconds[stage] += spent
        for member, statistic in other.custom.items():
            self.report(member, statistic)
        return self

    def __add__(self, other: "Stats") -> "Stats":
        return deepcopy(self).__iadd__(other)

    def __radd__(self, other: int) -> "Stats":
        """Lets `sum()` start from 0."""
        return deepcopy(self) if other == 0 else NotImplemented

    def __str__(self) -> str:
        lines = [f"read {self.read:,}, kept {self.kept:,}"]
        lines += [f"dropped by {member}: {count:,}" for member, count in self.dropped.items()]
        lines += [f"skipped for {cause}: {count:,}" for cause, count in self.skipped.items()]
        lines += [f"{name}: {count:,}" for name, count in self.counters.items()]
        lines += [f"{member}: {statistic}" for member, statistic in self.custom.items()]
        return "\n".join(lines)


running_stage: ContextVar[tuple[Stats, str] | None] = ContextVar("running_stage", default=None)
"""Where a processor's counts go, and under which member name. None in a direct call."""
