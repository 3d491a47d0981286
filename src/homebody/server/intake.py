"""Takes uploads. Those that arrive while one batch is being stored make up the next."""

import asyncio
import time
from collections import OrderedDict
from typing import NamedTuple

from homebody.core.errors import Refused
from homebody.core.formats import digest
from homebody.server import inbox
from homebody.server.roundbook import Status
from homebody.server.storage import Storage

_FRESH = 1.0  # seconds for which a round's terms are reused; storing checks its state again
_MOST_CLIENTS = 100_000
_MOST_WAITING = 256 * 2**20  # bytes


class _Door(NamedTuple):
    status: Status
    enrolments: set[bytes]
    read_at: float


class Intake:
    def __init__(self, storage: Storage, uploads_a_minute: float) -> None:
        self._storage, self._rate = storage, uploads_a_minute
        self._doors: dict[bytes, _Door] = {}
        self._allowances: OrderedDict[str, tuple[float, float]] = OrderedDict()
        self._waiting: dict[bytes, list[tuple[bytes, asyncio.Future[str | None]]]] = {}
        self._waiting_bytes = 0
        self._writer: asyncio.Task[None] | None = None

    async def admit(self, round_id: bytes, client: str, token: str) -> int:
        """The size of the report to read. Everything here comes before reading it."""
        self._limit(client)
        door = self._doors.get(round_id)
        if door is None or time.monotonic() - door.read_at > _FRESH or door.status.state == "keyed":
            if len(self._doors) > 1000:
                self._doors.clear()
            door = self._doors[round_id] = await asyncio.to_thread(self._read, round_id)
        if door.enrolments and digest(token.encode()) not in door.enrolments:
            raise Refused(
                "unauthorised", "This business takes reports only with its enrolment token."
            )
        if self._waiting_bytes > _MOST_WAITING:
            raise Refused("rate-limited", "The server is busy. Send the report again later.")
        return door.status.report_size

    async def store(self, round_id: bytes, report: bytes) -> None:
        """Returns once the report would survive a crash."""
        outcome: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(round_id, []).append((report, outcome))
        self._waiting_bytes += len(report)
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write())
        if reason := await outcome:
            raise inbox.refusal(reason)

    async def _write(self) -> None:
        while self._waiting:
            round_id = next(iter(self._waiting))
            reports, outcomes = zip(*self._waiting.pop(round_id), strict=True)
            try:
                reasons = await asyncio.to_thread(
                    self._storage.inbox.add, round_id, reports, time.time()
                )
            except Exception as error:
                for outcome in (each for each in outcomes if not each.done()):
                    outcome.set_exception(error)
            else:
                for outcome, reason in zip(outcomes, reasons, strict=True):
                    if not outcome.done():
                        outcome.set_result(reason)
            self._waiting_bytes -= sum(map(len, reports))

    def _read(self, round_id: bytes) -> _Door:
        status = self._storage.rounds.status(round_id)
        return _Door(status, self._storage.accounts.enrolments(status.business), time.monotonic())

    def _limit(self, client: str) -> None:
        """A bucket for each address, holding a minute's uploads. It stays in memory."""
        now = time.monotonic()
        left, then = self._allowances.pop(client, (self._rate, now))
        left = min(self._rate, left + (now - then) * self._rate / 60)
        self._allowances[client] = left - (left >= 1), now
        if len(self._allowances) > _MOST_CLIENTS:
            self._allowances.popitem(last=False)
        if left < 1:
            raise Refused("rate-limited", "Too many uploads from this address. Try again later.")
