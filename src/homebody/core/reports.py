"""What a device sends for a noise step, whichever kind it is.

Guarantees: a report's size depends on the step alone, and business code's result enters it only
bounded and sealed, or with local noise.
The caller owes sending `blank` if anything fails, and 32 fresh random bytes for each report.
"""

from homebody.core import bounding, groups, local
from homebody.core.bounding import Layout
from homebody.core.calls import Contribution
from homebody.core.errors import Refused
from homebody.core.formats import Message
from homebody.core.groups import Groups
from homebody.core.keys import SEAL_OVERHEAD, seal
from homebody.core.local import Oracle

Shape = Layout | Groups | Oracle


def size(shape: Shape) -> int:
    return shape.nbytes + (0 if isinstance(shape, Oracle) else SEAL_OVERHEAD)


def output_limit(shape: Shape) -> int:
    """The most that business code may give: room for a value and an index in every cell."""
    return 2**20 + (0 if isinstance(shape, Oracle) else 16 * shape.size)


def bound(shape: Shape, raw: Contribution) -> bytes:
    if isinstance(shape, Groups):
        return groups.encode(shape, raw.keys or [], raw.values)
    if isinstance(shape, Layout):
        return bounding.encode(shape, raw.indices, raw.values)
    if not 0 <= raw.choice < shape.values:
        raise Refused(
            "bad-contribution", f"The app must give a value from 0 to {shape.values - 1}."
        )
    return raw.choice.to_bytes(4, "little")


def blank(shape: Shape) -> bytes:
    """What `bound` gives for no data."""
    return bytes(4 if isinstance(shape, Oracle) else shape.nbytes)


def info(round_id: bytes) -> bytes:
    return b"homebody/report/1\n" + round_id


class Envelope(Message, frozen=True, omit_defaults=True):
    """What it takes to make a round's report. The outbox keeps it, to send zeros after a crash."""

    FORMAT = "envelope/1"
    round_id: bytes
    shape: Shape
    key: bytes = b""

    def close(self, bounded: bytes, randomness: bytes) -> bytes:
        if isinstance(self.shape, Oracle):
            return local.report(self.shape, int.from_bytes(bounded, "little"), randomness)
        return seal(bounded, self.key, info(self.round_id))
