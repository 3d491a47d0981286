"""An app's signed code and content.

Guarantees: files come out only if their business signed exactly those bytes, and unpacking stays
within stated limits. A business is its signing key.
The caller owes the decision whether that business, and that version, are the ones it wants.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import msgspec
import zstandard

from homebody.core.errors import Refused
from homebody.core.formats import Bytes32, Message, decode, digest, encode
from homebody.core.keys import Signed, Signer, verify
from homebody.core.manifest import Manifest

MAX_PACKED = 128 * 2**20
MAX_UNPACKED = 256 * 2**20
MAX_FILES = 10_000

# Relative, with no part that is empty or starts with a dot, so no name can leave its folder.
_PART = r"[^./\\:\x00-\x1f][^/\\:\x00-\x1f]*"
FileName = Annotated[str, msgspec.Meta(pattern=rf"\A{_PART}(/{_PART})*\Z", max_length=255)]


class Files(Message, frozen=True):
    FORMAT = "files/1"
    files: Annotated[dict[FileName, bytes], msgspec.Meta(max_length=MAX_FILES)]


class Head(Message, frozen=True):
    """What the business signs: the manifest, and the digest and size of its encoded `Files`."""

    FORMAT = "head/1"
    manifest: Manifest
    payload: Bytes32
    size: Annotated[int, msgspec.Meta(ge=1, le=MAX_UNPACKED)]


class Bundle(Message, frozen=True):
    FORMAT = "bundle/1"
    head: Signed
    compressed: bytes


@dataclass(frozen=True)
class App:
    """A head whose signature holds."""

    business: bytes
    head: Head
    signed: bytes

    @property
    def name(self) -> str:
        return self.head.manifest.name

    @property
    def version(self) -> int:
        return self.head.manifest.version


def pack(manifest: Manifest, files: Mapping[str, bytes], signer: Signer) -> bytes:
    payload = encode(Files(dict(files)))
    head = signer.sign(Head(manifest, digest(payload), len(payload)))
    data = encode(Bundle(head, zstandard.compress(payload, level=9)))
    unpack(data)  # a business learns here, not from its users, that devices would refuse it
    return data


@functools.lru_cache(maxsize=64)
def verify_head(signed: bytes) -> App:
    claim = decode(signed, Signed)
    return App(claim.key, verify(claim, Head, [claim.key]), signed)


@functools.lru_cache(maxsize=1)
def unpack(data: bytes) -> tuple[App, bytes]:
    """The app, and its payload for `read_files`."""
    if len(data) > MAX_PACKED:
        raise Refused("too-large", f"A bundle can have {MAX_PACKED >> 20} MiB. Send less content.")
    bundle = decode(data, Bundle)
    app = verify_head(encode(bundle.head))
    try:
        # A frame's own header may lie about its size, so read no more than was signed for.
        payload = zstandard.ZstdDecompressor().stream_reader(bundle.compressed).read(app.head.size)
    except zstandard.ZstdError:
        raise _altered() from None
    read_files(app, payload)
    return app, payload


def read_files(app: App, payload: bytes) -> dict[str, bytes]:
    if digest(payload) != app.head.payload:
        raise _altered()
    return decode(payload, Files).files


def _altered() -> Refused:
    return Refused("altered-bundle", "The app's files are not those signed. Get a new copy.")
