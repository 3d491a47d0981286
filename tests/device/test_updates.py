import os

import pytest
from harness import reasons
from msgspec.structs import replace

from homebody.core.bundle import Bundle
from homebody.core.formats import decode, encode
from homebody.core.keys import Signer


def altered(world):
    honest, other = (decode(world.app(body, version=3), Bundle) for body in ("pass", "return 1"))
    return encode(replace(honest, compressed=other.compressed))


BAD = {
    "altered-bundle": altered,
    "old-version": lambda world: world.app(version=1),
    "other-business": lambda world: world.app(version=3, signer=Signer(os.urandom(32))),
    "other-app": lambda world: world.app(version=3, name="other"),
    "wrong-format": lambda world: b"<html>",
}


@pytest.mark.parametrize("reason", BAD)
def test_a_bad_bundle_is_refused_and_the_installed_one_keeps_serving(world, reason):
    phone = world.phone("a", app=world.app(version=2))
    phone.link.serve_bundle = lambda *_: BAD[reason](world)
    world.start()
    synced = phone.sync()
    assert (reasons(synced), synced.updated, synced.uploads) == ([reason], [], 1)
    assert phone.request() == {"version": 2, "items": ["a"]}


def test_an_update_keeps_the_users_events(world):
    phone = world.phone("a")
    world.server.publish(world.app(version=2))
    assert [phone.sync().updated for _ in range(2)] == [["shop"], []]
    assert phone.request() == {"version": 2, "items": ["a"]}
