"""A coordinator as a service.

The operator's token keeps strangers from filling its disk or pinning a round early. It is no part
of the privacy argument: `Coordinator` trusts no caller.
"""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Path, Request, Response
from starlette.concurrency import run_in_threadpool

from homebody.coordinator.keeper import Coordinator
from homebody.core.attestation import Attested
from homebody.core.errors import Refused
from homebody.core.formats import decode, encode
from homebody.web import server

MAX_KEY = 2**27  # it holds the descriptor, whose graph holds the task's constants
MAX_RELEASE = 2**30


def create_app(coordinator: Coordinator, *tokens: str) -> FastAPI:
    def ready() -> None:
        with suppress(Refused):  # takes the database's write lock, and changes nothing
            coordinator.forget(b"", b"")

    routes = APIRouter(prefix="/v1", dependencies=[Depends(server.require_token(*tokens))])

    @routes.post("/endorse")
    async def endorse(request: Request) -> Response:
        """Keep a share of an attested round key, and sign the round."""
        attested = decode(await server.body(request, MAX_KEY), Attested)
        return server.Binary(encode(await run_in_threadpool(coordinator.endorse, attested)))

    @routes.post("/grant")
    async def grant(request: Request) -> Response:
        """Pin a round's batch, and seal the share to the enclave that asks."""
        attested = decode(await request.body(), Attested)
        return server.Binary(await run_in_threadpool(coordinator.grant, attested))

    @routes.post("/forget/{round_id}", status_code=204)
    async def forget(
        round_id: Annotated[str, Path(pattern="^[0-9a-f]{64}$")], request: Request
    ) -> None:
        """Delete a round's share, given its signed release."""
        release = await server.body(request, MAX_RELEASE)
        await run_in_threadpool(coordinator.forget, bytes.fromhex(round_id), release)

    app = server.new_app("coordinator", ready)
    app.include_router(routes)
    return app
