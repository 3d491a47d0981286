"""The messages between a device and business code in its sandbox.

The device sends one `Call`. The code may ask questions, and then gives one result. The device
decodes all of it as hostile input.
"""

from typing import Annotated, Any

import msgspec

from homebody.core.formats import Record

END = 2**62  # a position after every event
PAGE = 5_000  # the most rows in a question or an answer, so that no answer keeps the device busy


class Event(msgspec.Struct, frozen=True, array_like=True):
    """One thing that the user did. `time` is in Unix seconds."""

    item: str = ""
    kind: str = "view"
    time: float | None = None
    data: dict[str, Any] = {}


class Call(Record, frozen=True):
    callback: str
    function: str
    seed: int
    argument: Any = None
    public: bytes = b""  # the digest of the round's public input


class AskEvents(Record, frozen=True, tag="events"):
    """The newest `limit` events before position `before`. The answer is an `EventPage`."""

    limit: Annotated[int, msgspec.Meta(ge=1, le=PAGE)]
    before: Annotated[int, msgspec.Meta(ge=0, le=END)] = END


class EventPage(Record, frozen=True):
    events: list[Event]  # newest first
    before: int  # where to go on, or 0 at the end


class AskSeen(Record, frozen=True, tag="seen"):
    """Which of these items are in the log? The answer is a list of them."""

    items: Annotated[list[str], msgspec.Meta(max_length=PAGE)]


class AskPublic(Record, frozen=True, tag="public"):
    """The round's public input. The answer is its bytes."""


Question = AskEvents | AskSeen | AskPublic


class Contribution(Record, frozen=True):
    """A task's raw result: little-endian float64 values, at int64 indices if it is sparse."""

    indices: bytes | None
    values: bytes
