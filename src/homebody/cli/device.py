"""The owner's commands. Only `sync`, `install` and `serve` start a sandbox."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from homebody.cli._options import Json
from homebody.core.errors import InputError

if TYPE_CHECKING:
    from homebody.device.exchange import Synced
    from homebody.device.owner import Owner

app = typer.Typer(
    help="See and control what a device holds about you.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Home = Annotated[Path, Option("--home", metavar="HOME", help="The device's folder.")]
Key = Annotated[
    str | None,
    Option(metavar="FILE", help="A key file, or 'keyring'. Needed only if new or moved."),
]
Business = Annotated[
    str | None, Option(metavar="APP", help="One business, by an app's name or by its key.")
]


@app.command()
def show(home: Home, key: Key = None, json: Json = False) -> None:
    """Show what each business may read, and what it holds."""
    from homebody.cli import device_words as words

    with _owner(_existing(home), key) as owner:
        held = owner.show()
    words.print_json(held) if json else words.say(words.holdings(held))


@app.command("set")
def set_(
    home: Home,
    pairs: Annotated[list[str] | None, Argument(metavar="NAME=VALUE...")] = None,
    unset: Annotated[list[str] | None, Option(metavar="NAME", help="Undo a setting.")] = None,
    business: Business = None,
    ttl: Annotated[
        float | None, Option(metavar="DAYS", help="Forget these facts after this long.")
    ] = None,
    key: Key = None,
) -> None:
    """State facts, give or withdraw consent, and set limits. Makes the device if there is none.

    \b
    fact.NAME=VALUE       fact.city=Leeds  fact.interests='["sport"]'
    consent.NAME=yes|no   personalize, train, measure, share, sensitive
    ttl.NAME=DAYS         events, inferred, store
    cap.NAME=AMOUNT       instance, business (see `device budget`)
    quota.NAME=NUMBER     call_seconds, daily_seconds, memory_mb,
                          storage_mb, output_mb, daily_download_mb
    child=yes|no          no profiling and no upload
    server=URL|FOLDER     where `device sync` goes
    token=TOKEN           that server's enrolment token
    trust=FILE            whose rounds to join
    policy.NAME=FILE      your own Cedar rules
    """
    from homebody.cli import device_settings, device_words
    from homebody.device.unlock import is_device

    changes = device_settings.parse(pairs or [], unset or [], ttl, business is not None)
    new = not is_device(home.expanduser())
    with _owner(_existing(home) if unset or business is not None else home, key) as owner:
        if new:
            device_words.say([f"Made a new device in {home}."])
        owner.apply(changes, business)
    done = [f"Set {pair.partition('=')[0]}." for pair in pairs or []]
    device_words.say([*done, *(f"Unset {name}." for name in unset or [])])


@app.command()
def export(home: Home, key: Key = None, json: Json = True) -> None:
    """Print everything on the device as JSON. The output is not encrypted."""
    from homebody.cli import device_words as words

    with _owner(_existing(home), key) as owner:
        words.print_json(owner.export())


@app.command()
def erase(
    home: Home,
    business: Business = None,
    everything: Annotated[bool, Option("--all", help="Every business, and your facts.")] = False,
    yes: Annotated[bool, Option("--yes", help="Don't ask first.")] = False,
    key: Key = None,
) -> None:
    """Destroy what one business holds, or all of your data. Budgets and settings stay."""
    from homebody.cli import device_words as words
    from homebody.device.words import AFTER_ERASING

    if everything == (business is not None):
        raise InputError("Say what to erase: either --business APP or --all.")
    with _owner(_existing(home), key) as owner:
        what = "all of your data on this device"
        if business is not None:
            what = f"all that the business behind {', '.join(owner.apps_of(business))} holds here"
        if not yes:
            print(
                f"Erase {what}? This can't be undone. [y/N] ", end="", file=sys.stderr, flush=True
            )
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                print("Nothing was erased. Answer y, or pass --yes.", file=sys.stderr)
                raise typer.Exit(1)
        owner.erase(business)
    words.say([f"Erased {what}.", AFTER_ERASING])


@app.command()
def budget(home: Home, key: Key = None, json: Json = False) -> None:
    """Show how much of its privacy budget each business has spent."""
    from homebody.cli import device_words as words

    with _owner(_existing(home), key) as owner:
        spent = owner.budget()
    words.print_json({"businesses": spent}) if json else words.say(words.budget(spent))


@app.command()
def audit(
    home: Home,
    verify: Annotated[bool, Option("--verify", help="Only check that it is unchanged.")] = False,
    since: Annotated[
        str | None, Option(metavar="HEAD", help="Also check it against a head that you kept.")
    ] = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Report what ran, what was refused and what left. Fails if the trail was changed."""
    from homebody.cli import device_words as words
    from homebody.device.holdings import entry

    with _owner(_existing(home), key) as owner:
        # The head is read first, so that the one printed is among those verified.
        head, size = owner.audit_head(), owner.verify_audit(since)
        entries = () if verify else map(entry, owner.audit())
        if json:
            listed = {} if verify else {"entries": list(entries)}
            words.print_json({"verified": size, "head": head, **listed})
        else:
            words.say([*words.trail(entries), *words.verdict(size, head)])


@app.command()
def pair(
    home: Home,
    revoke: Annotated[bool, Option("--revoke", help="First unpair every browser.")] = False,
    key: Key = None,
) -> None:
    """Print a new link that opens the privacy centre. It works once."""
    from homebody.device.device import open_home
    from homebody.device.pairing import Pairing

    with closing(open_home(_existing(home), key)) as opened:
        pairing = Pairing(opened)
        if revoke:
            pairing.revoke()
            print("Every browser is unpaired.", file=sys.stderr)
        print(pairing.link())


@app.command()
def sync(
    home: Home,
    source: Annotated[
        str | None, Argument(metavar="[SOURCE]", help="A server's URL, or a folder of bundles.")
    ] = None,
    watch: Annotated[
        bool, Option("--watch", help="Go on syncing when idle, charged and unmetered.")
    ] = False,
    every: Annotated[
        float | None, Option(metavar="SECONDS", help="How often, with --watch. Default: 3600.")
    ] = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Update the installed apps, join their rounds, and remove expired data."""
    from homebody.device.changes import is_url, source_at
    from homebody.device.device import Device

    if every is not None and not watch:
        raise InputError("--every is for --watch. Give both, or neither.")
    with Device.open(_existing(home), key=key) as device:
        if not (where := source or device.owner.server()):
            raise InputError(
                "This device has no source to sync with. Name a server's URL or a folder of "
                "bundles, or keep one with `homebody device set server=URL`."
            )
        if not is_url(where := source_at(where)) and not Path(where).is_dir():
            raise InputError(f"{where} is not a folder. Name one that holds .bundle files.")
        if watch:
            seconds = 3600 if every is None else every
            device.sync_in_background(seconds, source, on_sync=lambda done: _tell(done, json, None))
            _wait_for_signal()
            return
        done = device.sync(where)
    _tell(done, json, indent=2)
    raise typer.Exit(1 if done.refused or done.postponed else 0)


@app.command()
def install(
    bundle: Annotated[Path, Argument(metavar="BUNDLE", help="A file from `homebody pack`.")],
    home: Home,
    key: Key = None,
) -> None:
    """Install or update an app, and show what it asks to read."""
    from homebody.cli import device_words as words
    from homebody.device.device import Device

    with Device.open(_existing(home), key=key) as device:
        name = device.install(bundle)
        businesses = device.owner.show()["businesses"]
    (found,) = (
        each for business in businesses for each in business["apps"] if each["name"] == name
    )
    words.say(["Installed:", *words.app(found)])


@app.command()
def serve(
    home: Home,
    allow: Annotated[
        list[str] | None,
        Option(metavar="ACCOUNT:APP", help="Let this account's programs use this app. Repeatable."),
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="For the browser, on 127.0.0.1.")] = 8750,
    socket: Annotated[
        Path | None, Option(metavar="FILE", help="For host programs. Default: HOME/host.sock.")
    ] = None,
    key: Key = None,
) -> None:
    """Run the device for host programs that you need not trust, with its privacy centre."""
    from homebody.cli import device_serve

    with device_serve.announced(_existing(home), key, allow or [], port, socket):
        _wait_for_signal()


def _tell(done: "Synced", as_json: bool, indent: int | None) -> None:
    from homebody.cli import device_words as words

    refused = [{"reason": each.reason, "message": str(each)} for each in done.refused]
    outcome = {**vars(done), "refused": refused}
    words.print_json(outcome, indent) if as_json else words.say(words.synced(outcome))
    sys.stdout.flush()


def _wait_for_signal() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while True:
            time.sleep(3600)


def _existing(home: Path) -> Path:
    from homebody.device.unlock import is_device

    if not is_device(home.expanduser()):
        raise InputError(
            f"There is no device in {home}. Check the path, or make one there with "
            "`homebody device set child=no --home HOME`."
        )
    return home


@contextmanager
def _owner(home: Path, key: str | None) -> Iterator["Owner"]:
    from homebody.device.device import open_home
    from homebody.device.owner import Owner

    with closing(open_home(home, key)) as opened:
        yield Owner(opened)
