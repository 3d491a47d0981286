"""The enclave as a service.

The operator's token keeps strangers from using up its time. It is no part of the privacy argument:
`Enclave` trusts no caller. A batch streams through, so memory does not grow with its size.
"""

import itertools

from anyio import from_thread
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.concurrency import run_in_threadpool

from homebody.core.formats import Bytes32, Message, decode, encode
from homebody.core.rounds import RoundKey
from homebody.enclave.workload import Enclave
from homebody.web import frames, server

MAX_DESCRIPTOR = 2**26
_MAX_ITEM = 2**29  # more than a report or a carried sum of the largest layout
_MAX_BATCH = 2**62


class SharesCall(Message, frozen=True):
    FORMAT = "shares-call/1"
    round_id: Bytes32
    batch: Bytes32


class ReleaseCall(Message, frozen=True):
    """The first of a release's three sequences. The reports follow, then the carried sums."""

    FORMAT = "release-call/1"
    key: RoundKey
    batch: Bytes32
    grants: tuple[tuple[int, bytes], ...]  # by coordinator's place


def create_app(enclave: Enclave, *tokens: str) -> FastAPI:
    routes = APIRouter(prefix="/v1", dependencies=[Depends(server.require_token(*tokens))])

    @routes.post("/make-key")
    async def make_key(request: Request) -> Response:
        """Make an attested key for a round's descriptor."""
        descriptor = await server.body(request, MAX_DESCRIPTOR)
        return server.Binary(encode(await run_in_threadpool(enclave.make_key, descriptor)))

    @routes.post("/request-shares")
    async def request_shares(request: Request) -> Response:
        """Ask, with evidence, for the shares that open one batch."""
        call = decode(await request.body(), SharesCall)
        attested = await run_in_threadpool(enclave.request_shares, call.round_id, call.batch)
        return server.Binary(encode(attested))

    @routes.post("/release")
    async def release(request: Request) -> Response:
        """Open, sum and noise a batch."""
        pieces = server.stream(request, _MAX_BATCH)

        async def more() -> bytes:
            return await anext(pieces, b"")

        body = frames.Reader(lambda: from_thread.run(more))
        return server.Binary(await run_in_threadpool(_release, enclave, body))

    app = server.new_app("enclave", lambda: None)  # it stores nothing and calls nobody
    app.include_router(routes)
    return app


def _release(enclave: Enclave, body: frames.Reader) -> bytes:
    call = decode(b"".join(itertools.islice(body.sequence(2 * MAX_DESCRIPTOR), 2)), ReleaseCall)
    reports, carried = body.sequence(_MAX_ITEM), body.sequence(_MAX_ITEM)
    return enclave.release(call.key, call.batch, dict(call.grants), reports, carried)
