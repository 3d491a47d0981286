"""Results go to stdout; progress and remarks go to stderr."""

import csv
import itertools
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_SPLITS = re.compile(r"[\r\t;]")  # a spreadsheet may end a cell here, yet csv leaves these bare
_NUMBER = re.compile(r"-\d+(\.\d+)?")


def console() -> Console:
    """Prints text as it is: brackets in a user's text are not markup."""
    return Console(markup=False, highlight=False, emoji=False)


def remark(text: str) -> None:
    print(text, file=sys.stderr)


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value).decode()))


def print_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    plain = csv.writer(sys.stdout, lineterminator="\n")
    quoted = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for row in itertools.chain([header], rows):
        writer = quoted if any(_SPLITS.search(str(cell)) for cell in row) else plain
        writer.writerow(map(_inert, row))


def _inert(cell: object) -> object:
    """A leading apostrophe stops a spreadsheet from running text as a formula."""
    risky = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if risky else cell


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
