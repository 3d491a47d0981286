"""Reports, until their round is released.

Reports that arrive together share one blob, a segment, and one commit. A report counts once its row
is committed, which is after its segment is safe.
"""

import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from homebody.core.errors import Refused
from homebody.core.formats import digest
from homebody.server.blobs import Blobs
from homebody.server.sql import Sql

_PAGE = 20_000
_ADVICE = {
    "round-closed": "Round closed: it takes no reports. Join the next.",
    "wrong-size": "The report is not of the size that its round describes.",
    "duplicate": "The server has this report already. Don't send it again.",
}


def refusal(reason: str) -> Refused:
    return Refused(reason, _ADVICE[reason])


class Inbox:
    def __init__(self, sql: Sql, blobs: Blobs) -> None:
        self._sql, self._blobs = sql, blobs

    def add(self, round_id: bytes, reports: Sequence[bytes], now: float) -> list[str | None]:
        """For each report, None once it is stored, or the reason that it is not."""
        size, accepted = self._terms(round_id, now)
        fitting = [report for report in reports if len(report) == size]
        segment = os.urandom(8).hex()
        if fitting:
            self._blobs.put(f"{round_id.hex()}/{segment}", b"".join(fitting))
        with self._sql.transaction():
            size, accepted = self._terms(round_id, now)  # it may have closed meanwhile
            places = self._new(round_id, fitting) if size else {}
            self._sql.run_many(
                "insert into reports values (?, ?, ?, ?, ?)",
                [
                    (round_id, key, accepted + n, segment, p)
                    for n, (p, key) in enumerate(places.items())
                ],
            )
            query = "update rounds set accepted = accepted + ? where id = ?"
            self._sql.run(query, len(places), round_id)
            place = iter(range(len(fitting)))
            reasons = [
                "round-closed" if not size
                else "wrong-size" if len(report) != size
                else None if next(place) in places
                else "duplicate"
                for report in reports
            ]  # fmt: skip
            for reason, times in Counter(filter(None, reasons)).items():
                self.count_rejection(round_id, reason, times)
        return reasons

    def count_rejection(self, round_id: bytes, reason: str, times: int) -> None:
        self._sql.run(
            "insert into rejections select id, ?, ? from rounds where id = ? on conflict "
            "(round, reason) do update set times = rejections.times + excluded.times",
            *(reason, times, round_id),
        )

    def ids(self, round_id: bytes) -> Iterator[bytes]:
        """The reports' digests, in order."""
        return (row[0] for row in self._rows(round_id, "id"))

    def read(self, round_id: bytes, size: int, order: Literal["id", "seq"]) -> Iterator[bytes]:
        """The reports, by digest or by arrival. Segments are fetched once, to a local spool."""
        starts: dict[str, int] = {}
        with tempfile.TemporaryFile(buffering=0) as spool:
            for _, segment, place in self._rows(round_id, order):
                if segment not in starts:
                    starts[segment] = spool.seek(0, os.SEEK_END)
                    rest = memoryview(self._blobs.get(f"{round_id.hex()}/{segment}"))
                    while rest:
                        rest = rest[spool.write(rest) :]
                spool.seek(starts[segment] + place * size)
                yield spool.read(size)

    def delete(self, round_id: bytes) -> None:
        self._sql.run("delete from reports where round = ?", round_id)
        self._blobs.delete(round_id.hex())

    def _terms(self, round_id: bytes, now: float) -> tuple[int, int]:
        """The size of a report, which is 0 unless the round is open, and the number so far."""
        query = "select report_size, accepted from rounds where id = ? and state = 'open'"
        for size, accepted in self._sql.run(f"{query} and deadline >= ?", round_id, now):
            return size, accepted
        return 0, 0

    def _new(self, round_id: bytes, reports: Sequence[bytes]) -> dict[int, bytes]:
        """The digests that the round lacks, by their first place in `reports`."""
        first: dict[bytes, int] = {}
        for place, report in enumerate(reports):
            first.setdefault(digest(report), place)
        keys = list(first)
        for start in range(0, len(keys), 500):
            some = keys[start : start + 500]
            query = (
                f"select id from reports where round = ? and id in ({', '.join('?' * len(some))})"
            )
            for (known,) in self._sql.run(query, round_id, *some):
                del first[known]
        return {place: key for key, place in first.items()}

    def _rows(self, round_id: bytes, order: Literal["id", "seq"]) -> Iterator[Any]:
        query = f"select {order}, segment, place from reports where round = ? and {order} > ?"
        last: bytes | int = b"" if order == "id" else -1
        while rows := self._sql.run(f"{query} order by {order} limit {_PAGE}", round_id, last):
            yield from rows
            last = rows[-1][0]
