"""Takes requests and events at once, and does the work afterwards, in order for each app.

Guarantees: no method waits for business code, or returns or raises anything that depends on the
user's data or settings, except `result` and `use`. The caller owes those to the viewer alone.
A result that may no longer be shown leaves memory at the next sweep, as does an erased store's key.
"""

import hmac
import logging
import secrets
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlencode

from homebody.core.bundle import App
from homebody.core.calls import Event
from homebody.device import markup, serving
from homebody.device.home import Home
from homebody.device.service.inbox import Inbox

LIFE = 600  # seconds for which a handle shows its result
MOST_HANDLES = 100  # for one account. Another one ends the oldest.
SWEEP = 2.0  # seconds
_MOST_ITEM = 2048

_log = logging.getLogger("homebody")


@dataclass
class Ticket:
    """What a handle stands for. Times are by the monotonic clock."""

    handle: str
    app: App
    mark: int  # the audit trail's size when the request came
    due: float
    expires: float
    html: str = field(default="", repr=False)
    unused: dict[str, Event] = field(default_factory=dict, repr=False)  # by token


class Desk:
    def __init__(self, home: Home, stack: ExitStack) -> None:
        self._home, self.front = home, stack.enter_context(closing(home.twin()))
        self._inbox, self._secret = Inbox(home, self.front, stack), home.secret("handles")
        self._lock = threading.Lock()
        self._tickets: dict[str, Ticket] = {}
        self._handles = defaultdict[int, deque[str]](deque)
        self._workers: dict[str, ThreadPoolExecutor] = {}
        self._stopping = threading.Event()
        self._sweeper = threading.Thread(target=self._keep_sweeping, name="sweep", daemon=True)
        self._sweeper.start()
        stack.callback(self._finish)
        for seq, name in self._inbox.waiting():
            self._later(name, self._inbox.deliver, name, seq)

    def record(self, app: App, events: Sequence[Event], tell: bool = False) -> None:
        self._later(app.name, self._inbox.deliver, app.name, self._inbox.put(app, events, tell))

    def request(self, account: int, app: App, params: object, task: str) -> str:
        serving.check_request(app, params, task)
        handle, now = self._handle(secrets.token_hex(16), app), time.monotonic()
        due = now + app.head.manifest.seconds
        ticket = Ticket(handle, app, self.front.audit.size(), due, due + LIFE)
        with self._lock:
            self._tickets[handle] = ticket
            (held := self._handles[account]).append(handle)
            while len(held) > MOST_HANDLES or self._tickets[held[0]].expires < now:
                del self._tickets[held.popleft()]
        self._later(app.name, self._run, ticket, params, task)
        return handle

    def ticket(self, handle: str) -> Ticket | None:
        found = self._tickets.get(handle)
        return found if found and time.monotonic() < found.expires else None

    def app_of(self, handle: str) -> App | None:
        """It works after the handle has expired, and after a restart."""
        for app in self.front.registry.apps():
            if hmac.compare_digest(self._handle(handle[:32], app).encode(), handle.encode()):
                return app
        return None

    def result(self, ticket: Ticket) -> str:
        """Empty if there is none yet, or if the owner has changed anything since the request."""
        return "" if self._inbox.changes.any_since(ticket.mark) else ticket.html

    def use(self, ticket: Ticket, token: str) -> None:
        """Record what the token stands for, once."""
        event = ticket.unused.pop(token, None)
        if event and ticket.app.head.manifest.reads.events and self.result(ticket):
            self.record(ticket.app, [event], tell=True)

    def _handle(self, nonce: str, app: App) -> str:
        """Keyed, so that a page can't make one up to see whether an app is installed."""
        tag = hmac.new(self._secret, f"handle/1 {app.name} {nonce}".encode(), "sha256")
        return nonce + tag.hexdigest()[:32]

    def _run(self, ticket: Ticket, params: object, task: str) -> None:
        if time.monotonic() > ticket.due:  # so a queue can't grow for longer than the deadline
            return
        if self._inbox.changes.any_since(ticket.mark):  # its record would outlive an erase
            return
        result = serving.request(self._home, ticket.app, params, task, ticket.handle)

        def single_use(link: str, item: str) -> str:
            token = secrets.token_hex(8)
            ticket.unused[token] = Event(item[:_MOST_ITEM], "click", request=ticket.handle)
            return f"/frame/{ticket.handle}/{token}?{urlencode({'to': link})}"

        if not result.error:
            ticket.unused["view"] = Event(kind="view", request=ticket.handle)
            ticket.html = markup.relink(result.html, single_use)

    def _later(self, name: str, work: Callable[..., None], *arguments: object) -> None:
        def guarded() -> None:
            with _logged(f"Work for {name}"):
                work(*arguments)
                self._home.tidy()

        with self._lock:
            self._workers.setdefault(name, ThreadPoolExecutor(1)).submit(guarded)

    def _keep_sweeping(self) -> None:
        while not self._stopping.wait(SWEEP):
            with _logged("Clearing old results"):
                self._sweep()

    def _sweep(self) -> None:
        """The owner may erase in another process, which can't reach this one's memory."""
        with self._lock:
            tickets = list(self._tickets.values())
        for ticket in tickets:
            if ticket.expires < time.monotonic() or self._inbox.changes.any_since(ticket.mark):
                ticket.html, ticket.unused = "", {}
        self._home.forget_erased()

    def _finish(self) -> None:
        self._stopping.set()
        self._sweeper.join()
        for worker in self._workers.values():
            worker.shutdown()


@contextmanager
def _logged(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # only its kind, as a message may quote the user's data
        _log.error("%s failed with %s.", what, type(error).__name__)
