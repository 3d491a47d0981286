"""All the parties of a deployment on one machine, with a fleet of devices."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from homebody.coordinator import Coordinator
from homebody.core import budget, bundle, rounds
from homebody.core.attestation import Attester
from homebody.core.errors import InputError, MachineError
from homebody.core.formats import decode, digest
from homebody.core.keys import Signed, Signer, derive, verify
from homebody.core.manifest import Manifest
from homebody.device.device import Device
from homebody.enclave import Enclave, SimulatedPlatform
from homebody.sandbox import AppFailure
from homebody.server import Server
from homebody.simulate.fleet import Fleet, Isolation, People, Person, Setting
from homebody.simulate.result import Protection, Seen

T = TypeVar("T")
Progress = Callable[[str, int, int], None]

_DAY = 86_400


class _UnsafeSeededEnclave(Enclave):
    """Draws its noise from a known seed, so anyone with the seed can subtract it."""

    def __init__(self, platform: Attester, seed: bytes) -> None:
        super().__init__(platform)
        self._seed, self._order = seed, dict[bytes, int]()

    def _noise_key(self, secret: bytes, request: rounds.ShareRequest) -> bytes:
        place = self._order.setdefault(request.round_id, len(self._order))
        return derive(self._seed, "noise", b"%d" % place)


@dataclass(frozen=True)
class Mirror:
    """What the server would tell any device just now. It travels to the workers."""

    trust: rounds.Trust
    business: bytes
    version: int
    newest: bytes
    open_rounds: list[bytes]

    def sync(self, device: Device) -> list[bytes]:
        """Sync the device, and return its uploads."""
        link = _Link(self, [])
        if refused := device.sync(link, self.trust).refused:
            raise refused[0]
        return link.uploads

    def __call__(self, device: Device, _: Person) -> tuple[list[bytes], int]:
        return self.sync(device), device._home.ledger.spent(self.business)


@dataclass
class _Link:
    mirror: Mirror
    uploads: list[bytes]

    def bundle(self, business: bytes, app: str, installed: int) -> bytes | None:
        return self.mirror.newest if installed < self.mirror.version else None

    def offers(self, business: bytes, app: str) -> list[bytes]:
        return self.mirror.open_rounds

    def upload(self, round_id: bytes, report: bytes) -> None:
        self.uploads.append(report)


class World:
    def __init__(
        self, rho: float, isolation: Isolation, seed: int | None, progress: Progress | None
    ) -> None:
        """Devices allow the larger of `rho` and their default caps."""
        if isolation not in ("pooled", "strict"):
            raise InputError(f"isolation must be pooled or strict, not {isolation!r}.")
        self.warnings: list[str] = []
        self.seen: list[Seen] = []
        self.most_spent = 0
        self._now = int(time.time())
        self._isolation, self._seeded, self._enforced = isolation, seed is not None, True
        self._progress = progress or (lambda *_: None)
        self._business = Signer(os.urandom(32))
        self._first = self._newest = b""
        secret = os.urandom(32) if seed is None else digest(b"%d" % seed)
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="homebody-")))
            self._start_parties(stack, folder, secret)
            setting = Setting(folder, os.urandom(32), secret, isolation, self._terms(rho))
            self._fleet = stack.enter_context(closing(Fleet(setting)))
            self._stack = stack.pop_all()

    def _start_parties(self, stack: ExitStack, folder: Path, seed: bytes) -> None:
        platform = SimulatedPlatform(os.urandom(32))
        enclave = _UnsafeSeededEnclave(platform, seed) if self._seeded else Enclave(platform)
        keepers = [
            stack.enter_context(closing(Coordinator(path, os.urandom(32), platform.policy())))
            for path in (folder / "coordinator-1.db", folder / "coordinator-2.db")
        ]
        quorum = rounds.Quorum(tuple(keeper.party for keeper in keepers), threshold=2)
        self._trust = rounds.Trust(quorum, platform.policy())
        server = Server(folder / "server.db", enclave, keepers, lambda: self._now, durable=False)
        self._server = stack.enter_context(closing(server))

    def _terms(self, rho: float) -> dict[str, Any]:
        asked, default = budget.to_units(rho), budget.Caps()
        if asked <= default.instance:
            return {}
        self.warnings.append(
            f"Real devices would refuse this budget: it needs ρ = {rho:.3g}, and their default "
            f"cap is ρ = {budget.to_rho(default.instance):g} for one model."
        )
        return {"caps": {"instance": rho, "business": max(rho, budget.to_rho(default.business))}}

    def publish(self, manifest: Manifest, files: Mapping[str, bytes]) -> bytes:
        """Sign the files as the app's next version, and return the bundle."""
        version = self._app.version + 1 if self._newest else manifest.version
        data = bundle.pack(replace(manifest, version=version), files, self._business)
        self._server.publish(data)
        self.distribute(data)
        return data

    def distribute(self, data: bytes) -> None:
        """Make this the bundle that devices get."""
        self._app, _ = bundle.unpack(data)
        self._first, self._newest = self._first or data, data

    def mirror(self) -> Mirror:
        app = self._app
        offers = self._server.offers(app.business, app.name)
        return Mirror(self._trust, app.business, app.version, self._newest, offers)

    def aggregate(
        self, people: People, task: str, public: bytes, last: bool
    ) -> NDArray[np.float64]:
        """Run one round, and return the noised sum in the app's units."""
        self._now += _DAY
        declared = self._app.head.manifest.tasks[task]
        layout, sigma = declared.layout, declared.sigma
        descriptor = rounds.Descriptor(
            *(self._app.business, self._app.name, task, "simulation", len(self.seen), layout),
            *(sigma, 1, self._now + _DAY, digest(public), self._trust.quorum),
        )
        round_id = self._server.start(descriptor, public)
        mirror = self.mirror()
        stage = f"Round {len(self.seen) + 1}: devices report"
        for results in self.visit(stage, people, mirror, last):
            self._server.upload(round_id, *(report for sent, _ in results for report in sent))
            self.most_spent = max(self.most_spent, *(spent for _, spent in results))
        key = rounds.verify_offer(mirror.open_rounds[0], self._trust).key
        release = verify(
            decode(self._server.finish(round_id), Signed), rounds.Release, [key.signing]
        )
        self.seen.append(
            Seen(task, release.reports, descriptor.report_size, layout.size, sigma * layout.unit)
        )
        return release.mean(descriptor)

    def visit(
        self, stage: str, people: People, errand: Callable[[Device, Person], T], last: bool
    ) -> Iterator[Sequence[T]]:
        done, zeros, first = 0, 0, ""
        self._progress(stage, done, len(people))
        try:
            for visit in self._fleet.visit(people, errand, self._first, self._now, last):
                done, zeros = done + len(visit.results), zeros + visit.zero_reports
                first, self._enforced = (
                    first or visit.first_failure,
                    self._enforced & visit.enforced,
                )
                self._progress(stage, done, len(people))
                yield visit.results
        except AppFailure as failure:  # here the data is the caller's own, so it may be shown
            raise MachineError(f"{failure}\n{failure.detail}".strip()) from None
        if zeros:
            self.warnings.append(f"{zeros:,} devices sent zeros, as the app failed. First: {first}")

    def protection(self) -> Protection:
        return Protection(
            sandbox="enforced" if self._enforced else "off",
            isolation=self._isolation,
            seal="enclave",
            attestation="simulated",
            noise="seeded" if self._seeded else "secret",
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()


def ask(device: Device, app: str, params: object) -> Any:
    """The app's answer. In a simulation a fallback would spoil the figures, so it is an error."""
    result = device.request(app, params)
    if result.error:
        raise result.error
    return result.value
