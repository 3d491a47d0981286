"""A device's side of the round protocol.

Guarantees: the device verifies a round, then pays, and only then runs business code. A round that
was paid for gets exactly one report, of the descriptor's size, at a time fixed before any business
code ran. Whatever goes wrong in between becomes a zero report, with no outward sign.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from homebody.core import bounding, rounds
from homebody.core.budget import Caps
from homebody.core.bundle import App
from homebody.core.errors import Refused
from homebody.core.keys import seal
from homebody.device.ledger import Ledger
from homebody.device.machine import Link, Machine
from homebody.device.runner import output_limit

MAX_OFFERS = 64  # per app and sync
MAX_REPORT = 64 * 2**20
_START = 2.0  # seconds to start the sandbox
_MARGIN = 0.5  # seconds to stop the sandbox and store a report
_BOUNDING_RATE = 5e6  # bytes of hostile output a second: several times slower than measured


@dataclass
class Synced:
    """What one sync did. None of it depends on the user's data."""

    updated: list[str] = field(default_factory=list)
    uploads: int = 0
    refused: list[Refused] = field(default_factory=list)


@dataclass
class Exchange:
    link: Link
    ledger: Ledger
    machine: Machine
    trust: rounds.Trust
    caps: Caps
    contribute: Callable[[App, rounds.VerifiedRound], bytes]
    outcome: Synced

    def run(self, apps: list[App]) -> None:
        # All fetching comes first, and all sending after the last slot, so no request's time can
        # show how long business code took.
        offered = [(app, round_) for app in apps for round_ in self._verified(app)]
        send_at = self.machine.clock.now() + _START + sum(_slot(*each) for each in offered)
        for app, _ in offered:
            self.machine.check_can_run(app)  # if not, refuse now, unpaid
        paid = [(app, round_) for app, round_ in offered if self._pay(round_, send_at)]
        for app, round_ in paid:
            self._prepare(app, round_)
        waiting = self.ledger.waiting([app.name for app in apps], self.machine.clock.now())
        for moment, round_id in sorted(waiting):
            self.machine.clock.wait_until(moment)
            self._deliver(round_id)

    def _verified(self, app: App) -> list[rounds.VerifiedRound]:
        found = []
        for offer in self.link.offers(app.business, app.name)[:MAX_OFFERS]:
            try:
                round_ = rounds.verify_offer(offer, self.trust)
                if not self.ledger.has_paid(round_.id):
                    found.append(_admit(app, round_, self.machine.clock.now()))
            except Refused as refusal:
                self.outcome.refused.append(refusal)
        return found

    def _pay(self, round_: rounds.VerifiedRound, send_at: float) -> bool:
        try:
            return self.ledger.pay(round_, self.caps, self.machine.clock.now(), send_at)
        except Refused as refusal:
            self.outcome.refused.append(refusal)
            return False

    def _prepare(self, app: App, round_: rounds.VerifiedRound) -> None:
        try:
            bounded = self.contribute(app, round_)
        except Exception as error:  # any failure may depend on the user's data, so none may show
            self.machine.on_zero_report(error)
            bounded = bounding.zero(round_.descriptor.layout)
        self.ledger.fill(round_.id, rounds.seal_report(round_, bounded))

    def _deliver(self, round_id: bytes) -> None:
        parcel = self.ledger.parcel(round_id)
        if parcel is None:  # another process delivered it
            return
        if parcel.report is None:  # the process that paid has died, or is late
            info = rounds.report_info(round_id)
            self.ledger.fill(round_id, seal(bytes(parcel.size), parcel.key, info))
            self._deliver(round_id)
            return
        try:
            self.link.upload(round_id, parcel.report)
            self.outcome.uploads += 1
        except Refused as refusal:
            self.outcome.refused.append(refusal)
        self.ledger.delivered(round_id)


def _admit(app: App, round_: rounds.VerifiedRound, now: float) -> rounds.VerifiedRound:
    it = round_.descriptor
    if (it.business, it.app) != (app.business, app.name) or it.task not in app.head.manifest.tasks:
        raise Refused("unknown-task", f"The installed {app.name} has no such task. Update it.")
    if it.report_size > MAX_REPORT:
        raise Refused(
            "too-large", f"A report can have {MAX_REPORT >> 20} MiB. Use a sparse layout."
        )
    if it.deadline < now + _START + _slot(app, round_):
        raise Refused("round-closed", "The round closes too soon to join. Wait for the next.")
    return round_


def _slot(app: App, round_: rounds.VerifiedRound) -> float:
    """The time set aside for a round, from public facts alone."""
    task = app.head.manifest.tasks[round_.descriptor.task]
    return task.seconds + _MARGIN + output_limit(round_.descriptor.layout) / _BOUNDING_RATE
