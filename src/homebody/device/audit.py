"""The audit trail: an RFC 9162 Merkle log of what the device decided and did, with a signed head.

Guarantees: `verify` refuses a trail with an altered, removed or reordered entry. Entries hold only
what manifests, rounds and policies say, never user data or anything that business code chose.
Whoever has the device's key can rewrite it all. Only an earlier head, kept elsewhere, shows that.
"""

import functools
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Literal

import msgspec

from homebody.core import merkle
from homebody.core.errors import Refused
from homebody.core.formats import Bytes32, Message, decode, encode
from homebody.core.keys import Signed, Signer, derive, verify
from homebody.core.policy import Decision
from homebody.device.database import Database
from homebody.device.registry import Registry

SCHEMA = ("create table audit (seq integer primary key, entry)",)
_FIRST = -(2**63)  # below any row, even one that was put in by hand

Action = Literal["download", "record", "run", "pay", "upload", "refuse", "set", "erase", "remove"]


class Entry(Message, frozen=True, omit_defaults=True):
    FORMAT = "audit-entry/1"
    time: int
    action: Action
    business: bytes = b""
    app: str = ""
    detail: str = ""
    decisions: tuple[Decision, ...] = ()
    cost: int = 0  # in budget units
    size: int = 0  # in bytes


class Head(Message, frozen=True):
    FORMAT = "audit-head/1"
    size: int
    root: Bytes32


class _State(Message, frozen=True):
    FORMAT = "audit-state/1"
    size: int
    peaks: tuple[bytes, ...]
    head: Signed | None  # None only until the transaction commits


class Audit:
    def __init__(self, db: Database, registry: Registry, key: bytes) -> None:
        self._db, self._registry, self._key = db, registry, key

    def add(self, entry: Entry) -> None:
        data = encode(entry)
        with self._db.transaction():
            state = self._state()
            size, peaks = (state.size, state.peaks) if state else (0, ())
            self._db.run("insert into audit values (?, ?)", size, data)
            peaks = merkle.extend(peaks, size, merkle.leaf_hash(data))
            self._registry.set("audit", "", encode(_State(size + 1, peaks, None)))
            self._db.before_commit.add(self._sign)

    def entries(self, start: int = 0) -> Iterator[Entry]:
        return (decode(data, Entry) for data in self._stored(start - 1 if start else _FIRST))

    def size(self) -> int:
        state = self._state()
        return state.size if state else 0

    def latest(
        self, actions: Sequence[Action], business: bytes, before: int, limit: int
    ) -> dict[int, Entry]:
        """Entries of these actions by their places, newest first. b"" is any business.

        Routine entries can number millions, so the first call indexes the others. The index is
        on the signed bytes themselves: a column beside them could disagree with the trail.
        """
        marks = (_field("action", each).hex() for each in actions)
        chosen = " or ".join(f"instr(entry, x'{mark}')" for mark in marks)
        index = "_".join(("audit", *actions))
        self._db.run(f"create index if not exists {index} on audit (seq) where {chosen}")
        rows = self._db.run(
            f"select seq, entry from audit indexed by {index} where ({chosen}) and seq < ? "
            "and (? or instr(entry, ?)) order by seq desc limit ?",
            *(before, not business, _field("business", business), limit),
        )
        return {seq: decode(data, Entry) for seq, data in rows}

    def head(self) -> bytes | None:
        """The signed head. Keep a copy elsewhere to detect a rewrite later."""
        with self._db.transaction():
            if self._sign in self._db.before_commit:
                self._sign()
            state = self._state()
        return encode(state.head) if state and state.head else None

    def verify(self, earlier: bytes | None = None) -> int:
        """The number of entries, if they match the signed head and begin as `earlier` says."""
        with self._db.transaction():
            count = int(self._db.value("select count(*) from audit"))
            if (latest := self.head()) is None and (count or self._registry.all("app")):
                raise _broken("its signed head is missing")
            for signed in filter(None, (latest, earlier)):
                head = verify(decode(signed, Signed), Head, [self._signer.public])
                if count < head.size or (signed is latest and count > head.size):
                    raise _broken(f"it has {count} entries, and {head.size} were signed")
                leaves = map(merkle.leaf_hash, islice(self._stored(), head.size))
                if merkle.tree_root(leaves) != head.root:
                    raise _broken("an entry was altered or moved")
        return count

    def _sign(self) -> None:
        if (state := self._state()) and state.head is None:
            head = self._signer.sign(Head(state.size, merkle.root(state.peaks)))
            self._registry.set("audit", "", encode(_State(state.size, state.peaks, head)))

    @functools.cached_property
    def _signer(self) -> Signer:
        return Signer(derive(self._key, "audit"))

    def _state(self) -> _State | None:
        data = self._registry.get("audit")
        return None if data is None else decode(data, _State)

    def _stored(self, last: int = _FIRST) -> Iterator[bytes]:
        query = "select seq, entry from audit where seq > ? order by seq limit 1000"
        while rows := self._db.run(query, last):
            yield from (data if isinstance(data, bytes) else b"" for _, data in rows)
            last = rows[-1][0]


def _field(name: str, value: object) -> bytes:
    """As it appears in a stored entry. No text can hold these bytes, as they are not UTF-8."""
    return msgspec.msgpack.encode(name) + msgspec.msgpack.encode(value)


def _broken(cause: str) -> Refused:
    return Refused("bad-audit", f"The audit trail does not verify: {cause}. Don't rely on it.")
