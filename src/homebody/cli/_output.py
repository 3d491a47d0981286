"""Results go to stdout; progress and remarks go to stderr."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID

from homebody.core import spreadsheet


def console() -> Console:
    """Prints text as it is: brackets in a user's text are not markup."""
    return Console(markup=False, highlight=False, emoji=False)


def remark(text: str) -> None:
    print(text, file=sys.stderr)


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value).decode()))


def print_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    spreadsheet.write(sys.stdout, header, rows)


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """Bars on a terminal, and a line every few seconds anywhere else."""
    if not sys.stderr.isatty():
        yield _lines()
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    tasks: dict[str, TaskID] = {}
    with Progress(*columns, console=Console(stderr=True), transient=True) as bars:

        def update(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage)
            bars.update(tasks[stage], completed=done, total=total)

        yield update


def _lines() -> Callable[[str, int, int], None]:
    last = time.monotonic()

    def update(stage: str, done: int, total: int) -> None:
        nonlocal last
        if done == total or time.monotonic() - last > 5:
            last = time.monotonic()
            remark(f"{stage}: {done:,} of {total:,}")

    return update
