"""Progress bars and tables. Users' text is printed as it is, never read as markup."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

console = Console(markup=False, highlight=False, emoji=False)


def with_progress(label: str, items: Iterable[Any], total: int | None = None) -> Iterator[Any]:
    """Yield `items` while a progress bar shows on standard error. `total` is for items that have no length."""
    with suppress(TypeError):  # A stream has no length.
        total = len(items)  # type: ignore[arg-type]
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # The bar has no refresh thread, because worker processes are forked while it shows.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False) as progress:
        task, shown = progress.add_task(label, total=total), 0.0
        for item in items:
            yield item
            progress.advance(task)
            if progress.get_time() - shown > 0.1:
                progress.refresh()
                shown = progress.get_time()


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `rows` under `header`. Long cells are wrapped."""
    table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*row)
    console.print(table)
