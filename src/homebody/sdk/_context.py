"""A callback's view of the device. The device checks every question; nothing here is trusted."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import msgspec
from numpy.typing import ArrayLike

from homebody.core import calls
from homebody.core.calls import Event

T = TypeVar("T")

_public: dict[bytes, bytes] = {}  # the last round's input, which a pooled worker needn't ask again


class Sparse(NamedTuple):
    """A contribution that is zero except at `indices`."""

    indices: ArrayLike
    values: ArrayLike


class Context:
    """The first argument of every callback."""

    def __init__(self, call: calls.Call, ask: Callable[[bytes], bytes]) -> None:
        self._call = call
        self._send = ask

    def events(self, limit: int | None = None) -> list[Event]:
        """The newest `limit` events recorded for this app, or all of them, oldest first."""
        found: list[Event] = []
        before = calls.END
        while before and (limit is None or len(found) < limit):
            wanted = calls.PAGE if limit is None else min(limit - len(found), calls.PAGE)
            page = self._ask(calls.AskEvents(wanted, before), calls.EventPage)
            found += page.events
            before = page.before
        return found[::-1]

    def seen(self, items: Sequence[str]) -> set[str]:
        """Those of `items` that occur anywhere in the event log."""
        found: set[str] = set()
        for start in range(0, len(items), calls.PAGE):
            page = list(items[start : start + calls.PAGE])
            found.update(self._ask(calls.AskSeen(page), list[str]))
        return found

    @property
    def public(self) -> bytes:
        """In a task: the round's input, which is the same for every device."""
        if self._call.public not in _public:
            _public.clear()
            _public[self._call.public] = self._ask(calls.AskPublic(), bytes)
        return _public[self._call.public]

    def _ask(self, question: calls.Question, answer: type[T]) -> T:
        return msgspec.msgpack.decode(self._send(msgspec.msgpack.encode(question)), type=answer)
