"""`mmproc preview`: one page that shows what the processors do to the data."""

from pathlib import Path

from mmproc import load_config
from mmproc.core.files import require_new_file, written_whole
from mmproc.datasets.checking import build_lenient
from mmproc.datasets.entry import find_entry
from mmproc.preview.page import render_page
from mmproc.preview.survey import run_survey
from mmproc.preview.text import counted

from .terminal import with_progress


def write_preview(
    config: str,
    overrides: list[str] | None,
    name: str | None,
    split: str,
    out: Path,
    samples: int,
    draws: int,
    limit: int,
    batch_size: int,
    workers: int,
    overwrite: bool,
) -> None:
    require_new_file(out, overwrite)
    loaded = load_config(config, overrides)
    name, _ = find_entry(loaded, name)
    dataset = build_lenient(loaded, name, split)
    survey = run_survey(
        dataset, samples, limit, batch_size, workers, lambda batches, total: with_progress(batches, "batches", total)
    )
    page = render_page(dataset, name, split, survey, draws, batch_size).encode()
    with written_whole(out) as stream:
        stream.write(page)
    stats, faults = survey.stats, len(survey.stats.faults) + len(survey.measures.batch_faults)
    found = f"{counted(stats.read, 'record')} read, {stats.kept:,} kept, {counted(faults, 'fault')}"
    print(f"Wrote {out} ({len(page) / 1000:,.0f} kB): {found}.")
