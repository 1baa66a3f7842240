"""`mmproc check` and `mmproc preview`, which inspect a dataset and stop at no fault."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from mmproc import Stats
from mmproc.core.errors import ConfigError
from mmproc.core.stats import TokenCounts
from mmproc.core.writing import atomic_write
from mmproc.datasets.loading.packed_rows import PackFill
from mmproc.processors.pretrained.chat import ChatCounts
from mmproc.tools.check import build_lenient, check
from mmproc.tools.preview.page import render_page
from mmproc.tools.preview.survey import run_survey
from mmproc.tools.preview.text import counted
from .common import Selected, with_progress

_MAX_REPEATED_ADVICE_LENGTH = 120


def check_dataset(data: Selected, batch_size: int, workers: int, as_json: bool, pack: int | None) -> bool:
    """Check the dataset and print the report. Return True if there are no faults."""
    view = build_lenient(*data)
    stats, tokens = check(view, batch_size, workers, partial(with_progress, "batches"), pack)
    print(json.dumps(_as_json(stats, tokens), indent=2) if as_json else _as_text(stats, tokens))
    return not stats.faults


def _as_text(stats: Stats, tokens: dict[str, TokenCounts]) -> str:
    verdict = f"{len(stats.faults):,} fault{'s' * (len(stats.faults) > 1)}." if stats.faults else "No faults."
    counts = [f"{member}: {counts}" for member, counts in tokens.items()]
    return "\n".join(
        [*_without_repeated_advice(stats.faults), *([""] if stats.faults else []), str(stats), *counts, verdict]
    )


def _without_repeated_advice(faults: list[str]) -> Iterator[str]:
    """Yield each fault. Long advice after its first sentence is left out if an earlier fault had the same."""
    said = set()
    for fault in faults:
        cause, _, advice = fault.partition(". ")
        yield f"{cause}." if advice in said and len(advice) > _MAX_REPEATED_ADVICE_LENGTH else fault
        said.add(advice)


def _as_json(stats: Stats, tokens: dict[str, TokenCounts]) -> dict[str, Any]:
    return {
        "ok": not stats.faults,
        "read": stats.read,
        "kept": stats.kept,
        "dropped": {member: count for member, count in stats.dropped.items() if member != "on_error"},
        "faults": stats.faults,
        "faults_by_cause": stats.skipped,
        "tokens": {member: vars(counts) | counts.shares() for member, counts in tokens.items()},
        "counters": stats.counters,
        "statistics": {member: _statistic_as_json(statistic) for member, statistic in stats.custom.items()},
    }


def _statistic_as_json(statistic: Any) -> Any:
    is_ours = isinstance(statistic, ChatCounts | PackFill)
    return vars(statistic) | {"share": statistic.share} if is_ours else str(statistic)


def write_preview(
    data: Selected, out: Path, samples: int, draws: int, limit: int, batch_size: int, workers: int
) -> None:
    """Write the preview page to `out`, and print a summary. The arguments are the command's options."""
    view = build_lenient(*data)
    if view.children:
        raise ConfigError(f"{data.name!r} is a mix. Name one of its datasets with --dataset.")
    survey = run_survey(view, samples, limit, batch_size, workers, partial(with_progress, "batches"))
    page = render_page(view, data.name, data.split, survey, draws, batch_size).encode()
    with atomic_write(out) as stream:
        stream.write(page)
    stats, faults = survey.stats, len(survey.stats.faults) + len(survey.measures.batch_faults)
    found = f"{counted(stats.read, 'record')} read, {stats.kept:,} kept, {counted(faults, 'fault')}"
    print(f"Wrote {out} ({len(page) / 1000:,.0f} kB): {found}.")
