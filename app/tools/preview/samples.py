"""A sample's story: each step, with the results of its draws side by side."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mmproc.core.pipeline import Stage
from mmproc.datasets.dataset import LeafView
from mmproc.datasets.sources.records import Streamed
from .digests import value_digest
from .stage_diff import MAX_FIELDS, StageDiff, ViewCache
from .tracing import LOADING, OWN_CODE, RECORD, Moment, can_vary, trace
from .views import View, view_of_marks

_MAX_TEXTS = 8


class Variant(NamedTuple):
    label: str
    """Empty if every draw gave it."""
    view: View


class Ending(NamedTuple):
    when: str
    fault: str
    """Empty for a sample that was dropped."""


@dataclass
class Step:
    name: str
    kind: str
    marks: list[tuple[str, list[Variant]]] = field(default_factory=list)
    fields: list[tuple[str, list[Variant]]] = field(default_factory=list)
    more_fields: int = 0
    endings: list[Ending] = field(default_factory=list)


@dataclass
class Story:
    title: str
    place: str
    steps: list[Step]

    @property
    def endings(self) -> list[tuple[str, Ending]]:
        return [(step.name, ending) for step in self.steps for ending in step.endings]


class Seen(NamedTuple):
    """One draw at one step."""

    changed: list[str]
    views: dict[str, View]
    marks: dict[str, View]
    ending: str | None
    """None if the sample went on. Else its fault, which is empty if it was dropped."""


def story_of(view: LeafView, sample: int | Streamed, draws: int) -> Story:
    memory, draws = ViewCache(), draws if can_vary(view) else 1
    by_step: dict[Stage | str, dict[int, Seen]] = {}
    for epoch in range(draws):
        for step, seen in watch(view, sample, epoch, StageDiff(view.stages, memory)):
            by_step.setdefault(step, {})[epoch] = seen
    steps = [merged(*_heading(view, step), seen, draws) for step, seen in by_step.items()]
    if isinstance(sample, Streamed):
        return Story("Sample", sample.where, steps)
    return Story(f"Sample {sample:,}", view.describe(sample).partition(" (")[2].removesuffix(")"), steps)


def watch(view: LeafView, sample: int | Streamed, epoch: int, diff: StageDiff) -> list[tuple[Stage | str, Seen]]:
    """What each step does to the sample in this epoch."""
    steps: list[tuple[Stage | str, Seen]] = []
    trace(view, sample, epoch, lambda moment: steps.append((moment.step, _seen(moment, diff))))
    return steps


def _seen(moment: Moment, diff: StageDiff) -> Seen:
    step, row, fault, marks = moment
    marked = {}
    for number, each in enumerate(marks[:_MAX_TEXTS], 1):
        name = each.name or (f"text {number} of {len(marks)}" if len(marks) > 1 else "")
        marked[name] = diff.memory.views.setdefault(value_digest(tuple(each)), view_of_marks(each))
    if row is None:
        return Seen([], {}, marked, fault)
    if isinstance(step, Stage):
        changed = diff.at_stage(step, row)
    else:
        changed = diff.at_record(row) if step == RECORD else diff.at_own_sample(row)
    return Seen(changed, diff.views(changed), marked, None)


def _heading(view: LeafView, step: Stage | str) -> tuple[str, str]:
    if isinstance(step, Stage):
        return step.name, type(step.processor).__name__
    method = "__getitem__" if view.stream is None else "__iter__"
    headings = {RECORD: ("record", "as it is read"), OWN_CODE: (method, type(view.dataset).__name__)}
    return headings.get(step, (LOADING, "of files that no stage read"))


def merged(name: str, kind: str, draws: Mapping[int, Seen], total: int, unit: str = "epoch") -> Step:
    """`draws` has those of the `total` that came as far as this step."""
    step = Step(name, kind)
    changed = list(dict.fromkeys(key for seen in draws.values() for key in seen.changed))
    for key in changed[:MAX_FIELDS]:
        step.fields.append((str(key), _variants({n: seen.views.get(key) for n, seen in draws.items()}, total, unit)))
    step.more_fields = len(changed) - len(step.fields)
    for text in dict.fromkeys(text for seen in draws.values() for text in seen.marks):
        step.marks.append((text, _variants({n: seen.marks.get(text) for n, seen in draws.items()}, total, unit)))
    for fault in dict.fromkeys(seen.ending for seen in draws.values()):
        if fault is not None:
            numbers = [number for number, seen in draws.items() if seen.ending == fault]
            step.endings.append(Ending(_label(numbers, total, unit), fault))
    return step


def _variants(views: Mapping[int, View | None], total: int, unit: str) -> list[Variant]:
    groups: dict[int, tuple[View, list[int]]] = {}
    for number, view in views.items():
        if view is not None:
            groups.setdefault(id(view), (view, []))[1].append(number)
    return [Variant(_label(numbers, total, unit), view) for view, numbers in groups.values()]


def _label(numbers: list[int], total: int, unit: str) -> str:
    return "" if len(numbers) == total else f"{unit}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
