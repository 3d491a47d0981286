"""A device: one user's stores and ledger, and the flows that run over them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from homebody.core import bundle
from homebody.core.budget import Caps
from homebody.core.calls import Event
from homebody.core.errors import Refused
from homebody.core.rounds import Trust, VerifiedRound
from homebody.device import ledger, registry, store
from homebody.device.database import Database
from homebody.device.exchange import Exchange, Synced
from homebody.device.machine import Link, Machine
from homebody.device.runner import Run


class Device:
    def __init__(self, home: Path, key: bytes, machine: Machine, caps: Caps | None = None) -> None:
        self._machine, self._caps = machine, caps or Caps()
        self._home = home
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        # These appear only after the ledger, and the shelf is never removed. Beside them, an
        # absent ledger was lost, and starting a new one would refill every budget.
        used = any(path.suffix == ".store" or path.name == "shelf" for path in home.iterdir())
        schema = () if used else (*ledger.SCHEMA, *registry.SCHEMA)
        self._db = Database(home / "ledger.db", key, schema, machine.durable)
        self.ledger = ledger.Ledger(self._db)
        self._registry = registry.Registry(self._db)
        self._stores: dict[bytes, store.Store] = {}

    def install(self, data: bytes) -> str:
        """Install or update an app from its bundle, and return its name."""
        app, payload = bundle.unpack(data)
        with self._db.transaction():
            self._registry.install(app)
            self._machine.shelf.put(app, payload)
        return app.name

    def record(self, app: str, events: Iterable[Event]) -> None:
        self._store(self._registry.app(app)).record(app, events, self._machine.clock.now())

    def request(self, app: str, params: object = None) -> Any:
        return self._run(self._registry.app(app)).request(params)

    def sync(self, link: Link, trust: Trust) -> Synced:
        """Update the installed apps, and take part in their open rounds."""
        outcome = Synced()
        for app in self._registry.apps():
            try:
                self._update(link, app, outcome)
            except Refused as refusal:
                outcome.refused.append(refusal)
        exchange = Exchange(
            link, self.ledger, self._machine, trust, self._caps, self._contribute, outcome
        )
        exchange.run(self._registry.apps())
        return outcome

    def close(self) -> None:
        for opened in self._stores.values():
            opened.db.close()
        self._db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _update(self, link: Link, app: bundle.App, outcome: Synced) -> None:
        if (data := link.bundle(app.business, app.name, app.version)) is None:
            return
        if bundle.unpack(data)[0].name != app.name:
            raise Refused("other-app", f"The server sent another app in place of {app.name}.")
        outcome.updated.append(self.install(data))

    def _contribute(self, app: bundle.App, round_: VerifiedRound) -> bytes:
        return self._run(app).contribute(round_)

    def _run(self, app: bundle.App) -> Run:
        return Run(self._machine, app, self._store(app))

    def _store(self, app: bundle.App) -> store.Store:
        if app.business not in self._stores:
            path = self._home / f"{app.business.hex()}.store"
            key = self._registry.store_key(app.business)
            db = Database(path, key, store.SCHEMA, self._machine.durable)
            self._stores[app.business] = store.Store(db)
        return self._stores[app.business]
