"""Publishes apps and moves rounds from keyed to open, closed and released.

Each step is saved before the next begins and can be repeated, so after a crash the same call
finishes the job.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from homebody.core import rounds, values
from homebody.core.errors import HomebodyError, InputError, MachineError, Refused
from homebody.core.formats import decode, digest, encode
from homebody.core.keys import Signed
from homebody.core.trust import Quorum
from homebody.server import inbox, releases, splitting
from homebody.server.leaves import Leaves
from homebody.server.parties import Aggregator, Coordinator, Enclave
from homebody.server.roundbook import Round, State
from homebody.server.storage import Storage

T = TypeVar("T")

_UNAVAILABLE = (Refused, MachineError, OSError)


class Server:
    address = "in-process"

    def __init__(
        self,
        storage: Path | Storage,
        enclave: Enclave | None,
        coordinators: Sequence[Coordinator],
        now: Callable[[], float] = time.time,
        durable: bool = True,
        leaves: Leaves | None = None,
        aggregators: Sequence[Aggregator] = (),
    ) -> None:
        self.storage = storage if isinstance(storage, Storage) else Storage.at(storage, durable)
        self._rounds, self._inbox = self.storage.rounds, self.storage.inbox
        self._given_enclave, self._coordinators, self._now = enclave, coordinators, now
        self._aggregators = aggregators
        self.leaves = leaves  # without them, the enclave sums each batch alone
        self._unforgotten = dict[bytes, None]()  # in order of release

    @property
    def _enclave(self) -> Enclave:
        if self._given_enclave is None:
            raise Refused("no-enclave", "The server has no enclave. Add one, or use another seal.")
        return self._given_enclave

    def publish(self, data: bytes) -> None:
        self.storage.bundles.add(data)

    def start(self, descriptor: rounds.Descriptor, public: bytes) -> bytes:
        """Open the round and return its id. An enclave's round first gets a key and signatures."""
        if digest(public) != descriptor.public:
            raise InputError(
                "The descriptor names another public input. Give it this one's digest."
            )
        described = encode(descriptor)
        round_id, it = digest(described), descriptor
        if not self._rounds.has(round_id):
            splitting.confirmed(it, self._aggregators)  # before any device pays
            # Saved before any coordinator sees it, as they sign only one key for a round.
            key = self._enclave.make_key(described) if it.quorum else None
            draft = encode(rounds.Offer(key, (), public, b"" if key else described))
            state: State = "keyed" if key else "open"
            self._rounds.add(
                Round(round_id, it.business, it.app, it.deadline, it.report_size, state, draft)
            )
        if (round_ := self._rounds.get(round_id)).state == "keyed":
            offer = decode(round_.offer, rounds.Offer)
            attested = offer.key
            assert attested  # only a round with a key is ever "keyed"
            signatures = tuple(self._ask(it.keepers, lambda each: each.endorse(attested)).values())
            signed = encode(msgspec.structs.replace(offer, endorsements=signatures))
            self._rounds.move(round_id, "keyed", "open", signed)
        return round_id

    def finish(self, round_id: bytes) -> bytes:
        """Close the round and return its release. A sealed round's is signed."""
        self._rounds.move(round_id, "open", "closed")
        round_ = self._rounds.get(round_id)
        if round_.state in ("keyed", "cancelled"):
            raise Refused("round-not-open", "This round never opened, or was cancelled.")
        try:
            if round_.release is None:
                self._rounds.release(round_id, self._release(round_))
        except (HomebodyError, OSError):
            # Another server may have finished first, and deleted the reports and the shares.
            if self._rounds.status(round_id).state != "released":
                raise
        release = self._rounds.get(round_id).release  # the first saved, which had every report
        assert release is not None
        self._inbox.delete(round_id)
        if round_.descriptor.exit.seal != "local":
            self._unforgotten[round_id] = None
            self._delete_shares()
        return release

    def released(self, round_id: bytes) -> values.Released:
        """Finish the round, and return its release in the app's units."""
        release = self.finish(round_id)
        return releases.read(self._rounds.get(round_id).descriptor, release)

    def cancel(self, round_id: bytes) -> None:
        """Stop a round that is not closed yet, and delete its reports unread."""
        self._rounds.move(round_id, "keyed", "cancelled")
        self._rounds.move(round_id, "open", "cancelled")
        if self._rounds.has(round_id) and self._rounds.status(round_id).state == "cancelled":
            self._inbox.delete(round_id)

    def bundle(self, business: bytes, app: str, installed: int) -> bytes | None:
        versions = self.storage.bundles.versions(business, app)
        if versions and versions[0].version > installed:
            return self.storage.bundles.get(business, app, versions[0].version)
        return None

    def offers(self, business: bytes, app: str) -> list[bytes]:
        open_ids = self._rounds.open_ids(business, app, self._now())
        return [self._rounds.get(round_id).offer for round_id in open_ids]

    def upload(self, round_id: bytes, *reports: bytes) -> None:
        """A report that is there already counts as stored."""
        for reason in self._inbox.add(round_id, reports, self._now()):
            if reason and reason != "duplicate":
                raise inbox.refusal(reason)

    def close(self) -> None:
        self.storage.close()

    def _delete_shares(self) -> None:
        """A coordinator that is down keeps its pin, and is asked again after the next release."""
        for round_id in reversed(list(self._unforgotten)):
            reached = True
            for forget in self._forgetters(self._rounds.get(round_id)):
                try:
                    with suppress(Refused):  # it never signed this round
                        forget()
                except (MachineError, OSError):
                    reached = False
            if not reached:
                return  # no sense in waiting out the same outage for each round
            self._unforgotten.pop(round_id, None)

    def _forgetters(self, round_: Round) -> list[Callable[[], None]]:
        if round_.descriptor.aggregators:
            return [partial(each.drop_answer, round_.id) for each in self._aggregators]
        release = round_.release or b""
        return [partial(each.forget, round_.id, release) for each in self._coordinators]

    def _release(self, round_: Round) -> bytes:
        descriptor, attested = round_.descriptor, decode(round_.offer, rounds.Offer).key
        if descriptor.aggregators:
            sealed = self._inbox.read(round_.id, round_.report_size, "seq")
            return splitting.release(descriptor, self._aggregators, sealed)
        if attested is None:
            return releases.estimate(
                descriptor, lambda: self._inbox.read(round_.id, round_.report_size, "seq")
            )
        key = decode(attested.claims, rounds.RoundKey)
        batch = rounds.Batch(self._inbox.ids(round_.id)).digest()
        request = self._enclave.request_shares(round_.id, batch)
        grants = self._ask(descriptor.keepers, lambda each: each.grant(request))
        reports = self._inbox.read(round_.id, round_.report_size, "id")
        carried = self._carried(descriptor)
        if self.leaves is None:
            return self._enclave.release(key, batch, grants, reports, carried)
        ids = self._inbox.ids(round_.id)
        return self.leaves.release(self._enclave, key, batch, grants, ids, reports, carried)

    def _carried(self, descriptor: rounds.Descriptor) -> Iterator[bytes]:
        while descriptor.previous is not None:
            earlier = self._rounds.get(descriptor.previous)
            if earlier.release is None:
                raise Refused(
                    "broken-chain", "The previous round is not released. Finish it first."
                )
            yield decode(decode(earlier.release, Signed).body, rounds.Release).carry
            descriptor = earlier.descriptor

    def _ask(self, quorum: Quorum, question: Callable[[Coordinator], T]) -> dict[int, T]:
        """At least a quorum's answers, by place. The other coordinators may be down."""
        known = {each.party: each for each in self._coordinators}
        answers, failures = dict[int, T](), list[Exception]()
        for place, party in enumerate(quorum.coordinators):
            try:
                if party in known:
                    answers[place] = question(known[party])
            except _UNAVAILABLE as error:
                failures.append(error)
        if len(answers) >= quorum.threshold:
            return answers
        if failures:
            raise failures[0]
        raise Refused(
            "no-quorum", "The server knows too few of the round's coordinators. Add them."
        )
