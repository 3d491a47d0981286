from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from homebody.cli import _options as o


def recommend(
    run: Annotated[Path, Argument(metavar="DIR", help="A folder from `simulate --out`.")],
    log: o.Log,
    k: Annotated[int, Option("-k", help="Items for each user.")] = 10,
    user: o.User = None,
    item: o.Item = None,
    time: o.Time = None,
    encoding: o.Encoding = "utf-8",
    isolation: o.Isolation = "pooled",
) -> None:
    """Rank items on each user's device, and print CSV of user,rank,item."""
    from homebody.cli import _output
    from homebody.simulate import recommend

    with _output.progress() as progress:
        found = recommend(
            run,
            log,
            k=k,
            user=user,
            item=item,
            time=time,
            encoding=encoding,
            isolation=isolation,
            progress=progress,
        )
    for warning in found.warnings:
        _output.remark(f"Warning: {warning}")
    _output.remark(
        f"Ranked on simulated devices (sandbox {found.protection.sandbox}, {isolation}). "
        "These rankings come from raw histories, and are not a private release."
    )
    rows = (
        (name, rank, choice)
        for name, top in found.rankings.items()
        for rank, choice in enumerate(top, 1)
    )
    _output.print_csv(("user", "rank", "item"), rows)
