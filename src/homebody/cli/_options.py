"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from homebody.core.errors import InputError

Log = Annotated[Path, Argument(metavar="LOG", help="A CSV, TSV, Parquet or JSON Lines file.")]
User = Annotated[str | None, Option(metavar="COL", help="The column of user ids.")]
Item = Annotated[str | None, Option(metavar="COL", help="The column of item ids.")]
Time = Annotated[str | None, Option(metavar="COL", help="The column of times.")]
Encoding = Annotated[str, Option(metavar="NAME", help="The files' text encoding, such as cp1252.")]
SEVERAL = "A list such as 0.5,1,2 runs each, and keeps the first."
Delta = Annotated[float, Option(help="The chance allowed for the bound ε to fail.")]
Isolation = Annotated[
    Literal["pooled", "strict"],
    Option(help="strict forks a fresh sandbox for each call, as a real device does."),
]
Network = Annotated[
    bool, Option("--network", help="Run the real services as processes, and sync over HTTP.")
]
Cluster = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Spread the work over a Dask cluster, or over a `local` one."),
]
Seed = Annotated[int | None, Option(metavar="N", help="Repeat a run. Its noise is not secret.")]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="Save the results and report.html in this folder.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


def budgets(text: str) -> list[float]:
    """The numbers of `--epsilon`."""
    try:
        listed = [float(part) for part in text.split(",")]
    except ValueError:
        listed = []
    if not listed or (len(listed) > 1 and 0 in listed):
        raise InputError(
            f"--epsilon takes a number above 0, or a list such as 0.5,1,2, not {text!r}. "
            "A comma separates budgets: write a half as 0.5, not 0,5."
        )
    return listed
