"""Runs one callback in the sandbox, within its business's quotas.

Guarantees: whatever business code does ends in its result or an `AppFailure`, by the deadline.
The caller owes a clearance that is in the audit trail.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext

import msgspec

from homebody.core import bounding, calls
from homebody.core.errors import Refused
from homebody.core.formats import digest
from homebody.device.answers import Answers, parse
from homebody.device.clearance import Clearance
from homebody.device.controls import MB, Terms
from homebody.device.home import Home
from homebody.device.store import Store
from homebody.sandbox import AppFailure, Limits, Program

Keep = Callable[[Store, bytes], None]


def output_limit(layout: bounding.Layout) -> int:
    """Room for a value and an index in every cell."""
    return 16 * layout.size + 2**20


def deadline_for(cleared: Clearance) -> float:
    """When serving must stop, by the monotonic clock. It leaves time to give the fallback."""
    seconds = min(cleared.app.head.manifest.seconds, cleared.terms.quotas.call_seconds)
    return time.monotonic() + seconds - min(0.1 * seconds, 0.05)


def serve(
    home: Home, cleared: Clearance, argument: bytes, deadline: float, keep: Keep | None = None
) -> bytes:
    """The callback's JSON result. `keep` adds to its writes, in the same transaction."""
    cleared.require_start()
    started = time.monotonic()
    with ExitStack() as held:
        answers = Answers(home, cleared, held, deadline)
        store = answers.store
        if store.seconds_used() >= cleared.terms.quotas.daily_seconds:
            raise Refused("quota", "The business has used its time for today (daily_seconds).")
        try:
            call = _call(home, cleared, store, cleared.stage, argument=argument)
            limits = _limits(cleared.terms, deadline, int(cleared.terms.quotas.output_mb * MB))
            result = home.machine.sandbox.call(program(home, cleared), call, limits, answers)
            # A request's own record and its time are not worth a wait for the disk.
            flush = answers.has_writes() or cleared.stage == "on_download"
            with nullcontext() if flush else store.db.unflushed(), store.db.transaction():
                answers.save()
                if keep:
                    keep(store, result)
                store.use_seconds(time.monotonic() - started)
        except (AppFailure, Refused):
            store.use_seconds(time.monotonic() - started)
            raise
    return result


def contribute(home: Home, cleared: Clearance, task: str, public: bytes) -> bytes:
    """The app's contribution to a task, bounded."""
    declared = cleared.app.head.manifest.tasks[task]
    deadline = time.monotonic() + declared.seconds
    with ExitStack() as held:
        answers = Answers(home, cleared, held, deadline, public)
        call = _call(home, cleared, answers.store, declared.function, public=digest(public))
        limits = _limits(cleared.terms, deadline, output_limit(declared.layout))
        result = home.machine.sandbox.call(program(home, cleared), call, limits, answers)
    raw = parse(msgspec.msgpack, result, calls.Contribution)
    return bounding.encode(declared.layout, raw.indices, raw.values)


def warm(home: Home, cleared: Clearance) -> None:
    limits = _limits(cleared.terms, deadline_for(cleared), 1)
    home.machine.sandbox.warm(program(home, cleared), limits)


def program(home: Home, cleared: Clearance) -> Program:
    whole = home.machine.shelf.program(cleared.app.signed)
    # Rendering follows a request at once, so it has a waiting process of its own.
    return Program(whole.files, f"{whole.digest}/render") if cleared.stage == "on_render" else whole


def _call(home: Home, cleared: Clearance, store: Store, function: str, **extra: bytes) -> bytes:
    app, hidden = cleared.app, None
    # What the filter dropped depends on the user's data, so rendering is not told.
    filtered = "on_download" in app.head.manifest.callbacks and cleared.stage != "on_download"
    if filtered and cleared.allows(f"read store {app.name}"):
        hidden = store.get("hidden", app.name, "content")
    names = msgspec.json.decode(hidden or b"[]", type=tuple[str, ...])
    call = calls.Call(
        cleared.stage, function, home.machine.app_seed(), home.now(), hidden=names, **extra
    )
    return msgspec.msgpack.encode(call)


def _limits(terms: Terms, deadline: float, output: int) -> Limits:
    if (left := deadline - time.monotonic()) <= 0:
        raise AppFailure("timeout")
    return Limits(left, int(terms.quotas.memory_mb * MB), max(output, 1))
