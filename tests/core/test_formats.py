import os

import msgspec
import pytest
from harness import refusal

from homebody.core import keys
from homebody.core.formats import decode, encode
from homebody.core.rounds import Endorsement, ShareRequest

MESSAGE = Endorsement(bytes(32))
HEADER = b"homebody/endorsement/1\n"


def test_a_message_reads_back():
    assert decode(encode(MESSAGE), Endorsement) == MESSAGE


def test_another_kind_or_version_is_refused():
    assert refusal(decode, encode(MESSAGE), ShareRequest) == "wrong-format"
    assert refusal(decode, encode(MESSAGE).replace(b"/1\n", b"/2\n"), Endorsement) == "wrong-format"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\x91" * 100_000,
        b"\xdf\xff\xff\xff\xff",
        msgspec.msgpack.encode({"round_key": bytes(31)}),
        msgspec.msgpack.encode({"round_key": bytes(32), "extra": 1}),
        msgspec.msgpack.encode({"round_key": bytes(32)}) + b"x",
    ],
    ids=["empty", "deep", "huge", "short key", "unknown field", "trailing"],
)
def test_malformed_bytes_are_refused(body):
    assert refusal(decode, HEADER + body, Endorsement) == "malformed"


def test_a_signature_holds_for_one_kind_of_message():
    signer = keys.Signer(os.urandom(32))
    assert (
        refusal(keys.verify, signer.sign(MESSAGE), ShareRequest, [signer.public]) == "wrong-format"
    )


def test_sealed_bytes_open_only_with_their_key_and_info():
    opener, stranger = keys.Opener(os.urandom(32)), keys.Opener(os.urandom(32))
    sealed = keys.seal(b"text", opener.public, b"info")
    assert (opener.open(sealed, b"info"), len(sealed)) == (b"text", 4 + keys.SEAL_OVERHEAD)
    for who, data, info in (
        (stranger, sealed, b"info"),
        (opener, sealed, b""),
        (opener, b"", b"info"),
    ):
        assert refusal(who.open, data, info) == "does-not-open"


def test_a_key_that_anyone_could_open_is_refused():
    assert refusal(keys.seal, b"text", bytes(32), b"") == "bad-key"
