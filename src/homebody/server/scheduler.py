"""Moves businesses' tasks along with nobody watching: opens rounds, closes them, and publishes."""

import functools
import logging
import secrets
import threading
import time
from collections import Counter

from msgspec.structs import replace

from homebody.core import bundle, checker, rounds
from homebody.core.errors import HomebodyError, InputError, MachineError, Refused
from homebody.core.formats import digest, encode
from homebody.core.graph import Output
from homebody.core.trust import Trust
from homebody.sandbox import AppFailure, Program, Sandbox
from homebody.server.jobs import Job
from homebody.server.service import Server
from homebody.server.tasks import TaskRun, Waiting

_DAY = 86_400
_POLL, _RETRY = 0.2, 1.0  # seconds
_TRIES = 5  # a refusal can pass, as when an enclave restarts, but most never do

_log = logging.getLogger("homebody")


class Scheduler:
    def __init__(self, server: Server, trust: Trust, sandbox: Sandbox) -> None:
        self._server, self._storage = server, server.storage
        self._trust, self._sandbox = trust, sandbox
        self._opened = functools.lru_cache(maxsize=8)(self._open)
        self._refusals = Counter[str]()  # in a row, by task

    def create(
        self,
        business: bytes,
        app: str,
        task: str,
        *,
        instance: str | None = None,
        round_seconds: int = _DAY,
        enough: int | None = None,
        again_days: float | None = None,
    ) -> Job:
        version, name, now = (
            self._storage.bundles.newest(business, app),
            secrets.token_hex(8),
            time.time(),
        )
        tasks = self._opened(business, app, version)[0].head.manifest.tasks
        if task not in tasks:
            raise InputError(f"{app} has no task {task!r} (tasks: {', '.join(tasks) or 'none'}).")
        exits = checker.check(tasks[task]).exits.values()
        if all(each.to_host for each in exits):
            raise InputError(f"{task} sends nothing to the server, so there is nothing to run.")
        for each in exits:
            self._trust.parties(each.seal)  # refuses a seal that this deployment lacks
        if any(isinstance(step, Output) and step.to == "content" for step in tasks[task].steps):
            self._storage.accounts.signer(business)  # refused now, before any budget is spent
        settings = (instance or f"{task}-{name[:8]}", round_seconds, enough, again_days)
        job = Job(name, business, app, version, task, *settings, created=now, due=now)
        self._storage.jobs.add(job)
        return job

    def pause(self, job: Job) -> None:
        self._move(job, ("running",), state="paused", status="Paused.")

    def resume(self, job: Job) -> None:
        self._move(job, ("paused", "failed"), state="running", status="Resuming.", due=time.time())

    def cancel(self, job: Job) -> None:
        self._move(job, ("running", "paused", "failed"), state="cancelled", status="Cancelled.")
        if round_id := self._storage.jobs.get(job.business, job.id).round:
            self._server.cancel(round_id)

    def close_round(self, job: Job) -> None:
        """End the open round now, and release the reports that it has."""
        if job.state != "running" or job.round is None:
            raise Refused("wrong-state", "The task is collecting no reports. See its status.")
        self._storage.rounds.move(job.round, "open", "closed")

    def run_of(self, job: Job) -> TaskRun:
        app, program = self._opened(job.business, job.app, job.version)
        graph, notebook = app.head.manifest.tasks[job.task], self._storage.jobs.notebook(job)
        return TaskRun(
            job.task, graph, program, self._sandbox, notebook, lambda: secrets.randbits(32)
        )

    def work(self, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                busy = self.step()
            except Exception:  # one bad task or outage must not end all the others
                _log.exception("The scheduler failed, and will try again.")
                busy = False
            if not busy:
                stop.wait(_POLL)

    def step(self) -> bool:
        """Advance one task that is due, if there is one."""
        if (job := self._storage.jobs.claim(time.time())) is None:
            return False
        update = functools.partial(self._storage.jobs.update, job)
        try:
            self._advance(job)
        except AppFailure as failure:  # post-processing sees no user data, so this may be shown
            update(state="failed", status=f"{failure}\n{failure.detail}".replace("\0", ""))
        except (OSError, MachineError) as error:
            update(status=f"Delayed, and will retry: {error}", due=time.time() + _RETRY)
        except InputError as error:
            update(state="failed", status=str(error))
        except Exception as error:
            cause = str(error)
            if not isinstance(error, HomebodyError):
                _log.exception("A task met a fault.")
                cause = "This is a fault in Homebody. Tell the operator."
            self._refusals[job.id] += 1
            if self._refusals[job.id] < _TRIES:
                update(status=f"Delayed, and will retry: {cause}", due=time.time() + _RETRY)
                return True
            update(state="failed", status=f"{cause} Then resume the task.")
        self._refusals.pop(job.id, None)
        return True

    def _advance(self, job: Job) -> None:
        run, jobs, now = self.run_of(job), self._storage.jobs, time.time()
        opens = job.created + job.number * (run.graph.every_days or 0) * _DAY
        if now < opens:
            jobs.update(job, due=opens, round=None, status="Waiting for its next time.")
            return
        while waiting := run.advance(job.number):
            if not self._round_is_done(job, run, waiting):
                return
        self._publish(job, run)
        done = job.number + 1 == run.graph.repeats
        state, status = ("done", "Done.") if done else ("running", "Starting the next repeat.")
        with self._storage.sql.transaction():
            if jobs.update(
                job, number=job.number + 1, state=state, status=status, due=now, round=None
            ):
                run.forget(job.number)
                if done and job.again_days:
                    jobs.add(self._successor(job, job.again_days))

    def _round_is_done(self, job: Job, run: TaskRun, waiting: Waiting) -> bool:
        if waiting.exit.work.published:
            self._publish(job, run)
        make = functools.partial(self._describe, job, run, waiting)
        descriptor = run.describe(job.number, waiting.exit.name, make)
        round_id = digest(encode(descriptor))
        if job.round != round_id and not self._storage.jobs.update(job, round=round_id):
            return False  # paused or cancelled meanwhile
        book = self._storage.rounds
        if not book.has(round_id) or book.status(round_id).state == "keyed":
            if time.time() > descriptor.deadline:
                self._discard(job, run, waiting, round_id)
                return False
            self._server.start(descriptor, waiting.public)
            if self._storage.jobs.get(job.business, job.id).state == "cancelled":
                self._server.cancel(round_id)  # it did not exist yet when the task was cancelled
                return False
        state, now = book.status(round_id), time.time()
        # Past a split round's cohort, a device would pay for a report that is left out.
        limits = job.enough, waiting.exit.ring.cohort if waiting.exit.ring else None
        full = any(state.accepted >= most for most in limits if most)
        if state.state == "open" and now <= state.deadline and not full:
            status = f"Collecting reports for {waiting.exit.name}: {state.accepted:,} so far."
            self._storage.jobs.update(job, status=status, due=now + _POLL * 2)
            return False
        run.accept(job.number, waiting.exit.name, self._server.released(round_id))
        return True

    def _discard(self, job: Job, run: TaskRun, waiting: Waiting, round_id: bytes) -> None:
        """An outage outlasted a round that never opened. A new one gives devices their time."""
        book, step = self._storage.rounds, waiting.exit.name
        with self._storage.sql.transaction():
            book.move(round_id, "keyed", "cancelled")
            unseen = not book.has(round_id) or book.status(round_id).state == "cancelled"
            current = run.round_ids(job.number).get(step) == round_id
            if self._storage.jobs.update(job, due=time.time()) and unseen and current:
                run.discard(job.number, step)

    def _describe(
        self, job: Job, run: TaskRun, waiting: Waiting, previous: bytes | None
    ) -> rounds.Descriptor:
        now, turns = int(time.time()), run.graph.repeats // run.graph.joins
        quorum, aggregators = self._trust.parties(waiting.exit.seal)
        return rounds.Descriptor(
            *(job.business, job.app, job.task, run.graph, waiting.exit.name, job.instance),
            *(job.number, 1, now, now + job.round_seconds, digest(waiting.public)),
            quorum=quorum,
            turn=(job.number % turns, turns),
            previous=previous,
            aggregators=aggregators,
        )

    def _publish(self, job: Job, run: TaskRun) -> None:
        if not (content := run.content(job.number)):
            return
        bundles = self._storage.bundles
        newest = bundles.versions(job.business, job.app)[0]
        # Read after the version, so that a slow scheduler can't put an old model over a newer one.
        now = self._storage.jobs.get(job.business, job.id)
        if (now.state, now.number) != (job.state, job.number):
            return
        app, program = self._opened(job.business, job.app, newest.version)
        if (files := {**program.files, **content}) != program.files:
            manifest = replace(app.head.manifest, version=app.version + 1)
            data = bundle.pack(manifest, files, self._storage.accounts.signer(job.business))
            # A staged version's code must not reach everyone by way of a new model.
            bundles.add(data, newest.rollout, increment=True)

    def _successor(self, job: Job, days: float) -> Job:
        name, start = digest(job.id.encode())[:8].hex(), job.created + days * _DAY
        version = self._storage.bundles.newest(job.business, job.app)
        if job.task not in self._opened(job.business, job.app, version)[0].head.manifest.tasks:
            version = job.version
        settings = (f"{job.task}-{name[:8]}", job.round_seconds, job.enough, days)
        return Job(name, job.business, job.app, version, job.task, *settings, start, start)

    def _move(self, job: Job, allowed: tuple[str, ...], **changes: object) -> None:
        with self._storage.sql.transaction():
            job = self._storage.jobs.get(job.business, job.id)
            if job.state not in (*allowed, changes["state"]):
                raise Refused("wrong-state", f"The task is {job.state}, so that is not possible.")
            self._storage.jobs.update(job, **changes)

    def _open(self, business: bytes, name: str, version: int) -> tuple[bundle.App, Program]:
        app, payload = bundle.unpack(self._storage.bundles.get(business, name, version))
        libraries = frozenset(app.head.manifest.libraries)
        return app, Program(bundle.read_files(app, payload), digest(app.signed).hex(), libraries)
