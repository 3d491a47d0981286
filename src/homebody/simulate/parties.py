"""The server, the enclave and two coordinators, as objects in this process."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from homebody.coordinator import Coordinator
from homebody.core import rounds
from homebody.core.attestation import Attester
from homebody.core.keys import derive
from homebody.enclave import Enclave, SimulatedPlatform
from homebody.server import Server

NoiseKeys = Callable[[bytes], bytes]  # by round id


class _UnsafeSeededEnclave(Enclave):
    """Draws its noise from a known seed, so anyone with the seed can subtract it."""

    def __init__(self, platform: Attester, seeded: NoiseKeys) -> None:
        super().__init__(platform)
        self._seeded = seeded

    def _noise_key(self, secret: bytes, request: rounds.ShareRequest) -> bytes:
        return self._seeded(request.round_id)


@contextmanager
def in_process(
    folder: Path, secret: bytes, now: Callable[[], float], seeded: NoiseKeys | None
) -> Iterator[tuple[Server, rounds.Trust]]:
    """Every party's key comes from `secret`, so that a world can be opened again."""
    platform = SimulatedPlatform(derive(secret, "platform"))
    enclave = _UnsafeSeededEnclave(platform, seeded) if seeded else Enclave(platform)
    with ExitStack() as stack:
        keepers = []
        for name in "coordinator-1", "coordinator-2":
            keeper = Coordinator(folder / f"{name}.db", derive(secret, name), platform.policy())
            keepers.append(stack.enter_context(closing(keeper)))
        quorum = rounds.Quorum(tuple(keeper.party for keeper in keepers), threshold=2)
        server = Server(folder / "server.db", enclave, keepers, now, durable=False)
        yield stack.enter_context(closing(server)), rounds.Trust(quorum, platform.policy())
