"""What each business has spent, and the reports that were paid for but not yet delivered.

Guarantees: a round is paid for at most once, within the caps, in one durable transaction. No code
here or elsewhere removes a charge. A round's report is written once, so a retry gives its bytes.
The caller owes paying before business code starts.
"""

from collections.abc import Collection
from typing import NamedTuple

from homebody.core import budget
from homebody.core.rounds import VerifiedRound
from homebody.device.database import Database

SCHEMA = (
    "create table charges (round primary key, business, instance, cost, time) without rowid",
    # `key` and `size` are what it takes to seal a zero report if business code gives none.
    "create table outbox (round, app, send_at, deadline, key, size, report)",
)


class Parcel(NamedTuple):
    key: bytes
    size: int
    report: bytes | None


class Ledger:
    def __init__(self, db: Database) -> None:
        self._db = db

    def pay(self, round_: VerifiedRound, caps: budget.Caps, now: float, send_at: float) -> bool:
        """Debit the round and book its upload. False if it was paid for before."""
        it = round_.descriptor
        with self._db.transaction():
            if self.has_paid(round_.id):
                return False
            cost = it.cost
            # A charge dated after `now` counts too, and none is dated before an earlier one, so
            # turning the clock back frees nothing, then or later.
            ((instance, business, latest),) = self._db.run(
                "select sum(cost * (instance = ?)), sum(cost * (time > ?)), max(time) "
                "from charges where business = ?",
                *(it.instance, now - budget.WINDOW, it.business),
            )
            budget.admit(cost, instance or 0, business or 0, caps)
            self._db.run(
                "insert into charges values (?, ?, ?, ?, ?)",
                *(round_.id, it.business, it.instance, cost, max(now, latest or now)),
            )
            self._db.run(
                "insert into outbox values (?, ?, ?, ?, ?, ?, null)",
                *(round_.id, it.app, send_at, it.deadline, round_.key.sealing, it.layout.nbytes),
            )
        self._db.settle()  # losing the write-ahead log must not give budget back
        return True

    def has_paid(self, round_id: bytes) -> bool:
        return bool(self._db.run("select 1 from charges where round = ?", round_id))

    def spent(self, business: bytes) -> int:
        """All that the business was ever charged."""
        return int(
            self._db.value("select sum(cost) from charges where business = ?", business) or 0
        )

    def fill(self, round_id: bytes, report: bytes) -> None:
        """The first report written for a round stands."""
        self._db.run(
            "update outbox set report = ? where round = ? and report is null", report, round_id
        )

    def waiting(self, apps: Collection[str], now: float) -> list[tuple[float, bytes]]:
        """The time and id of each booked upload. Those of closed rounds are dropped."""
        rows = self._db.run("select send_at, round, app, deadline from outbox")
        if any(deadline < now for *_, deadline in rows):
            self._db.run("delete from outbox where deadline < ?", now)
        return [(at, round_id) for at, round_id, app, end in rows if app in apps and end >= now]

    def parcel(self, round_id: bytes) -> Parcel | None:
        query = "select key, size, report from outbox where round = ?"
        return next((Parcel(*row) for row in self._db.run(query, round_id)), None)

    def delivered(self, round_id: bytes) -> None:
        self._db.run("delete from outbox where round = ?", round_id)
