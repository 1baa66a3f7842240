"""The `mmproc` command: its arguments, and how it reports a failure."""

import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mmproc.core.errors import MMProcError

if TYPE_CHECKING:
    from mmproc.datasets import Loader

app = typer.Typer(
    help="From a YAML config to training batches of text and images.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Config = Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped config.", show_default=False)]
Overrides = Annotated[list[str] | None, typer.Argument(help="Changes to it, as key.path=value.", show_default=False)]
Dataset = Annotated[str | None, typer.Option(help="The dataset, if the config has several.", show_default=False)]
Split = Annotated[str, typer.Option(help="The split.")]
BatchSize = Annotated[int, typer.Option(min=1, help="Samples per batch.")]
Workers = Annotated[int, typer.Option("--workers", "--num-workers", min=0, help="Threads or processes.")]

_options = {"traceback": False}


@app.callback()
def _common(
    show_traceback: Annotated[bool, typer.Option("--traceback", help="Show where an error came from.")] = False,
) -> None:
    _options["traceback"] = show_traceback


def _dataset(config: str, overrides: list[str] | None, name: str | None, split: str) -> Any:
    from mmproc import build_dataset, load_config

    return build_dataset(load_config(config, overrides), name, split)


def _loader(dataset: Any, batch_size: int, workers: int) -> "Loader":
    from mmproc import build_loader

    return build_loader(dataset, batch_size, num_workers=workers)


@app.command()
def demo(
    out: Annotated[Path | None, typer.Option(help="Keep the data and its config in this new folder.")] = None,
    workers: Workers = 2,
) -> None:
    """Make a small image-and-caption set and turn it into batches. Needs no files and no network."""
    from mmproc.commands.demo import run_demo

    run_demo(out, workers)


@app.command()
def run(
    config: Config,
    overrides: Overrides = None,
    dataset: Dataset = None,
    split: Split = "train",
    batch_size: BatchSize = 64,
    workers: Workers = 2,
) -> None:
    """Make one pass over a dataset, then print each field's shape and dtype, and the throughput."""
    from mmproc.commands.run import run_pass

    run_pass(_loader(_dataset(config, overrides, dataset, split), batch_size, workers))


@app.command()
def profile(
    config: Config,
    overrides: Overrides = None,
    dataset: Dataset = None,
    split: Split = "train",
    batch_size: BatchSize = 64,
    workers: Workers = 2,
    batches: Annotated[int, typer.Option(min=1, help="Stop after this many batches.")] = 50,
) -> None:
    """Print the plan, the kind of workers, and the time that each stage takes."""
    from mmproc.commands.profile import profile_stages

    profile_stages(_loader(_dataset(config, overrides, dataset, split), batch_size, workers), batches)


def main() -> None:
    try:
        app()
    except Exception as error:
        if _options["traceback"]:
            raise
        if isinstance(error, MMProcError):
            message = "\n".join([str(error), *getattr(error, "__notes__", ())])
        else:
            message = "".join(traceback.format_exception_only(error)) + "`mmproc --traceback ...` shows where."
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(1)
