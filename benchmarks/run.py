"""Runs the benchmarks, each section in a fresh process, and prints every figure beside its peer and target.

A section is a file `bench_<name>.py` here with a function `rows(setting)`.
"""

import argparse
import importlib
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness import Row, Setting

HERE = Path(__file__).parent
SECTIONS = sorted(path.stem.removeprefix("bench_") for path in HERE.glob("bench_*.py"))


def run_section(name: str, setting: Setting, start_method: str) -> list[Row]:
    multiprocessing.set_start_method(start_method, force=True)  # A spawned process would go on spawning.
    return list(importlib.import_module(f"bench_{name}").rows(setting))


def print_rows(name: str, rows: list[Row]) -> None:
    print(f"\n### {name}\n\n| Work | mmproc | Peer | Ratio | Target |\n|---|---|---|---|---|")
    for row in rows:
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}×" if row.ratio < 10 else f"{row.ratio:.0f}×"
        print(
            f"| {row.work} | {row.ours} | {row.peer} | {ratio} | {row.target}{' MISSED' * (row.met is False)} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"Default: all of {', '.join(SECTIONS)}.")
    parser.add_argument("--data", type=Path, default=HERE.parents[1] / "shared" / "data", help="The public data.")
    parser.add_argument("--rounds", type=int, default=3, help="Timed passes per contender; the best counts.")
    parser.add_argument("--chart", type=Path, default=HERE.parent / "docs" / "speed.svg", help="Where to draw it.")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown sections {sorted(unknown)}; there are {SECTIONS}")
    if not (options.data / "captions").is_dir():
        parser.error(f"{options.data} does not hold the benchmark data. docs/speed.md says what it needs.")

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        setting = Setting(options.data.resolve(), Path(scratch), options.rounds)
        for name in options.sections or SECTIONS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                section = process.submit(run_section, name, setting, multiprocessing.get_start_method()).result()
            print_rows(name, section)
            rows += section
    if any(row.bars for row in rows):
        importlib.import_module("chart").draw([row for row in rows if row.bars], options.chart)
    sys.exit(any(row.met is False for row in rows))


if __name__ == "__main__":
    main()
