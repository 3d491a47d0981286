"""What the two aggregators of the split seal release. docs/privacy.md has the argument.

Guarantees: `verify` returns a sum only if the round's two aggregators each signed their part of
it, for this round and for as many reports as the other.
The caller owes a descriptor that it has checked against its own `Trust`.
"""

from homebody.core import keys
from homebody.core.errors import Refused
from homebody.core.formats import Bytes32, Message, decode, digest, encode
from homebody.core.keys import Signed
from homebody.core.rounds import Descriptor, Release


class NoisedShare(Message, frozen=True):
    """The sum of one aggregator's shares, with the round's full noise. It signs this."""

    FORMAT = "noised-share/1"
    round_id: Bytes32
    batch: Bytes32
    reports: int
    cells: bytes


class Answer(Message, frozen=True):
    FORMAT = "split-answer/1"
    share: Signed
    left_out: tuple[int, ...]  # the positions of halves that were repeats, or did not open


class Pair(Message, frozen=True):
    """A split round's release, as the log holds it."""

    FORMAT = "split-release/1"
    shares: tuple[Signed, Signed]
    rejected: dict[str, int]  # by reason, on the server's word alone


def verify(descriptor: Descriptor, data: bytes) -> Release:
    pair, ring, round_id = decode(data, Pair), descriptor.ring, digest(encode(descriptor))
    first, second = (
        keys.verify(signed, NoisedShare, [party.signing])
        for signed, party in zip(pair.shares, descriptor.aggregators or (), strict=True)
    )
    if first.round_id != round_id or second.round_id != round_id:
        raise Refused("wrong-round", "A share of the release is signed for another round.")
    if first.reports != second.reports or not len(first.cells) == len(second.cells) == ring.nbytes:
        raise Refused("unmatched-shares", "The aggregators did not sum the same reports and cells.")
    cells = ring.join(first.cells, second.cells).astype("<i8", copy=False).tobytes()
    batch = digest(first.batch + second.batch)
    return Release(round_id, batch, first.reports, pair.rejected, "none", cells)
