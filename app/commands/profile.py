"""`mmproc profile`: the plan, and where the time goes."""

from itertools import islice
from textwrap import indent
from time import perf_counter

from mmproc.datasets.dataset import build_dataset, unwrap
from mmproc.datasets.loading import build_loader
from .selection import Selected
from .terminal import print_table


def profile_stages(data: Selected, batch_size: int, workers: int, max_batches: int) -> None:
    """Time up to `max_batches` batches, and print the time per sample of each stage."""
    # The workers are kept, so that the timing of the second loop leaves out their start-up.
    loader = build_loader(build_dataset(*data), batch_size, num_workers=workers, persistent_workers=True)
    has_pipeline = unwrap(loader.dataset).leaves[0].source is not None
    plan = str(loader.dataset.pipeline) if has_pipeline else "the dataset's own __getitem__"
    print(f"Plan:\n{indent(plan or 'no processors', '  ')}\nWorkers: {loader.workers}\n")

    began = perf_counter()
    next(iter(loader), None)
    start_up = perf_counter() - began
    began = perf_counter()
    for _ in islice(loader, max_batches):
        pass
    seconds, stats = perf_counter() - began, loader.stats
    loader.close()

    total, samples = sum(stats.seconds.values()), max(stats.read, 1)
    rows = [(stage, f"{spent / samples * 1e6:,.1f}", f"{spent / total:.0%}") for stage, spent in stats.seconds.items()]
    print_table(("stage", "µs per sample", "share"), rows)
    print("\nDecoding counts towards the first stage that reads the image.")
    print(f"{stats.read:,} samples at {stats.read / seconds:,.0f} a second, after {start_up:.2f} s to start.")
