"""The device as its own process, for host programs that the user need not trust."""

import os
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fastapi import FastAPI

from homebody.device import centre
from homebody.device.device import Device
from homebody.device.pairing import Pairing
from homebody.device.service import api, frames, listeners, loopback
from homebody.device.service.desk import Desk
from homebody.web.server import listen

__all__ = ["Service", "running"]


@dataclass(frozen=True)
class Service:
    device: Device
    origin: str
    socket: Path
    web: FastAPI  # what the origin serves
    viewers: loopback.Viewers
    notes: list[str]  # for the owner to read at start-up

    def pairing_link(self) -> str:
        """Opens the privacy centre, once. It replaces any unused link."""
        return Pairing(self.device._home).link(self.origin)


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
        desk, asking = Desk(home, stack), stack.enter_context(ThreadPoolExecutor(4))
        viewers = loopback.Viewers(Pairing(desk.front).viewer, port)
        service = Service(device, origin, path, loopback.new_app(port), viewers, _notes(allowed))
        service.web.include_router(frames.routes(desk, viewers))
        service.web.include_router(centre.routes(home, listeners.account_of, viewers.admit))
        for_calls = api.new_app(home, desk, asking, allowed, origin)
        stack.enter_context(listeners.served(service.web, for_browser))
        stack.enter_context(listeners.served(for_calls, for_hosts))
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
