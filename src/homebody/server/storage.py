"""The server's records, in SQLite."""

import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from homebody.core.errors import MachineError, Refused

State = Literal["keyed", "open", "closed", "released"]

_VERSION = 1
_SCHEMA = f"""
    pragma journal_mode = wal;
    create table if not exists bundles (
        business blob, app text, version integer, data blob, primary key (business, app, version)
    );
    create table if not exists rounds (
        id blob primary key, business blob, app text, deadline integer, report_size integer,
        state text, offer blob, release blob
    );
    create table if not exists reports (round blob, id blob, data blob, primary key (round, id));
    pragma user_version = {_VERSION};
"""


class Round(NamedTuple):
    id: bytes
    business: bytes
    app: str
    deadline: int
    report_size: int
    state: State
    offer: bytes
    release: bytes | None = None


class Storage:
    def __init__(self, path: Path, durable: bool) -> None:
        self._db = sqlite3.connect(path, isolation_level=None, timeout=30)
        if self._db.execute("pragma user_version").fetchone()[0] > _VERSION:
            self._db.close()
            raise MachineError(f"A newer Homebody wrote {path}. Upgrade to open it.")
        self._db.executescript(f"pragma synchronous = {'full' if durable else 'off'}; {_SCHEMA}")

    def add_bundle(self, business: bytes, app: str, version: int, data: bytes) -> None:
        """Adding the newest bundle again does nothing."""
        with self._db:
            self._db.execute("begin immediate")
            if self.newest_bundle(business, app, version - 1) not in (None, data):
                raise Refused(
                    "old-version", f"Version {version} or later exists. Use a higher one."
                )
            self._db.execute(
                "insert or ignore into bundles values (?, ?, ?, ?)", (business, app, version, data)
            )

    def newest_bundle(self, business: bytes, app: str, above: int) -> bytes | None:
        rows = self._db.execute(
            "select data from bundles where business = ? and app = ? and version > ? "
            "order by version desc limit 1",
            (business, app, above),
        )
        return next((data for (data,) in rows.fetchall()), None)

    def add_round(self, round_: Round) -> None:
        self._db.execute("insert or ignore into rounds values (?, ?, ?, ?, ?, ?, ?, ?)", round_)

    def round(self, round_id: bytes) -> Round | None:
        row = self._db.execute("select * from rounds where id = ?", (round_id,)).fetchone()
        return None if row is None else Round(*row)

    def advance(self, round_: Round, old: State) -> None:
        """Save the round's state, offer and release, if it is still in the state `old`."""
        self._db.execute(
            "update rounds set state = ?, offer = ?, release = ? where id = ? and state = ?",
            (round_.state, round_.offer, round_.release, round_.id, old),
        )

    def offers(self, business: bytes, app: str, now: float) -> list[bytes]:
        rows = self._db.execute(
            "select offer from rounds where business = ? and app = ? and state = 'open' "
            "and deadline >= ? order by rowid",
            (business, app, now),
        )
        return [offer for (offer,) in rows]

    def add_reports(self, round_id: bytes, reports: dict[bytes, bytes], now: float) -> None:
        """Store all of `reports`, by their digests, or none."""
        with self._db:
            self._db.execute("begin immediate")
            row = self._db.execute(
                "select report_size from rounds where id = ? and state = 'open' and deadline >= ?",
                (round_id, now),
            ).fetchone()
            if row is None:
                raise Refused("round-closed", "Round closed: it takes no reports. Join the next.")
            if any(len(report) != row[0] for report in reports.values()):
                raise Refused("wrong-size", f"A report for this round has {row[0]} bytes.")
            self._db.executemany(
                "insert or ignore into reports values (?, ?, ?)",
                ((round_id, *report) for report in reports.items()),
            )

    def reports(self, round_id: bytes, column: Literal["id", "data"]) -> Iterator[bytes]:
        query = f"select {column} from reports where round = ? order by id"
        return (value for (value,) in self._db.execute(query, (round_id,)))

    def arrivals(self, round_id: bytes) -> Iterator[bytes]:
        query = "select data from reports where round = ? order by rowid"
        return (data for (data,) in self._db.execute(query, (round_id,)))

    def delete_reports(self, round_id: bytes) -> None:
        self._db.execute("delete from reports where round = ?", (round_id,))

    def close(self) -> None:
        self._db.close()
