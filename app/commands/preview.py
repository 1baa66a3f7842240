"""`mmproc preview`: one page that shows what the processors do to the data."""

from functools import partial
from pathlib import Path

from mmproc.core.writing import atomic_write
from mmproc.tools.check import build_lenient
from mmproc.tools.preview.page import render_page
from mmproc.tools.preview.survey import run_survey
from mmproc.tools.preview.text import counted
from .selection import Selected
from .terminal import with_progress


def write_preview(
    data: Selected, out: Path, samples: int, draws: int, limit: int, batch_size: int, workers: int
) -> None:
    """Write the preview page to `out`, and print a summary. The arguments are the command's options."""
    view = build_lenient(*data)
    survey = run_survey(view, samples, limit, batch_size, workers, partial(with_progress, "batches"))
    page = render_page(view, data.name, data.split, survey, draws, batch_size).encode()
    with atomic_write(out) as stream:
        stream.write(page)
    stats, faults = survey.stats, len(survey.stats.faults) + len(survey.measures.batch_faults)
    found = f"{counted(stats.read, 'record')} read, {stats.kept:,} kept, {counted(faults, 'fault')}"
    print(f"Wrote {out} ({len(page) / 1000:,.0f} kB): {found}.")
