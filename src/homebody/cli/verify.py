import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from homebody.cli._options import Json
from homebody.cli._output import show
from homebody.cli._server import Access, at_server
from homebody.core.errors import InputError


@at_server
def verify(
    access: Access,
    what: Annotated[
        str, Argument(metavar="TASK|ROUND|FILE", help="A task's or round's id, or a saved proof.")
    ],
    trust: Annotated[
        Path | None,
        Option(
            metavar="FILE", envvar="HOMEBODY_TRUST", help="The trust file, if not the client's."
        ),
    ] = None,
    number: Annotated[
        int | None,
        Option(metavar="N", min=0, help="Which repeat, from 0. By default, the last complete one."),
    ] = None,
    figures: Annotated[
        Path | None, Option(metavar="FILE", help="A release fetched as JSON, to compare.")
    ] = None,
    head: Annotated[
        Path | None,
        Option(metavar="FILE", help="Check that the log grew from the head here, then update it."),
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Save the proofs here.")] = None,
    offline: Annotated[bool, Option("--offline", help="Check a saved proof alone.")] = False,
    as_json: Json = False,
) -> None:
    """Check a release against the trust file and the server's log."""
    from contextlib import nullcontext

    from homebody.cli import _verifying as verifying
    from homebody.core.formats import encode
    from homebody.device.changes import read_trust
    from homebody.device.disk import write_whole

    by_id = re.fullmatch("[0-9a-f]{16}|[0-9a-f]{64}", what)
    if offline and (by_id or head):
        raise InputError("An id, and --head, need the server. Leave out --offline.")
    if not by_id and not Path(what).is_file():
        raise InputError(f"{what} is no task's id, round's id or file. See `homebody task list`.")
    if number is not None and not (by_id and len(what) == 16):
        raise InputError("--number picks a task's repeat. Give a task's id, or leave it out.")
    trust_file = trust or access.trust
    trusted = read_trust(Path(trust_file)) if trust_file else None
    with nullcontext() if offline else access.connect(need_token=bool(by_id)) as business:
        audit = verifying.Audit(trusted, business)
        if not by_id:
            audit.add_file(Path(what))
        elif len(what) == 64:
            audit.add_round(what)
        else:
            audit.add_task(what, number)
        if figures:
            audit.compare_file(figures)
        if business:
            audit.check_log(head)
    if out:
        out.mkdir(parents=True, exist_ok=True)
        for round_id, proof in audit.proofs.items():
            write_whole(out / f"{round_id}.proof", encode(proof))
    show(audit.summary(), list(audit.lines()), as_json)
