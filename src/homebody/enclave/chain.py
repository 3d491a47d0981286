"""Carries raw sums from one round of a chain to the next, for banded noise.

Guarantees: a raw sum leaves the enclave only encrypted, and comes back only into a later round of
the same chain, at its own place. Round 0 makes the chain's key. Each wraps it under a link key
that the coordinators share, and give only to that round's one successor.
The caller owes a pinned batch: each key here then encrypts one plaintext, so a fixed nonce is safe.
"""

from collections.abc import Iterator

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from numpy.typing import NDArray

from homebody.core.errors import Refused
from homebody.core.keys import derive
from homebody.core.rounds import Descriptor

_NONCE = bytes(12)
_WRAPPED = 32 + 16


def link_key(secret: bytes) -> bytes:
    return derive(secret, "link")


def mix(
    it: Descriptor, secret: bytes, link: bytes, own: NDArray[np.int64], carried: Iterator[bytes]
) -> tuple[NDArray[np.int64], bytes]:
    """This round's sum mixed with the earlier ones, and what it carries on."""
    first, *rest = it.exit.band
    mixed, key = own * first, derive(secret, "chain")
    for age, coefficient in enumerate(rest[: it.number], 1):
        carry, place = next(carried, b""), _place(it, it.number - age)
        if age == 1:
            key = _open(link, carry[:_WRAPPED], place)
        earlier = _open(derive(key, "sum", place), carry[_WRAPPED:], place)
        mixed += coefficient * np.frombuffer(earlier, "<i8")
    if not it.carries:
        return mixed, b""
    place = _place(it, it.number)
    wrapped = AESGCM(link_key(secret)).encrypt(_NONCE, key, place)
    raw = own.astype("<i8", copy=False).tobytes()
    return mixed, wrapped + AESGCM(derive(key, "sum", place)).encrypt(_NONCE, raw, place)


def _place(it: Descriptor, number: int) -> bytes:
    return b"homebody/chain/1\n" + it.chain + b"%d" % number


def _open(key: bytes, sealed: bytes, place: bytes) -> bytes:
    try:
        return AESGCM(key).decrypt(_NONCE, sealed, place)
    except (InvalidTag, ValueError):
        raise Refused(
            "broken-chain", "These are not the sums of this chain's last rounds, in order."
        ) from None
