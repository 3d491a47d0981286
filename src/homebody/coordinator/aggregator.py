"""One of the split seal's two aggregators. It sees one share of each report.

Guarantees: all that comes out of a round is one sum, in which each share counts at most once, with
the descriptor's full noise. The batch is pinned on disk first. In a chain, a round's sum is mixed
only into its one line of successors, then deleted. This holds whatever the server and the other
aggregator do. Whether a half opens depends on its ciphertext alone, never on the share in it.
The caller owes a database that no other party can write, and that is never rolled back.
"""

from collections.abc import Iterable
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

from homebody.coordinator.database import Database
from homebody.core import noise, reports, rounds, shares, split
from homebody.core.errors import Refused
from homebody.core.formats import decode, digest, encode
from homebody.core.keys import Opener, Signed, Signer, derive
from homebody.core.trust import Party


class _RawShare(NamedTuple):
    """Never leaves the aggregator: with the other's, it is the sum without noise."""

    cells: shares.Words
    batch: bytes
    reports: int
    left_out: tuple[int, ...]

    def __repr__(self) -> str:
        return "RawShare(<redacted>)"


class Aggregator:
    def __init__(self, path: Path, secret: bytes) -> None:
        self._signer, self._opener = Signer(secret), Opener(secret)
        self._noise_secret = derive(secret, "split-noise")
        self.party = Party(self._signer.public, self._opener.public)
        self._db = Database(path)

    def confirm(self, descriptor: bytes, place: int) -> None:
        """Refuses a round that this aggregator would not sum, or would sum in the other place."""
        if self._place(rounds.cleared(descriptor, "split")) != place:
            raise Refused(
                "wrong-aggregators",
                "This is the round's other aggregator. List them in the trust file's order.",
            )

    def unopened(self, round_id: bytes, halves: Iterable[bytes]) -> list[int]:
        """As the second aggregator: the positions of the sealed seeds that don't open."""
        info = reports.half_info(round_id, 1)
        return [n for n, it in enumerate(halves) if not self._open(it, info, shares.SEED_BYTES)]

    def add_up(self, descriptor: bytes, halves: Iterable[bytes]) -> split.Answer:
        """Pin the round to those of `halves` that open, and give their noised sum."""
        it, round_id = rounds.cleared(descriptor, "split"), digest(descriptor)
        raw = self._sum(it.ring, round_id, self._place(it), halves)
        with self._db.transaction() as db:
            query = "select batch, answer from split_rounds where id = ?"
            row = db.execute(query, (round_id,)).fetchone()
            batch, answer = row or (raw.batch, self._pin(db, it, round_id, raw))
        if batch != raw.batch:
            raise Refused("second-batch", "This round is pinned to another batch. Send that.")
        if answer is None:
            raise Refused("round-finished", "This round was released, and its share is deleted.")
        return split.Answer(decode(answer, Signed), raw.left_out)

    def drop_answer(self, round_id: bytes) -> None:
        """Free the space that was kept for a retry. The pin stays."""
        with self._db.transaction() as db:
            db.execute("update split_rounds set answer = null where id = ?", (round_id,))

    def close(self) -> None:
        self._db.close()

    def _place(self, it: rounds.Descriptor) -> int:
        if it.aggregators is None or self.party not in it.aggregators:
            raise Refused("wrong-aggregators", "The round does not name this aggregator.")
        return it.aggregators.index(self.party)

    def _sum(
        self, ring: shares.Ring, round_id: bytes, place: int, halves: Iterable[bytes]
    ) -> _RawShare:
        info, size = reports.half_info(round_id, place), (ring.nbytes, shares.SEED_BYTES)[place]
        total, counted, left_out = ring.read(bytes(ring.nbytes)).copy(), set[bytes](), list[int]()
        for position, half in enumerate(halves):
            # Known by this half alone, or pairing it with another would count it again. Nobody
            # can make a second ciphertext of a share without knowing that share.
            name = digest(half)
            if name in counted or not (opened := self._open(half, info, size)):
                left_out.append(position)
                continue
            counted.add(name)
            if len(counted) > ring.cohort:
                raise Refused("too-many-reports", "The sum could overflow. Split the cohort.")
            total += ring.mask(opened) if place else ring.read(opened)
        batch = rounds.Batch(sorted(counted)).digest()
        return _RawShare(total, batch, len(counted), tuple(left_out))

    def _open(self, half: bytes, info: bytes, size: int) -> bytes | None:
        try:
            opened = self._opener.open(half, info)
        except Refused:
            return None
        return opened if len(opened) == size else None

    def _pin(self, db: Connection, it: rounds.Descriptor, round_id: bytes, raw: _RawShare) -> bytes:
        """The answer is kept, so that a retry neither needs deleted sums nor times the noise."""
        ring, stream = it.ring, noise.Stream(self._noise_key(round_id, raw.batch))
        cells = _mix(db, it, raw.cells)
        cells += ring.wrap(noise.discrete_gaussian(stream, it.exit.sigma, ring.cells))
        share = split.NoisedShare(round_id, raw.batch, raw.reports, cells.tobytes())
        answer, total = encode(self._signer.sign(share)), raw.cells.tobytes()
        row = (round_id, raw.batch, it.chain, it.number, it.previous, total if it.carries else None)
        db.execute("insert into split_rounds values (?, ?, ?, ?, ?, ?, ?)", (*row, answer))
        return answer

    def _noise_key(self, round_id: bytes, batch: bytes) -> bytes:
        return derive(self._noise_secret, "noise", round_id + batch)


def _mix(db: Connection, it: rounds.Descriptor, own: shares.Words) -> shares.Words:
    """This round's sum mixed with the earlier ones. Those that no later round needs are deleted."""
    first, *rest = it.exit.band
    mixed, earlier = own * own.dtype.type(first), it.previous
    # Two successors would release one raw sum twice, with independent noise.
    if db.execute("select 1 from split_rounds where previous = ?", (earlier,)).fetchone():
        raise Refused("forked-chain", "The previous round has a successor. Go on from that.")
    query = "select total, previous from split_rounds where id = ? and chain = ? and number = ?"
    for age, coefficient in enumerate(rest[: it.number], 1):
        row = db.execute(query, (earlier, it.chain, it.number - age)).fetchone()
        if row is None or row[0] is None:
            raise Refused("broken-chain", "The chain's previous round was not summed. Finish it.")
        mixed += it.ring.read(row[0]) * own.dtype.type(coefficient)
        if age == len(rest) or not it.carries:
            db.execute("update split_rounds set total = null where id = ?", (earlier,))
        earlier = row[1]
    return mixed
