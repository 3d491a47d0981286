"""All the parties of a deployment on one machine, with a fleet of devices."""

import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from homebody.coordinator import Coordinator
from homebody.core import bundle, checker, rounds, values
from homebody.core.attestation import Attester
from homebody.core.errors import InputError, MachineError
from homebody.core.formats import digest
from homebody.core.keys import Signer, derive
from homebody.core.manifest import Manifest
from homebody.device.controls import Caps
from homebody.device.device import Device
from homebody.device.machine import RUNTIME
from homebody.enclave import Enclave, SimulatedPlatform
from homebody.sandbox import AppFailure, Program, Sandbox
from homebody.server import Server
from homebody.server.tasks import TaskRun, Waiting
from homebody.simulate.fleet import Fleet, Isolation, People, Person, Setting
from homebody.simulate.lasting import Notebook, Receipted
from homebody.simulate.result import Protection, Seen

T = TypeVar("T")
Progress = Callable[[str, int, int], None]

_DAY = 86_400


class _UnsafeSeededEnclave(Enclave):
    """Draws its noise from a known seed, so anyone with the seed can subtract it."""

    def __init__(self, platform: Attester, seed: bytes, place: Callable[[], int]) -> None:
        super().__init__(platform)
        self._seed, self._place, self._order = seed, place, dict[bytes, int]()

    def _noise_key(self, secret: bytes, request: rounds.ShareRequest) -> bytes:
        place = self._order.setdefault(request.round_id, self._place())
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
    address = "in-process"

    def bundle(self, business: bytes, app: str, installed: int) -> bytes | None:
        return self.mirror.newest if installed < self.mirror.version else None

    def offers(self, business: bytes, app: str) -> list[bytes]:
        return self.mirror.open_rounds

    def upload(self, round_id: bytes, report: bytes) -> None:
        self.uploads.append(report)


class _Tally(msgspec.Struct):
    """What the finished rounds came to."""

    seen: dict[bytes, Seen] = {}  # by round id
    seals: set[str] = set()
    most_spent: int = 0
    zero_reports: int = 0
    first_failure: str = ""
    enforced: bool = True


class World:
    def __init__(
        self,
        rho: float,
        isolation: Isolation,
        seed: int | None,
        progress: Progress | None,
        delta: float = 0.0,
        lasting: Notebook | None = None,
    ) -> None:
        """Devices allow the larger of their default caps and what is asked: `rho`, and the `delta`
        that discovering keys spends. A `lasting` world lives in the notebook's folder, and goes on
        from what it finds there."""
        if isolation not in ("pooled", "strict"):
            raise InputError(f"isolation must be pooled or strict, not {isolation!r}.")
        self._warnings: list[str] = []
        self._lasting = lasting
        self._pages: MutableMapping[str, bytes] = {} if lasting is None else lasting
        self._tally = msgspec.msgpack.decode(self._pages.get("tally", b"\x80"), type=_Tally)
        self._keys = self._pages.setdefault("keys", os.urandom(32))
        self.now = int(self._pages.setdefault("began", b"%d" % time.time()))
        self._isolation, self._seeded = isolation, seed is not None
        self._progress = progress or (lambda *_: None)
        self._business = Signer(self._key("business"))
        self._first = self._newest = b""
        self.seed = secret = self._key("seed") if seed is None else digest(b"%d" % seed)
        self._seeds = (
            int.from_bytes(derive(secret, "server", b"%d" % n)[:4]) for n in itertools.count()
        )
        with ExitStack() as stack:
            if lasting is None:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="homebody-")))
            else:
                folder = lasting.folder
            self._sandbox = stack.enter_context(Sandbox(RUNTIME, "pooled", allow_unconfined=True))
            self._start_parties(stack, folder, secret)
            terms, lasts = self._terms(rho, delta), lasting is not None
            setting = Setting(folder, self._key("devices"), secret, isolation, terms, lasts)
            self._fleet = stack.enter_context(closing(Fleet(setting, len(self.seen))))
            self._stack = stack.pop_all()

    @property
    def seen(self) -> list[Seen]:
        return list(self._tally.seen.values())

    @property
    def most_spent(self) -> int:
        return self._tally.most_spent

    @property
    def zero_reports(self) -> int:
        return self._tally.zero_reports

    @property
    def warnings(self) -> list[str]:
        zeros, first = self.zero_reports, self._tally.first_failure
        failed = f"{zeros:,} devices sent zeros, as the app failed. First: {first}"
        return self._warnings + [failed] * bool(zeros)

    def _key(self, party: str) -> bytes:
        return derive(self._keys, party)

    def _start_parties(self, stack: ExitStack, folder: Path, seed: bytes) -> None:
        platform = SimulatedPlatform(self._key("platform"))
        enclave = Enclave(platform)
        if self._seeded:
            enclave = _UnsafeSeededEnclave(platform, seed, lambda: len(self._tally.seen))
        keepers = [
            stack.enter_context(closing(Coordinator(path, self._key(path.stem), platform.policy())))
            for path in (folder / "coordinator-1.db", folder / "coordinator-2.db")
        ]
        quorum = rounds.Quorum(tuple(keeper.party for keeper in keepers), threshold=2)
        self._trust = rounds.Trust(quorum, platform.policy())
        server = Server(folder / "server.db", enclave, keepers, lambda: self.now, durable=False)
        self._server = stack.enter_context(closing(server))

    def _terms(self, rho: float, delta: float) -> dict[str, Any]:
        default = Caps()
        needed = {"instance": rho, "business": rho, "delta": delta}
        raised = {cap: amount for cap, amount in needed.items() if amount > getattr(default, cap)}
        if "instance" in raised:
            self._warnings.append(
                f"Real devices would refuse this budget: it needs ρ = {rho:.3g}, and their default "
                f"cap is ρ = {default.instance:g} for one model."
            )
        if "delta" in raised:
            self._warnings.append(
                f"Real devices spend at most δ = {default.delta:g} on finding keys."
            )
        return {"caps": raised} if raised else {}

    def publish(self, manifest: Manifest, files: Mapping[str, bytes]) -> bytes:
        """Sign the files as the app's next version, and return the bundle."""
        version = self._app.version + 1 if self._newest else manifest.version
        data = bundle.pack(replace(manifest, version=version), files, self._business)
        if self._server.bundle(self._business.public, manifest.name, version) is None:
            self._server.publish(data)
        self.distribute(data)
        return data

    def catch_up(self) -> None:
        """Distribute what a lasting world had published before it was stopped."""
        app = self._app
        if newer := self._server.bundle(app.business, app.name, app.version):
            self.distribute(newer)

    def distribute(self, data: bytes) -> None:
        """Make this the bundle that devices get."""
        self._app, payload = bundle.unpack(data)
        self._files = bundle.read_files(self._app, payload)
        self._first, self._newest = self._first or data, data

    def mirror(self) -> Mirror:
        app = self._app
        offers = self._server.offers(app.business, app.name)
        return Mirror(self._trust, app.business, app.version, self._newest, offers)

    def start(self, task: str, notebook: MutableMapping[str, bytes] | None = None) -> TaskRun:
        """A run of one of the published app's tasks. Drive it with `repeat`."""
        graph = self._app.head.manifest.tasks[task]
        libraries = frozenset(self._app.head.manifest.libraries)
        program = Program(self._files, digest(self._app.signed).hex(), libraries)
        pages = {} if notebook is None else notebook
        return TaskRun(task, graph, program, self._sandbox, pages, self._seeds.__next__)

    def repeat(
        self, run: TaskRun, number: int, people: People, last: bool = True
    ) -> dict[str, Any]:
        """Run the graph once over `people`, and return what the business gets. After the `last`
        repeat their devices are deleted. The rounds open at `now`."""
        final = list(checker.check(run.graph).exits)[-1:]
        with _showing_failures():
            while waiting := run.advance(number):
                if waiting.exit.work.published:
                    self.publish_content(run, number)
                gone = last and [waiting.exit.name] == final
                run.accept(
                    number, waiting.exit.name, self._round(run, number, waiting, people, gone)
                )
        self._tally.enforced &= self._sandbox.enforced
        return {name: values.decode(value) for name, value in run.results(number).items()}

    def complete(self, task: str, people: People) -> tuple[dict[str, Any], bytes]:
        """Run a task of one repeat. Returns what the business gets, and the newest bundle."""
        run = self.start(task)
        return self.repeat(run, 0, people), self.publish_content(run, 0)

    def retire(self, numbers: Iterable[int]) -> None:
        self._fleet.retire(numbers)

    def publish_content(self, run: TaskRun, number: int) -> bytes:
        """Add what the repeat has published to the app, and return the newest bundle."""
        files = self._files | run.content(number)
        return (
            self._newest if files == self._files else self.publish(self._app.head.manifest, files)
        )

    def _round(
        self, run: TaskRun, number: int, waiting: Waiting, people: People, last: bool
    ) -> values.Released:
        app, exit_ = self._app, waiting.exit
        descriptor = run.describe(
            number,
            exit_.name,
            lambda previous: rounds.Descriptor(
                *(app.business, app.name, run.task, run.graph, exit_.name, run.task, number),
                *(1, self.now, self.now + _DAY, digest(waiting.public)),
                quorum=None if exit_.seal == "local" else self._trust.quorum,
                previous=previous,
            ),
        )
        round_id = self._server.start(descriptor, waiting.public)
        tally = self._tally
        if round_id not in tally.seen:
            self._collect(round_id, descriptor.report_size, people, last)
        released = self._server.released(round_id)
        self._count(round_id, descriptor, released)
        self._pages["tally"] = msgspec.msgpack.encode(tally)
        if self._lasting is not None:
            shutil.rmtree(self._lasting.folder / "receipts", ignore_errors=True)
        return released

    def _count(self, round_id: bytes, it: rounds.Descriptor, released: values.Released) -> None:
        sizes, sigma = (it.report_size, released.values.size), float(np.max(released.sigma))
        self._tally.seen[round_id] = Seen(it.step, released.reports, *sizes, sigma)
        self._tally.seals.add(it.exit.seal)

    def _collect(self, round_id: bytes, size: int, people: People, last: bool) -> None:
        mirror, tally = self.mirror(), self._tally
        errand: Callable[[Device, Person], tuple[list[bytes], int]] = mirror
        if self._lasting is not None:
            # A device that was deleted before its round ended would come back new, and pay again.
            errand, last = Receipted(mirror, self._lasting.folder / "receipts"), False
        for results in self.visit(f"Round {len(tally.seen) + 1}", people, errand, last, size):
            if mirror.open_rounds:  # else it was closed, with all of these, just before a kill
                self._server.upload(round_id, *(report for sent, _ in results for report in sent))
            tally.most_spent = max(tally.most_spent, *(spent for _, spent in results))

    def visit(
        self,
        stage: str,
        people: People,
        errand: Callable[[Device, Person], T],
        last: bool,
        result_bytes: int = 1,
    ) -> Iterator[Sequence[T]]:
        done, tally = 0, self._tally
        self._progress(stage, done, len(people))
        with _showing_failures():
            for visit in self._fleet.visit(
                people, errand, self._first, self.now, last, result_bytes
            ):
                done += len(visit.results)
                tally.zero_reports += visit.zero_reports
                tally.first_failure = tally.first_failure or visit.first_failure
                tally.enforced &= visit.enforced
                self._progress(stage, done, len(people))
                yield visit.results

    def protection(self) -> Protection:
        return Protection(
            sandbox="enforced" if self._tally.enforced else "off",
            isolation=self._isolation,
            seal=" and ".join(sorted(self._tally.seals)) or "enclave",
            attestation="none" if self._tally.seals == {"local"} else "simulated",
            noise="seeded" if self._seeded else "secret",
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()


@contextmanager
def _showing_failures() -> Iterator[None]:
    """Here the data is the caller's own, so an app's traceback may be shown."""
    try:
        yield
    except AppFailure as failure:
        raise MachineError(f"{failure}\n{failure.detail}".strip()) from None


def ask(device: Device, app: str, params: object) -> Any:
    """The app's answer. In a simulation a fallback would spoil the figures, so it is an error."""
    result = device.request(app, params)
    if result.error:
        raise result.error
    return result.value
