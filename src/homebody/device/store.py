"""One business's data about the user, in a file under its own key."""

import json
from collections.abc import Iterable, Sequence

import msgspec

from homebody.core.calls import Event, EventPage
from homebody.device.database import Database

SCHEMA = (
    "create table events (seq integer primary key, app, item, kind, time, data)",
    "create index by_item on events (item, app)",
)


class Store:
    def __init__(self, db: Database) -> None:
        self.db = db

    def record(self, app: str, events: Iterable[Event], now: float) -> None:
        self.db.run_many(
            "insert into events values (null, ?, ?, ?, ?, ?)",
            (
                (
                    app,
                    e.item,
                    e.kind,
                    now if e.time is None else e.time,
                    msgspec.json.encode(e.data),
                )
                for e in events
            ),
        )

    def events(self, app: str, limit: int, before: int) -> EventPage:
        rows = self.db.run(
            "select seq, item, kind, time, data from events where app = ? and seq < ? "
            "order by seq desc limit ?",
            *(app, before, limit),
        )
        events = [
            Event(item, kind, at, msgspec.json.decode(data)) for _, item, kind, at, data in rows
        ]
        return EventPage(events, rows[-1][0] if len(rows) == limit else 0)

    def seen(self, app: str, items: Sequence[str]) -> list[str]:
        rows = self.db.run(
            "select value from json_each(?) where exists "
            "(select 1 from events where item = value and app = ?)",
            *(json.dumps(items), app),
        )
        return [item for (item,) in rows]
