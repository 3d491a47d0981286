"""Publishes apps and moves rounds from keyed to open, closed and released.

Each step is saved before the next begins and can be repeated, so after a crash the same call
finishes the job.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from homebody.coordinator import Coordinator
from homebody.core import bundle, rounds, values
from homebody.core.errors import InputError, MachineError, Refused
from homebody.core.formats import decode, digest, encode
from homebody.core.keys import Signed
from homebody.enclave import Enclave
from homebody.server import releases
from homebody.server.storage import Round, State, Storage

T = TypeVar("T")

_UNAVAILABLE = (Refused, MachineError, OSError)


class Server:
    address = "in-process"

    def __init__(
        self,
        path: Path,
        enclave: Enclave,
        coordinators: Sequence[Coordinator],
        now: Callable[[], float] = time.time,
        durable: bool = True,
    ) -> None:
        self._storage = Storage(path, durable)
        self._enclave, self._coordinators, self._now = enclave, coordinators, now

    def publish(self, data: bytes) -> None:
        app, _ = bundle.unpack(data)
        self._storage.add_bundle(app.business, app.name, app.version, data)

    def start(self, descriptor: rounds.Descriptor, public: bytes) -> bytes:
        """Get the round a key and its coordinators' signatures, open it, and return its id."""
        if digest(public) != descriptor.public:
            raise InputError(
                "The descriptor names another public input. Give it this one's digest."
            )
        described = encode(descriptor)
        round_id, it = digest(described), descriptor
        if self._storage.round(round_id) is None:
            # Saved before any coordinator sees it, as they sign only one key for a round.
            key = self._enclave.make_key(described) if it.quorum else None
            draft = encode(rounds.Offer(key, (), public, b"" if key else described))
            state: State = "keyed" if key else "open"
            self._storage.add_round(
                Round(round_id, it.business, it.app, it.deadline, it.report_size, state, draft)
            )
        if (round_ := self._round(round_id)).state == "keyed":
            offer = decode(round_.offer, rounds.Offer)
            attested = offer.key
            assert attested  # only a round with a key is ever "keyed"
            signatures = tuple(self._ask(it.keepers, lambda each: each.endorse(attested)).values())
            signed = encode(msgspec.structs.replace(offer, endorsements=signatures))
            self._storage.advance(round_._replace(state="open", offer=signed), "keyed")
        return round_id

    def finish(self, round_id: bytes) -> bytes:
        """Close the round and return its release. An enclave's is signed."""
        self._storage.advance(self._round(round_id)._replace(state="closed"), "open")
        round_ = self._round(round_id)
        if round_.state == "keyed":
            raise Refused("round-not-open", "This round never opened. Start it first.")
        release = round_.release or self._release(round_)
        self._storage.advance(round_._replace(state="released", release=release), "closed")
        self._storage.delete_reports(round_id)
        for coordinator in self._coordinators if _descriptor(round_).quorum else ():
            with suppress(*_UNAVAILABLE):  # its pin still holds, and finishing again retries
                coordinator.forget(round_id, release)
        return release

    def released(self, round_id: bytes) -> values.Released:
        """Finish the round, and return its release in the app's units."""
        release = self.finish(round_id)
        return releases.read(_descriptor(self._round(round_id)), release)

    def bundle(self, business: bytes, app: str, installed: int) -> bytes | None:
        return self._storage.newest_bundle(business, app, installed)

    def offers(self, business: bytes, app: str) -> list[bytes]:
        return self._storage.offers(business, app, self._now())

    def upload(self, round_id: bytes, *reports: bytes) -> None:
        self._storage.add_reports(round_id, {digest(r): r for r in reports}, self._now())

    def close(self) -> None:
        self._storage.close()

    def _release(self, round_: Round) -> bytes:
        descriptor, attested = _descriptor(round_), decode(round_.offer, rounds.Offer).key
        if attested is None:
            return releases.estimate(descriptor, lambda: self._storage.arrivals(round_.id))
        key = decode(attested.claims, rounds.RoundKey)
        batch = rounds.Batch(self._storage.reports(round_.id, "id")).digest()
        request = self._enclave.request_shares(round_.id, batch)
        grants = self._ask(descriptor.keepers, lambda each: each.grant(request))
        reports = self._storage.reports(round_.id, "data")
        return self._enclave.release(key, batch, grants, reports, self._carried(descriptor))

    def _carried(self, descriptor: rounds.Descriptor) -> Iterator[bytes]:
        while descriptor.previous is not None:
            earlier = self._round(descriptor.previous)
            if earlier.release is None:
                raise Refused(
                    "broken-chain", "The previous round is not released. Finish it first."
                )
            yield decode(decode(earlier.release, Signed).body, rounds.Release).carry
            descriptor = _descriptor(earlier)

    def _ask(self, quorum: rounds.Quorum, question: Callable[[Coordinator], T]) -> dict[int, T]:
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

    def _round(self, round_id: bytes) -> Round:
        if (round_ := self._storage.round(round_id)) is None:
            raise Refused("unknown-round", "There is no such round. Start it first.")
        return round_


def _descriptor(round_: Round) -> rounds.Descriptor:
    offer = decode(round_.offer, rounds.Offer)
    data = decode(offer.key.claims, rounds.RoundKey).descriptor if offer.key else offer.descriptor
    return decode(data, rounds.Descriptor)
