"""One real device for each user, on disk, visited by a worker process on each core.

The devices run the production code. They differ in their surroundings: a clock that skips waits,
files that aren't flushed, one shelf of public app files, and an in-memory link to the server.
"""

import functools
import itertools
import os
import shutil
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import loky

from homebody.core.calls import Event
from homebody.core.formats import digest
from homebody.device.device import Device
from homebody.device.home import Home
from homebody.device.machine import RUNTIME, Clock, Machine
from homebody.device.shelf import Shelf
from homebody.sandbox import AppFailure, Sandbox

T = TypeVar("T")
Isolation = Literal["pooled", "strict"]

RECEIPTS = "receipts"

_CHUNK = 200
_TOGETHER = 16  # devices that a worker has open at once
_WORKER = os.urandom(8).hex()  # unlike a process id, never that of a killed worker
_CHUNK_BYTES = 2**22
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Person(NamedTuple):
    number: int
    events: list[Event]


class People(Protocol):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Person]: ...


class SkippingClock(Clock):
    def __init__(self, time: float) -> None:
        self.time = time

    def now(self) -> float:
        return self.time

    def wait_until(self, moment: float) -> None:
        self.time = max(self.time, moment)

    def finish_by(self, moment: float, work: Callable[[], T]) -> T:
        return work()  # no time passes on this clock meanwhile


@dataclass(frozen=True)
class Setting:
    """What all of a fleet's devices have in common."""

    folder: Path
    secret: bytes = field(repr=False)  # the stores' keys come from it
    seed: bytes
    isolation: Isolation
    terms: dict[str, Any]  # what each owner sets, if the defaults are too tight
    lasting: bool = False  # whether a killed visit must leave each device as it was, or finished

    def home(self, number: int) -> Path:
        return self.folder / "devices" / str(number)

    def receipt(self, number: int) -> Path:
        return self.folder / RECEIPTS / str(number)


@dataclass
class Visit(Generic[T]):
    """What came of an errand at some devices."""

    results: list[T] = field(default_factory=list)
    zero_reports: int = 0
    first_failure: str = ""
    enforced: bool = True

    def note_failure(self, error: Exception) -> None:
        self.zero_reports += 1
        self.first_failure = self.first_failure or describe(error)


def describe(error: Exception) -> str:
    return f"{error}\n{error.detail if isinstance(error, AppFailure) else ''}".strip()


class Fleet(ABC):
    def __init__(self, setting: Setting, visits: int, workers: int) -> None:
        self._setting, self._visits, self._workers = setting, visits, workers
        self._sweeper = ThreadPoolExecutor(1)

    def visit(
        self,
        people: People,
        errand: Callable[[Device, Person], T],
        bundles: tuple[bytes, bytes],
        now: float,
        last: bool = False,
        result_bytes: int = 1,
    ) -> Iterator[Visit[T]]:
        """Run `errand` on each person's device, in order. `bundles` are the app's first and
        newest. A new device installs the first and records its person's events beforehand. After
        its `last` visit a device is deleted."""
        self._visits += 1
        trip = Trip(self._setting, errand, bundles, now, last, self._visits)
        most = min(_CHUNK, _CHUNK_BYTES // result_bytes)
        size = max(1, min(most, len(people) // (4 * self._workers)))
        waiting, running = iter(people), deque[Callable[[], Visit[T]]]()
        while chunk := list(itertools.islice(waiting, size)):
            running.append(self._send(trip, chunk))
            if len(running) > 3 * self._workers:  # so memory doesn't grow with the fleet
                yield running.popleft()()
        while running:
            yield running.popleft()()

    def retire(self, numbers: Iterable[int]) -> None:
        """Delete these people's devices, beside whatever comes next: it mostly waits for disk."""
        self._sweeper.submit(_sweep, [self._setting.home(number) for number in numbers])

    def close(self) -> None:
        self._sweeper.shutdown()

    @abstractmethod
    def _send(self, trip: "Trip[T]", people: Sequence[Person]) -> Callable[[], Visit[T]]:
        """Hand these people to a worker, and return a function that waits for the outcome."""


class LocalFleet(Fleet):
    def __init__(self, setting: Setting, visits: int) -> None:
        super().__init__(setting, visits, loky.cpu_count())
        self._pool = loky.ProcessPoolExecutor(
            self._workers, initializer=_end_with, initargs=(os.getpid(),), env=_ONE_THREAD
        )

    def close(self) -> None:
        self._pool.shutdown(kill_workers=True)
        super().close()

    def _send(self, trip: "Trip[T]", people: Sequence[Person]) -> Callable[[], Visit[T]]:
        future: Future[Visit[T]] = self._pool.submit(_make, trip, people)
        return future.result


@dataclass(frozen=True)
class Trip(Generic[T]):
    setting: Setting
    errand: Callable[[Device, Person], T]
    bundles: tuple[bytes, bytes]
    now: float
    last: bool
    number: int

    def make(self, people: Sequence[Person], sandbox: Sandbox, shelf: Shelf) -> Visit[T]:
        visit = Visit[T]()
        common = Machine(
            *(sandbox, shelf),
            durable=False,
            on_zero_report=visit.note_failure,
            lasting=self.setting.lasting,
        )
        for start in range(0, len(people), _TOGETHER):
            visit.results += self._call_on(people[start : start + _TOGETHER], common)
        visit.enforced = sandbox.enforced
        return visit

    def _call_on(self, people: Sequence[Person], common: Machine) -> list[T]:
        """All the devices take each step in turn, while the CPU has its code at hand."""
        homes = [self.setting.home(person.number) for person in people]
        # A new device gets its name once it is whole, and never if this visit is its last.
        new = {n: _passing(home, n) for n, home in enumerate(homes) if not home.exists()}
        folders = [new.get(n, home) for n, home in enumerate(homes)]
        with ExitStack() as stack:
            devices = [
                stack.enter_context(self._open(folder, person, common))
                for folder, person in zip(folders, people, strict=True)
            ]
            for n in new if self.setting.terms else ():
                devices[n].owner.set(**self.setting.terms)
            for n, app in [(n, devices[n].install(self.bundles[0])) for n in new]:
                devices[n].record(app, people[n].events)
            for device in devices:
                device._home.tidy()  # opens its stores, and is then not due again in this visit
            results = list(map(self.errand, devices, people))
        if self.last:
            for path in [path for folder in folders for path in folder.iterdir()]:
                path.unlink()
        else:
            for n, folder in new.items():
                folder.rename(homes[n])
        return results

    def _open(self, folder: Path, person: Person, common: Machine) -> Device:
        seeds = _seeds(self.setting.seed, self.number, person.number)
        machine = replace(
            common,
            clock=SkippingClock(self.now),
            app_seed=lambda: int.from_bytes(next(seeds)[:4]),
            noise_key=seeds.__next__,
        )
        return Device(Home(folder, digest(self.setting.secret + b"%d" % person.number), machine))


def _passing(home: Path, place: int) -> Path:
    folder = home.with_name(f"passing-{_WORKER}-{place}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _make(trip: Trip[T], people: Sequence[Person]) -> Visit[T]:
    return trip.make(people, *_equipment(trip.setting.folder, trip.setting.isolation))


def _sweep(homes: list[Path]) -> None:
    for home in homes:
        shutil.rmtree(home, ignore_errors=True)


def _end_with(parent: int) -> None:
    """A killed run must leave no worker behind, to visit devices beside the run that resumes it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()


@functools.cache
def _equipment(folder: Path, isolation: Isolation) -> tuple[Sandbox, Shelf]:
    """One of each for a worker. The sandbox ends with the worker."""
    return Sandbox(RUNTIME, isolation, allow_unconfined=True), Shelf(folder / "shelf", shared=True)


def _seeds(seed: bytes, *place: Any) -> Iterator[bytes]:
    for call in itertools.count():
        yield digest(seed + repr((place, call)).encode())
