"""What each business has spent, and the reports that were paid for but not yet delivered.

Guarantees: a round is paid for at most once, within the caps, in one durable transaction. No code
here or elsewhere removes a charge. A round's report is written once, so a retry gives its bytes.
The caller owes paying, and settling the database, before business code starts.
"""

from collections.abc import Collection
from typing import NamedTuple

from homebody.core import budget
from homebody.core.errors import Refused
from homebody.core.policy import Purpose
from homebody.core.rounds import VerifiedRound
from homebody.device.controls import DAY
from homebody.device.database import Database

SCHEMA = (
    "create table charges (round primary key, business, instance, cost, time, seconds) "
    "without rowid",
    # `key` and `size` are what it takes to seal a zero report if business code gives none.
    "create table outbox (round, app, purpose, cost, send_at, deadline, key, size, report)",
)


class Parcel(NamedTuple):
    app: str
    purpose: Purpose
    cost: int
    key: bytes
    size: int
    report: bytes | None


class Booking(NamedTuple):
    """What joining a round commits the device to."""

    round: VerifiedRound
    purpose: Purpose
    seconds: float  # set aside for business code
    send_at: float


class Ledger:
    def __init__(self, db: Database) -> None:
        self._db = db

    def pay(self, booking: Booking, caps: budget.Caps, daily_seconds: float, now: float) -> bool:
        """Debit the round and book its upload. False if it was paid for before."""
        round_, it = booking.round, booking.round.descriptor
        with self._db.transaction():
            if self.has_paid(round_.id):
                return False
            cost = it.cost
            # A charge dated after `now` counts too, and none is dated before an earlier one, so
            # turning the clock back frees nothing, then or later.
            ((instance, business, today, latest),) = self._db.run(
                "select sum(cost * (instance = ?)), sum(cost * (time > ?)), "
                "total(seconds * (time > ?)), max(time) from charges where business = ?",
                *(it.instance, now - budget.WINDOW, now - DAY, it.business),
            )
            budget.admit(cost, instance or 0, business or 0, caps)
            if today + booking.seconds > daily_seconds:
                raise Refused("quota", "The business has used its task time for today. Try later.")
            self._db.run(
                "insert into charges values (?, ?, ?, ?, ?, ?)",
                *(round_.id, it.business, it.instance, cost, max(now, latest or now)),
                booking.seconds,
            )
            self._db.run(
                "insert into outbox values (?, ?, ?, ?, ?, ?, ?, ?, null)",
                *(round_.id, it.app, booking.purpose, cost, booking.send_at, it.deadline),
                *(round_.key.sealing, it.layout.nbytes),
            )
        return True

    def statement(self, business: bytes, now: float) -> tuple[int, dict[str, int]]:
        """What counts against the business's ceiling now, and what each instance has spent."""
        rows = self._db.run(
            "select instance, sum(cost), sum(cost * (time > ?)) from charges where business = ? "
            "group by instance",
            *(now - budget.WINDOW, business),
        )
        return sum(row[2] for row in rows), {instance: total for instance, total, _ in rows}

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
        query = "select app, purpose, cost, key, size, report from outbox where round = ?"
        return next((Parcel(*row) for row in self._db.run(query, round_id)), None)

    def delivered(self, round_id: bytes) -> None:
        self._db.run("delete from outbox where round = ?", round_id)

    def cancel(self, app: str) -> None:
        """Drop an app's undelivered reports. Their charges stay."""
        self._db.run("delete from outbox where app = ?", app)
