"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

Log = Annotated[Path, Argument(metavar="LOG", help="A CSV, TSV, Parquet or JSON Lines file.")]
User = Annotated[str | None, Option(metavar="COL", help="The column of user ids.")]
Item = Annotated[str | None, Option(metavar="COL", help="The column of item ids.")]
Time = Annotated[str | None, Option(metavar="COL", help="The column of times.")]
Encoding = Annotated[str, Option(metavar="NAME", help="The files' text encoding, such as cp1252.")]
Epsilon = Annotated[float, Option(help="The privacy budget. Smaller is more private.")]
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
Out = Annotated[Path | None, Option(metavar="DIR", help="Save the results in this folder.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
