"""A world whose parties are the real services, as processes on loopback.

The server's scheduler runs the task, and devices sync over HTTP. This module only plays the
business: it publishes, starts the task, and closes each round once every device has checked in.
"""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from homebody.business import Business
from homebody.core import bundle, checker, rounds
from homebody.core.errors import MachineError
from homebody.core.graph import Output
from homebody.core.manifest import Manifest
from homebody.deploy import LocalStack
from homebody.device.device import Device
from homebody.server import releases
from homebody.simulate.fleet import People
from homebody.simulate.world import Mirror, World

_SETTINGS = {"uploads_a_minute": 1e9}  # the whole fleet has one address
_TRIES = 5
_POLL, _PATIENCE = 0.05, 60  # seconds


@dataclass(frozen=True)
class _Remote(Mirror):
    """Holds no copy of anything: devices ask the server."""

    url: str

    def sync(self, device: Device) -> list[bytes]:
        for _ in range(_TRIES):
            outcome = device.sync(self.url, self.trust)
            if outcome.refused:
                raise outcome.refused[0]
            if outcome.retry_at is None:
                return []
            clock = device._home.machine.clock
            time.sleep(outcome.retry_at - clock.now())  # its clock skips waits; the server's won't
            clock.wait_until(outcome.retry_at)
        raise MachineError(f"A device could not sync. {outcome.postponed}")


class NetworkWorld(World):
    """Runs tasks with `complete` alone, as the scheduler takes the steps between."""

    def _start_parties(self, stack: ExitStack, folder: Path, seed: bytes) -> None:
        self._progress("Services start", 0, 1)
        self._services = stack.enter_context(LocalStack(folder / "services", settings=_SETTINGS))
        token, self._trust = self._services.token_for(self._business.public), self._services.trust
        self._client = stack.enter_context(Business(self._services.url, token))
        self._client.delegate(self._key("business"))
        self._progress("Services start", 1, 1)

    def publish(self, manifest: Manifest, files: Mapping[str, bytes]) -> bytes:
        data = bundle.pack(manifest, files, self._business)
        self._client.publish(data)
        self.distribute(data)
        return data

    def mirror(self) -> Mirror:
        self.now = int(time.time())
        app = self._app
        return _Remote(self._trust, app.business, app.version, b"", [], self._services.url)

    def complete(self, task: str, people: People) -> tuple[dict[str, Any], bytes]:
        client, name, graph = self._client, self._app.name, self._app.head.manifest.tasks[task]
        final = graph.repeats - 1, list(checker.check(graph).exits)[-1]
        job, closed = client.create_task(name, task, instance=task)["id"], list[str]()
        while round_ := self._next_round(job, closed):
            last = (round_["number"], round_["step"]) == final
            for results in self.visit(f"Round {len(closed) + 1}", people, self.mirror(), last):
                self._tally.most_spent = max(self.most_spent, *(spent for _, spent in results))
            client.close_round(job)
            closed.append(round_["id"])
        for proof in map(client.proof, closed):
            it = rounds.verify_offer(proof.offer, self._trust)
            self._count(it.id, it.descriptor, releases.read(it.descriptor, proof.release))
        self.distribute(client.bundle(name, client.versions(name)[0]["version"]))
        outputs = (s.name for s in graph.steps if isinstance(s, Output) and s.to == "business")
        found = {each: client.release(job, each, format="msgpack")["value"] for each in outputs}
        return found, self._newest

    def _next_round(self, job: str, closed: list[str]) -> Any:
        """The task's next open round, or None once it is done."""
        well = time.monotonic()
        while (task := self._client.task(job, repeats=1))["state"] == "running":
            for each in task["rounds"]:
                if each["state"] == "open" and each["id"] not in closed:
                    return each
            self._services.check()
            if not task["status"].startswith("Delayed"):
                well = time.monotonic()
            elif time.monotonic() - well > _PATIENCE:
                break
            time.sleep(_POLL)
        if task["state"] != "done":
            raise MachineError(f"The task did not finish. {task['status']}")
        return None
