"""Events that were acknowledged and not yet given to their app.

Guarantees: taking events in does the same writes whatever the owner allows and whatever the app's
store holds. Events that came while the owner forbade them, or before an erase, are never stored.
No others are stored twice, even after a crash, which may keep `on_event` from hearing of one.
"""

import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import msgspec
from filelock import FileLock, Timeout

from homebody.core.bundle import App
from homebody.core.calls import Event
from homebody.core.errors import InputError, MachineError, Refused
from homebody.device import serving
from homebody.device.home import Home
from homebody.device.store import Store


class Changes:
    """What the owner has done since a mark, in any process. It reads the audit trail."""

    def __init__(self, home: Home, start: int) -> None:
        self._audit, self._read, self._lock = home.audit, start, threading.Lock()
        self._changed, self._erased = -1, dict[bytes, int]()

    def any_since(self, mark: int) -> bool:
        self._catch_up()
        return self._changed >= mark

    def erased_since(self, mark: int, business: bytes) -> bool:
        self._catch_up()
        return self._erased.get(business, -1) >= mark

    def _catch_up(self) -> None:
        with self._lock:
            for entry in self._audit.entries(self._read):
                if entry.action in ("set", "erase", "remove"):
                    self._changed = self._read
                if entry.action == "erase":
                    self._erased[entry.business] = self._read
                self._read += 1


class Inbox:
    """`front` is for answering callers, and `home` for the work that follows."""

    def __init__(self, home: Home, front: Home, stack: ExitStack) -> None:
        self._home, self._front = home, front
        try:
            stack.enter_context(FileLock(home.folder / "inbox.lock", timeout=0))
        except Timeout:
            raise MachineError(f"{home.folder} is being served already. Stop that first.") from None
        self._db = home.open_inbox()
        stack.callback(self._db.close)
        oldest = self._db.value("select min(mark) from inbox")
        self.changes = Changes(front, front.audit.size() if oldest is None else oldest)

    def put(self, app: App, events: Sequence[Event], tell: bool) -> int:
        """Durably. With `tell` there is one event, and the app's `on_event` will hear of it."""
        mark = self._front.audit.size()
        rows, decision = serving.check_events(self._front, app, events)
        with self._db.transaction():
            self._db.run(
                "insert into inbox values (null, ?, ?, ?, ?, ?, ?, ?)",
                *(os.urandom(16), app.business, app.name, mark, decision.allowed, tell),
                msgspec.msgpack.encode(rows),
            )
            return int(self._db.value("select last_insert_rowid()"))

    def waiting(self) -> list[tuple[int, str]]:
        return self._db.run("select seq, app from inbox order by seq")

    def deliver(self, name: str, last: int) -> None:
        """The app's events up to `last`, in order. After a failure, the next call goes on."""
        query = (
            "select id, mark, allowed, tell, events from inbox where app = ? and seq <= ? "
            "order by seq limit 1"
        )
        while found := self._db.run(query, name, last):
            ((row_id, mark, allowed, tell, rows),) = found
            if allowed:
                with suppress(Refused, InputError):  # the store is full, or the app has changed
                    self._store(self._home.registry.app(name), row_id, mark, tell, rows)
            self._db.run("delete from inbox where id = ?", row_id)
            self._db.settle()  # or the log would keep a copy

    def _store(self, app: App, row_id: bytes, mark: int, tell: bool, rows: bytes) -> None:
        def admit(store: Store) -> bool:
            # Asked with the store in hand: any later erase destroys that very store.
            if self.changes.erased_since(mark, app.business):
                return False
            # Rows go in order, so only the latest can have been stored and not yet deleted.
            new: bool = store.get("usage", app.name, "delivered") != row_id
            store.put("usage", app.name, {"delivered": row_id})
            return new

        events = [
            Event(item, kind, time, msgspec.json.decode(data), request)
            for item, kind, time, data, request in msgspec.msgpack.decode(rows)
        ]
        if tell:
            serving.report(self._home, app, events[0], admit)
        else:
            serving.record(self._home, app, events, admit)
