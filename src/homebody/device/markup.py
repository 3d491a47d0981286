"""Makes an app's HTML inert.

Guarantees: what comes out runs no script and loads nothing. Its links are among those that the
business signed, and its images are files of the bundle, inlined.
"""

import base64
import functools
import re
from collections.abc import Callable, Mapping
from html import escape, unescape
from pathlib import PurePosixPath

import nh3

from homebody.core.bundle import verify_head

MAX_IMAGES = 8 * 2**20  # bytes in one result
_MAX_TAGS = 5_000  # the parser's time grows with the square of the nesting

_TAGS = set(
    "a article aside b blockquote br code dd div dl dt em figcaption figure footer h1 h2 h3 h4 "  # noqa: SIM905
    "header hr i img li ol p section small span strong table tbody td th thead time tr ul".split()
)
_ATTRIBUTES = {"*": {"class", "lang"}, "a": {"href", "data-item"}, "img": {"src", "alt"}}
_IMAGES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".gif": "gif", ".webp": "webp"}
# Cleaned HTML has one spelling. Whole tags are matched, so that text in a value is never a tag.
_TAG = re.compile(r'<(\w+)((?: [\w-]+="[^"]*")*)>')
_ATTRIBUTE = re.compile(r' ([\w-]+)="([^"]*)"')


def clean(html: str, signed: bytes, files: Mapping[str, bytes]) -> str:
    room = MAX_IMAGES

    def check(_tag: str, attribute: str, value: str) -> str | None:
        nonlocal room
        if attribute == "href":
            return value if value in links(signed) else None
        if attribute == "src":
            image, kind = files.get(f"content/{value}"), _IMAGES.get(PurePosixPath(value).suffix)
            if image is None or kind is None or (room := room - len(image)) < 0:
                return None
            return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"
        return value

    kept = "<".join(html.split("<", _MAX_TAGS + 1)[: _MAX_TAGS + 1])
    return nh3.clean(kept, _TAGS, attributes=_ATTRIBUTES, attribute_filter=check)


def relink(cleaned: str, new_link: Callable[[str, str], str]) -> str:
    """Replace each link in what `clean` gave with `new_link(link, item)`."""

    def rewrite(tag: re.Match[str]) -> str:
        values = dict(_ATTRIBUTE.findall(tag[2]))
        if "href" not in values:
            return tag[0]
        link, item = unescape(values["href"]), unescape(values.get("data-item", ""))
        values["href"] = escape(new_link(link, item))
        return f"<{tag[1]}" + "".join(f' {name}="{value}"' for name, value in values.items()) + ">"

    return _TAG.sub(rewrite, cleaned)


def image_room(files: Mapping[str, bytes]) -> int:
    """The bytes that it takes to inline each of the bundle's images twice, within the limit."""
    images = (data for name, data in files.items() if PurePosixPath(name).suffix in _IMAGES)
    return min(MAX_IMAGES, 2 * sum(map(len, images))) * 4 // 3


@functools.lru_cache(maxsize=8)
def links(signed: bytes) -> frozenset[str]:
    return frozenset(verify_head(signed).head.manifest.links)
