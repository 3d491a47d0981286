"""A device's side of the round protocol.

Guarantees: the device verifies a round, then pays, and only then runs business code. A round that
was paid for gets exactly one report, of the descriptor's size, at a time fixed before any business
code ran. Whatever goes wrong in between becomes a zero report, with no outward sign.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from homebody.core import bounding, policy, rounds
from homebody.core.bundle import App
from homebody.core.errors import MachineError, Refused
from homebody.core.keys import seal
from homebody.core.manifest import Task
from homebody.device import clearance, runner
from homebody.device.home import Home
from homebody.device.ledger import Booking, Parcel
from homebody.device.machine import Link

MAX_OFFERS = 64  # per app and sync
MAX_REPORT = 64 * 2**20
_START = 2.0  # seconds to start the sandbox
MARGIN = 0.5  # seconds to stop the sandbox and store a report
_BOUNDING_RATE = 5e6  # bytes of hostile output a second: several times slower than measured


@dataclass
class Synced:
    """What one sync did. None of it depends on the user's data."""

    updated: list[str] = field(default_factory=list)
    uploads: int = 0
    refused: list[Refused] = field(default_factory=list)


class _Job(NamedTuple):
    round: rounds.VerifiedRound
    task: Task
    cleared: clearance.Clearance


@dataclass
class Exchange:
    home: Home
    link: Link
    trust: rounds.Trust | None
    outcome: Synced

    def run(self, apps: list[App]) -> None:
        home = self.home
        # All fetching comes first, and all sending after the last slot, so no request's time can
        # show how long business code took.
        jobs = [job for app in apps for job in self._jobs(app)]
        send_at = home.now() + _START + sum(_slot(job.task) for job in jobs)
        if paid := [job for job in jobs if self._pay(job, send_at)]:
            home.db.settle()  # losing the write-ahead log must not give budget back
        by_name = {app.name: app for app in apps}
        waiting = sorted(home.ledger.waiting(by_name, home.now()))
        for job in paid:
            self._prepare(job)
        for moment, round_id in waiting:
            # A report left from an earlier sync waits too, or its time would show this one's.
            home.machine.clock.wait_until(max(moment, send_at) if paid else moment)
            if parcel := self._parcel(round_id):
                self._deliver(by_name[parcel.app], round_id, parcel)

    def _jobs(self, app: App) -> list[_Job]:
        jobs = []
        for offer in self.link.offers(app.business, app.name)[:MAX_OFFERS]:
            try:
                if self.trust is None:
                    raise Refused("no-trust", "This device joins no round. Give it a trust file.")
                round_ = rounds.verify_offer(offer, self.trust)
                if not self.home.ledger.has_paid(round_.id):
                    task = _declared(app, round_.descriptor)
                    cleared = clearance.clear(self.home, app, "task", round_.descriptor.task)
                    jobs.append(_Job(round_, task, cleared))
            except Refused as refusal:
                self._refuse(app, refusal)
        return jobs

    def _pay(self, job: _Job, send_at: float) -> bool:
        home, cleared, it = self.home, job.cleared, job.round.descriptor
        quotas, caps = cleared.terms.quotas, cleared.terms.caps.in_units()
        booking = Booking(job.round, job.task.purpose, job.task.seconds, send_at)
        try:
            cleared.require_start()
            if it.deadline < send_at:
                raise Refused("round-closed", "The round closes too soon. Wait for the next.")
            try:
                home.machine.check_can_run(cleared.app)
            except MachineError as error:
                raise Refused("cannot-run", str(error)) from error
            if job.task.seconds > quotas.call_seconds:
                raise Refused("quota", f"A task may ask for {quotas.call_seconds:g} s at most.")
            with home.db.transaction():
                if not home.ledger.pay(booking, caps, quotas.daily_seconds, home.now()):
                    return False
                home.log(
                    "pay", cleared.app, detail=it.task, decisions=cleared.decisions, cost=it.cost
                )
        except Refused as refusal:
            self._refuse(cleared.app, refusal, cleared.decisions)
            return False
        return True

    def _prepare(self, job: _Job) -> None:
        round_ = job.round
        try:
            bounded = runner.contribute(
                self.home, job.cleared, round_.descriptor.task, round_.public
            )
        except Exception as error:  # any failure may depend on the user's data, so none may show
            self.home.machine.on_zero_report(error)
            bounded = bounding.zero(round_.descriptor.layout)
        self.home.ledger.fill(round_.id, rounds.seal_report(round_, bounded))

    def _parcel(self, round_id: bytes) -> Parcel | None:
        """None if another process delivered it."""
        parcel = self.home.ledger.parcel(round_id)
        if parcel and parcel.report is None:  # the process that paid has died, or is late
            zeros = seal(bytes(parcel.size), parcel.key, rounds.report_info(round_id))
            self.home.ledger.fill(round_id, zeros)
            return self.home.ledger.parcel(round_id)
        return parcel

    def _deliver(self, app: App, round_id: bytes, parcel: Parcel) -> None:
        home, report = self.home, parcel.report or b""
        # Asked again, as the owner may have withdrawn consent since the round was paid for.
        act = policy.Act("upload", "write", "report", private=True)
        decisions = clearance.ask(home, app, parcel.purpose, act)
        try:
            policy.require(decisions)
            # Logged first, so that nothing leaves without a record. A retry is logged again.
            details = {"detail": round_id.hex(), "cost": parcel.cost, "size": len(report)}
            home.log("upload", app, decisions=decisions, **details)
            self.link.upload(round_id, report)
            self.outcome.uploads += 1
        except Refused as refusal:
            self._refuse(app, refusal, decisions)
        home.ledger.delivered(round_id)

    def _refuse(self, app: App, why: Refused, decisions: tuple[policy.Decision, ...] = ()) -> None:
        self.outcome.refused.append(why)
        self.home.log("refuse", app, detail=why.reason, decisions=decisions)


def _declared(app: App, it: rounds.Descriptor) -> Task:
    task = app.head.manifest.tasks.get(it.task)
    if (it.business, it.app) != (app.business, app.name) or task is None:
        raise Refused("unknown-task", f"The installed {app.name} has no such task. Update it.")
    if (it.layout, it.sigma) != (task.layout, task.sigma):
        raise Refused("undeclared", "The round's bound or noise is not what the app declared.")
    if it.report_size > MAX_REPORT:
        raise Refused(
            "too-large", f"A report can have {MAX_REPORT >> 20} MiB. Use a sparse layout."
        )
    return task


def _slot(task: Task) -> float:
    """The time set aside for a round, from public facts alone."""
    return task.seconds + MARGIN + runner.output_limit(task.layout) / _BOUNDING_RATE
