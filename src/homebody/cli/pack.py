from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def pack(
    folder: Annotated[Path, Argument(metavar="DIR", help="The app's folder.")],
    key: Annotated[
        Path | None, Option(metavar="FILE", help="The business's key, made if it is absent.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="By default, NAME-VERSION.bundle.")
    ] = None,
    since: Annotated[
        Path | None, Option(metavar="OLD.bundle", help="Also write an increment over this.")
    ] = None,
) -> None:
    """Sign an app as a versioned, compressed bundle."""
    from homebody.author import packing
    from homebody.cli import _output

    app, paths = packing.pack(folder, key, out, since, _output.remark)
    for path in paths:
        print(f"Wrote {path} ({path.stat().st_size:,} bytes)")
    print(f"{app.name}, version {app.version}, signed by the business {app.business.hex()}")
