"""The messages of a round, and the checks that make them trustworthy.

Guarantees: a `VerifiedRound` exists only for a descriptor whose key an accepted enclave made and
shared among the owner's own coordinators, a quorum of whom signed it. A report sealed for it opens
under that descriptor alone, so nobody can lower the noise later.
The caller owes the owner's `Trust`, and checks the deadline against its own clock.
"""

import functools
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from homebody.core import budget
from homebody.core.attestation import Attested, EnclavePolicy, appraise
from homebody.core.bounding import Layout
from homebody.core.errors import InputError, Refused
from homebody.core.formats import Bytes32, Message, Name, Record, decode, digest, encode
from homebody.core.keys import SEAL_OVERHEAD, Signed, seal, verify
from homebody.core.noise import MAX_SIGMA

MAX_COORDINATORS = 16


class Party(Record, frozen=True):
    """A coordinator's public keys."""

    signing: Bytes32
    sealing: Bytes32


class Quorum(Record, frozen=True):
    """Any `threshold` of the coordinators can rebuild a round's key."""

    coordinators: tuple[Party, ...]
    threshold: int

    def __post_init__(self) -> None:
        t, n = self.threshold, len(self.coordinators)
        if len({key for c in self.coordinators for key in (c.signing, c.sealing)}) != 2 * n:
            raise InputError("Two coordinators have the same key. Give each its own.")
        # Two quorums overlap in 2t - n members. With two or more, one of them is honest and
        # remembers its pin, even if another is corrupt or was restored from a backup.
        if not (t <= n <= MAX_COORDINATORS and 2 * t - n >= 2):
            raise InputError(
                f"A quorum of {t} of {n} coordinators is not allowed: t of n needs 2t − n ≥ 2 and "
                f"t ≤ n ≤ {MAX_COORDINATORS}. Use 2 of 2, 3 of 3 or 3 of 4."
            )


class Trust(Record, frozen=True):
    """Whom a device's owner relies on. A trust file is this as JSON, with keys in base64."""

    quorum: Quorum
    enclaves: EnclavePolicy
    format: Literal["homebody/trust/1"] = "homebody/trust/1"


class Descriptor(Message, frozen=True):
    """Everything about a round that a report depends on. Its hash is the round's id."""

    FORMAT = "descriptor/1"
    business: Bytes32
    app: Name
    task: Name
    instance: Annotated[str, msgspec.Meta(min_length=1, max_length=128)]
    number: Annotated[int, msgspec.Meta(ge=0)]
    layout: Layout
    sigma: int
    divisor: int
    deadline: int
    public: Bytes32  # the digest of the round's public input
    quorum: Quorum

    def __post_init__(self) -> None:
        for field, most in ("sigma", MAX_SIGMA), ("divisor", 2**53), ("deadline", 2**53):
            if not 1 <= getattr(self, field) <= most:
                raise InputError(f"A round's {field} must be from 1 to {most}.")
        _ = self.cost  # a charge too large to count is refused here, not halfway through a sync

    @property
    def cost(self) -> int:
        return budget.gaussian_cost(self.layout.bound, self.sigma)

    @property
    def report_size(self) -> int:
        return self.layout.nbytes + SEAL_OVERHEAD


class RoundKey(Message, frozen=True):
    """An enclave's claim: these keys are this round's, and only its coordinators hold shares."""

    FORMAT = "round-key/1"
    descriptor: bytes
    sealing: Bytes32
    signing: Bytes32
    shares: tuple[bytes, ...]

    @property
    def round_id(self) -> bytes:
        return digest(self.descriptor)


class Endorsement(Message, frozen=True):
    """A coordinator's word that it holds a share of this key and will pin one batch."""

    FORMAT = "endorsement/1"
    round_key: Bytes32


class Offer(Message, frozen=True):
    """A round as every device downloads it."""

    FORMAT = "offer/1"
    key: Attested
    endorsements: tuple[Signed, ...]
    public: bytes


class ShareRequest(Message, frozen=True):
    """An enclave's claim: it will open this batch alone, with shares sent to `reply_to`."""

    FORMAT = "share-request/1"
    round_id: Bytes32
    batch: Bytes32
    reply_to: Bytes32


class Release(Message, frozen=True):
    """A round's noised sum. The enclave signs it with the round's key."""

    FORMAT = "release/1"
    round_id: Bytes32
    batch: Bytes32
    reports: int
    rejected: dict[str, int]  # by reason; no honest device's report is ever rejected
    attestation: str
    cells: bytes  # little-endian int64

    def mean(self, descriptor: Descriptor) -> NDArray[np.float64]:
        """The sum in the app's units, over the round's public divisor."""
        scale = descriptor.layout.unit / descriptor.divisor
        return np.frombuffer(self.cells, "<i8").astype(np.float64) * scale


@dataclass(frozen=True)
class VerifiedRound:
    id: bytes
    descriptor: Descriptor
    key: RoundKey
    public: bytes
    attestation: str


# A pure function of public bytes, so an answer can be kept: devices see an open round many times.
@functools.lru_cache(maxsize=4)
def verify_offer(data: bytes, trust: Trust) -> VerifiedRound:
    offer = decode(data, Offer)
    # 1. An accepted enclave made the key, for this descriptor.
    key = appraise(offer.key, RoundKey, trust.enclaves)
    descriptor = decode(key.descriptor, Descriptor)
    # 2. It shared the key among the owner's coordinators and nobody else.
    if descriptor.quorum != trust.quorum:
        raise Refused("wrong-quorum", "The round's coordinators are not those in the trust file.")
    # 3. A quorum of them signed this key.
    _check_endorsements(offer, trust.quorum)
    # 4. Every device gets the same public input.
    if digest(offer.public) != descriptor.public:
        raise Refused("wrong-input", "The round's public input is not the one that it describes.")
    return VerifiedRound(key.round_id, descriptor, key, offer.public, offer.key.evidence.kind)


def _check_endorsements(offer: Offer, quorum: Quorum) -> None:
    waiting = {party.signing for party in quorum.coordinators}
    for signed in offer.endorsements:
        if verify(signed, Endorsement, waiting).round_key != digest(offer.key.claims):
            raise Refused("not-endorsed", "A coordinator's signature is for another round or key.")
        waiting.remove(signed.key)
    if len(offer.endorsements) < quorum.threshold:
        raise Refused("not-endorsed", "Too few coordinators signed the round.")


def report_info(round_id: bytes) -> bytes:
    return b"homebody/report/1\n" + round_id


def deposit_info(round_id: bytes) -> bytes:
    """For a share on its way from the enclave to a coordinator."""
    return b"homebody/deposit/1\n" + round_id


def grant_info(request: ShareRequest) -> bytes:
    """For a share on its way back: it opens only for the batch that was pinned."""
    return encode(request)


def seal_report(round_: VerifiedRound, bounded: bytes) -> bytes:
    return seal(bounded, round_.key.sealing, report_info(round_.id))


class Batch:
    """The digest of a set of reports, fed by their own digests in ascending order."""

    def __init__(self, ids: Iterable[bytes] = ()) -> None:
        self._hash = hashlib.sha256(b"homebody/batch/1\n")
        self._last = b""
        for report_id in ids:
            self.add(report_id)

    def add(self, report_id: bytes) -> bool:
        """False for a duplicate. The order is what finds duplicates in constant memory."""
        if report_id < self._last:
            raise Refused("unsorted-batch", "Send a batch's reports in order of their digests.")
        if report_id == self._last:
            return False
        self._hash.update(report_id)
        self._last = report_id
        return True

    def digest(self) -> bytes:
        return self._hash.digest()
