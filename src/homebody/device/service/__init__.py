"""The device as its own process, for host programs that the user need not trust."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fastapi import FastAPI

from homebody.device.device import Device
from homebody.device.service import listeners, loopback
from homebody.web.server import bare_app, listen

__all__ = ["Service", "running"]


@dataclass(frozen=True)
class Service:
    device: Device
    origin: str
    socket: Path
    web: FastAPI  # what the origin serves
    viewers: loopback.Viewers
    notes: list[str]  # for the owner to read at start-up


@contextmanager
def running(
    device: Device,
    allowed: Mapping[int, Collection[str]],
    port: int = 0,
    socket: Path | None = None,
) -> Iterator[Service]:
    """Serve from other threads. `allowed` gives, for an account's uid, the apps that it may use."""
    home = device._home
    for apps in allowed.values():
        for name in apps:
            home.registry.app(name)
    path = (socket or home.folder / "host.sock").absolute()
    with ExitStack() as stack:
        for_browser = stack.enter_context(listen(loopback.ADDRESS, port))
        for_hosts = stack.enter_context(listeners.unix_listener(path))
        port = for_browser.getsockname()[1]
        origin = f"http://{loopback.ADDRESS}:{port}"
        viewers = loopback.Viewers(home.secret("viewers"), port)
        service = Service(device, origin, path, loopback.new_app(port), viewers, _notes(allowed))
        stack.enter_context(listeners.served(service.web, for_browser))
        stack.enter_context(listeners.served(bare_app("hosts"), for_hosts))
        yield service


def _notes(allowed: Collection[int]) -> list[str]:
    if not allowed:
        return ["No host is allowed yet. Allow one with --allow ACCOUNT:APP."]
    if {0, os.geteuid()} & set(allowed):
        return [
            "Weaker mode: a host runs as root or under the device's own account, so it can read "
            "the device's key and data. Only web pages are kept out."
        ]
    return ["Results are hidden from a host unless it runs under your browser's account."]
