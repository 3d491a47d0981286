"""Runs one callback in the sandbox and answers its questions.

Guarantees: business code learns only what is answered here, and whatever it does ends in its
result or an `AppFailure`.
"""

from typing import Any

import msgspec

from homebody.core import bounding, calls
from homebody.core.bundle import App
from homebody.core.rounds import VerifiedRound
from homebody.device.machine import Machine
from homebody.device.store import Store
from homebody.sandbox import AppFailure, Limits

_MEMORY = 512 * 2**20
_REQUEST = Limits(seconds=10, memory=_MEMORY, output=2**20)


def output_limit(layout: bounding.Layout) -> int:
    """Room for a value and an index in every cell."""
    return 16 * layout.size + 2**20


class Run:
    def __init__(self, machine: Machine, app: App, store: Store) -> None:
        self._machine, self._app, self._store = machine, app, store
        self._public = b""

    def request(self, params: object) -> Any:
        call = calls.Call("request", "on_request", self._machine.app_seed(), params)
        return _parse(msgspec.json, self._call(call, _REQUEST), Any)

    def contribute(self, round_: VerifiedRound) -> bytes:
        """The app's contribution, bounded."""
        descriptor, self._public = round_.descriptor, round_.public
        task = self._app.head.manifest.tasks[descriptor.task]
        call = calls.Call("task", task.function, self._machine.app_seed(), public=descriptor.public)
        limits = Limits(task.seconds, _MEMORY, output_limit(descriptor.layout))
        raw = _parse(msgspec.msgpack, self._call(call, limits), calls.Contribution)
        return bounding.encode(descriptor.layout, raw.indices, raw.values)

    def _call(self, call: calls.Call, limits: Limits) -> bytes:
        program = self._machine.shelf.program(self._app.signed)
        return self._machine.sandbox.call(
            program, msgspec.msgpack.encode(call), limits, self._answer
        )

    def _answer(self, data: bytes) -> bytes:
        answer: object
        match _parse(msgspec.msgpack, data, calls.Question):
            case calls.AskEvents(limit, before):
                answer = self._store.events(self._app.name, limit, before)
            case calls.AskSeen(items):
                answer = self._store.seen(self._app.name, items)
            case _:
                answer = self._public
        return msgspec.msgpack.encode(answer)


def _parse(codec: Any, data: bytes, kind: Any) -> Any:
    try:
        return codec.decode(data, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise AppFailure("output", f"The app sent a malformed message: {error}") from None
