"""Checks a round's release against a trust file and the server's log.

Guarantees: `verify` returns a release only if an accepted enclave signed it, with the key of a
round that the trusted coordinators endorsed, or both trusted aggregators signed their shares of it,
and it is in the log whose head the proof names. Nobody signs the release of a round with local
noise. A refusal names its step.
The caller owes its own `Trust`. A head is only the server's word: the caller compares it, through
`check_growth`, with heads that it or others saw before.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from homebody.core import keys, merkle, rounds, split
from homebody.core.errors import Refused
from homebody.core.formats import Bytes32, Message, Record, decode
from homebody.core.trust import Trust

Place = Annotated[int, Meta(ge=0, le=2**53)]


class Head(Record, frozen=True):
    size: Place
    root: Bytes32


class Proof(Message, frozen=True):
    """All that is needed to check a release, with no server."""

    FORMAT = "proof/1"
    offer: bytes
    release: bytes
    head: Head
    index: Place
    path: tuple[bytes, ...]


@dataclass(frozen=True)
class Receipt:
    round: rounds.VerifiedRound
    signed: rounds.Release | None  # None under local noise


def verify(proof: Proof, trust: Trust | None, round_id: bytes | None = None) -> Receipt:
    # 1. The round is one that a device with this trust file would join, and the one asked for.
    with step("offer"):
        round_ = rounds.verify_past_offer(proof.offer, trust)
        if round_id not in (None, round_.id):
            raise Refused("wrong-round", "The proof is for another round than the one asked for.")
    # 2. The enclave's key for the round, or both aggregators, signed the release for this round.
    with step("signature"):
        signed = _signed(round_, proof.release)
        if signed and signed.round_id != round_.id:
            raise Refused("wrong-round", "The release is signed for another round.")
    # 3. The log holds these very bytes.
    with step("inclusion"):
        leaf, head = merkle.leaf_hash(proof.release), proof.head
        merkle.verify_inclusion(leaf, proof.index, head.size, proof.path, head.root)
    return Receipt(round_, signed)


def _signed(round_: rounds.VerifiedRound, release: bytes) -> rounds.Release | None:
    if round_.descriptor.aggregators:
        return split.verify(round_.descriptor, release)
    if round_.key is None:
        return None
    return keys.verify(decode(release, keys.Signed), rounds.Release, [round_.key.signing])


def check_growth(old: Head, new: Head, path: Sequence[bytes]) -> Head:
    """`new`, if the log only had entries added since `old`."""
    merkle.verify_consistency(old.size, old.root, new.size, new.root, path)
    return new


@contextmanager
def step(name: str) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        raise Refused(refusal.reason, f"Verification failed at '{name}': {refusal}") from None
