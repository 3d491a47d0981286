"""Keeps key shares, and gives each out for one batch only.

Guarantees: a share goes only to an accepted enclave, and only after its round's batch is pinned on
disk. A pin is never changed or removed, and a round has at most one successor in its chain.
The caller owes a database that no other party can write.
"""

import time
from pathlib import Path
from sqlite3 import Connection

from homebody.coordinator.database import Database
from homebody.core import rounds
from homebody.core.attestation import Attested, EnclavePolicy, appraise
from homebody.core.errors import Refused
from homebody.core.formats import decode, digest
from homebody.core.keys import Opener, Signed, Signer, seal, verify
from homebody.core.trust import Party


class Coordinator:
    def __init__(self, path: Path, secret: bytes, policy: EnclavePolicy) -> None:
        self._signer, self._opener, self._policy = Signer(secret), Opener(secret), policy
        self.party = Party(self._signer.public, self._opener.public)
        self._db = Database(path)

    def endorse(self, attested: Attested) -> Signed:
        """Take this coordinator's share of a new round's key, and sign the round."""
        key = appraise(attested, rounds.RoundKey, self._policy, time.time())
        descriptor = decode(key.descriptor, rounds.Descriptor)
        parties = descriptor.keepers.coordinators
        if self.party not in parties:
            raise Refused("wrong-quorum", "The round does not name this coordinator.")
        place = parties.index(self.party)
        share, carry = key.shares[place], key.carry_shares[place] if key.carry_shares else None
        self._opener.open(share, rounds.deposit_info(key.round_id))  # stored as it came, sealed
        round_key, previous = digest(attested.claims), descriptor.previous
        with self._db.transaction() as db:
            if previous is not None:
                _check_successor(db, previous, key.round_id)
            row = (key.round_id, round_key, key.signing, share, carry, previous)
            db.execute("insert or ignore into rounds values (?, ?, ?, ?, null, ?, ?)", row)
            if _get(db, "round_key", key.round_id) != round_key:
                raise Refused("second-key", "This round has a key already. Start a new round.")
        return self._signer.sign(rounds.Endorsement(round_key))

    def grant(self, attested: Attested) -> bytes:
        """Pin the round to the requested batch, then seal the share to the enclave that asks."""
        request = appraise(attested, rounds.ShareRequest, self._policy, time.time())
        with self._db.transaction() as db:
            pin = "update rounds set batch = ? where id = ? and batch is null"
            db.execute(pin, (request.batch, request.round_id))
            if _get(db, "batch", request.round_id) != request.batch:
                raise Refused("second-batch", "This round is pinned to another batch. Send that.")
            sealed, previous = (_get(db, c, request.round_id) for c in ("share", "previous"))
            carry = previous and _get(db, "carry", previous)
        if sealed is None:
            raise Refused("round-finished", "This round was released, and its share is deleted.")
        share = self._opener.open(sealed, rounds.deposit_info(request.round_id))
        if previous and carry:
            share += self._opener.open(carry, rounds.carry_info(previous))
        return seal(share, request.reply_to, rounds.grant_info(request))

    def forget(self, round_id: bytes, release: bytes) -> None:
        """Delete the share, given proof that the round was released. The pin stays."""
        with self._db.transaction() as db:
            verify(decode(release, Signed), rounds.Release, [_get(db, "signing", round_id) or b""])
            db.execute("update rounds set share = null where id = ?", (round_id,))
            db.execute(
                "update rounds set carry = null where id = ?", (_get(db, "previous", round_id),)
            )

    def close(self) -> None:
        self._db.close()


def _check_successor(db: Connection, previous: bytes, round_id: bytes) -> None:
    """Two successors would release one raw sum twice, with independent noise."""
    taken = db.execute("select id from rounds where previous = ?", (previous,)).fetchone()
    if taken not in (None, (round_id,)):
        raise Refused("forked-chain", "The previous round has a successor. Go on from that.")
    if taken is None and _get(db, "carry", previous) is None:
        raise Refused("broken-chain", "The previous round carries nothing to another.")


def _get(db: Connection, column: str, round_id: bytes) -> bytes | None:
    row = db.execute(f"select {column} from rounds where id = ?", (round_id,)).fetchone()
    if row is None:
        raise Refused("unknown-round", "This coordinator did not sign that round.")
    value: bytes | None = row[0]
    return value
