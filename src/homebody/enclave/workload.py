"""The only code that sees several users' reports.

Guarantees: a round's secret leaves only as shares sealed to its coordinators. It is rebuilt only
from shares granted for one batch, and all that comes out is that batch's sum plus the descriptor's
noise. The same batch gives the same bytes. The enclave stores nothing, so it can't be rolled back.
The caller, who is not trusted, owes nothing.
"""

import os
from collections.abc import Iterable, Mapping

from Crypto.Protocol.SecretSharing import Shamir

from homebody.core import noise, policy, rounds
from homebody.core.attestation import Attested, Attester
from homebody.core.errors import Refused
from homebody.core.formats import Message, decode, digest, encode
from homebody.core.keys import Opener, Signer, derive, seal
from homebody.enclave import chain, sums


class Enclave:
    def __init__(self, platform: Attester) -> None:
        self._platform = platform
        self._inbox = Opener(os.urandom(32))

    def make_key(self, descriptor: bytes) -> Attested:
        it, round_id, secret = _cleared(descriptor), digest(descriptor), os.urandom(32)
        shares = _split(secret, it.keepers, rounds.deposit_info(round_id))
        # Shared apart, so that the round's own secret can be deleted before the next round.
        link = (
            _split(chain.link_key(secret), it.keepers, rounds.carry_info(round_id))
            if it.carries
            else ()
        )
        keys = Opener(secret).public, Signer(secret).public
        return self._attest(rounds.RoundKey(descriptor, *keys, shares, link))

    def request_shares(self, round_id: bytes, batch: bytes) -> Attested:
        return self._attest(rounds.ShareRequest(round_id, batch, self._inbox.public))

    def release(
        self,
        key: rounds.RoundKey,
        batch: bytes,
        grants: Mapping[int, bytes],
        reports: Iterable[bytes],
        carried: Iterable[bytes] = (),
    ) -> bytes:
        """Sum `reports`, given in order of their digests. `grants` is by coordinator's place, and
        `carried` has what the chain's earlier rounds carried, newest first."""
        descriptor = _cleared(key.descriptor)
        request = rounds.ShareRequest(key.round_id, batch, self._inbox.public)
        secret, link = self._rebuild(key, descriptor.keepers, request, grants)
        total = sums.add_up(Opener(secret), request, descriptor.exit, reports)
        mixed, carry = chain.mix(descriptor, secret, link, total.cells, iter(carried))
        stream = noise.Stream(self._noise_key(secret, request))
        keys, cells = sums.add_noise(total._replace(cells=mixed), descriptor.exit, stream)
        kind = self._platform.attest(batch).kind
        release = rounds.Release(
            key.round_id, batch, total.reports, total.rejected, kind, cells, keys, carry
        )
        return encode(Signer(secret).sign(release))

    def _rebuild(
        self,
        key: rounds.RoundKey,
        quorum: rounds.Quorum,
        request: rounds.ShareRequest,
        grants: Mapping[int, bytes],
    ) -> tuple[bytes, bytes]:
        """The round's secret, and in a chain the previous round's link key."""
        places = [place for place in range(len(quorum.coordinators)) if place in grants]
        if len(places) < quorum.threshold:
            raise Refused("no-quorum", f"The key needs {quorum.threshold} coordinators' shares.")
        info = rounds.grant_info(request)
        shares = [(n + 1, self._inbox.open(grants[n], info)) for n in places[: quorum.threshold]]
        # Bad shares give a wrong secret without any error, so check the public half.
        if (sizes := {len(share) for _, share in shares}) in ({32}, {64}):
            secret = Shamir.combine([(n, share[:32]) for n, share in shares])
            if Opener(secret).public == key.sealing:
                links = [(n, share[32:]) for n, share in shares]
                return secret, Shamir.combine(links) if sizes == {64} else b""
        raise Refused(
            "bad-share", "The shares don't make this round's key. Check the coordinators."
        )

    def _noise_key(self, secret: bytes, request: rounds.ShareRequest) -> bytes:
        return derive(secret, "noise", request.round_id + request.batch)

    def _attest(self, message: Message) -> Attested:
        claims = encode(message)
        return Attested(claims, self._platform.attest(digest(claims)))


def _split(secret: bytes, quorum: rounds.Quorum, info: bytes) -> tuple[bytes, ...]:
    shares = Shamir.split(quorum.threshold, len(quorum.coordinators), secret)
    pairs = zip(shares, quorum.coordinators, strict=True)
    return tuple(seal(share, party.sealing, info) for (_, share), party in pairs)


def _cleared(data: bytes) -> rounds.Descriptor:
    """The descriptor, if the checker, which decoding runs, and the policy engine accept it."""
    it = decode(data, rounds.Descriptor)
    acts = (
        policy.Act("aggregate", "read", "report", it.task),
        policy.Act("aggregate", "run", "code", "sum"),
        policy.Act("aggregate", "write", "release", it.task, private=it.exit.sigma > 0),
    )
    situation = policy.Situation(policy.Business(it.business.hex()), it.app, it.graph.purpose)
    policy.require(policy.decide(situation, acts))
    return it
