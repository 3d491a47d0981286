"""The device's record of installed apps and of each business's store key. It holds no user data.

Guarantees: an app's name stays with the business that first used it here, and its version only
goes up.
"""

import os

from homebody.core import bundle
from homebody.core.errors import InputError, Refused
from homebody.device.database import Database

SCHEMA = ("create table registry (kind, name, value, primary key (kind, name)) without rowid",)


class Registry:
    def __init__(self, db: Database) -> None:
        self._db = db

    def apps(self) -> list[bundle.App]:
        rows = self._db.run("select value from registry where kind = 'app'")
        return [bundle.verify_head(signed) for (signed,) in rows]

    def app(self, name: str) -> bundle.App:
        signed = self._get("app", name)
        if signed is None:
            known = ", ".join(app.name for app in self.apps()) or "none"
            raise InputError(
                f"No app named {name!r} is installed (installed: {known}). Install it."
            )
        return bundle.verify_head(signed)

    def install(self, app: bundle.App) -> None:
        with self._db.transaction():
            if (signed := self._get("app", app.name)) is not None:
                _check_update(bundle.verify_head(signed), app)
            self._set("app", app.name, app.signed)
            self.store_key(app.business)

    def store_key(self, business: bytes) -> bytes:
        if (key := self._get("key", business)) is None:
            self._db.run(
                "insert or ignore into registry values ('key', ?, ?)", business, os.urandom(32)
            )
            return self.store_key(business)
        return key

    def _get(self, kind: str, name: str | bytes) -> bytes | None:
        query = "select value from registry where kind = ? and name = ?"
        value: bytes | None = self._db.value(query, kind, name)
        return value

    def _set(self, kind: str, name: str | bytes, value: bytes) -> None:
        self._db.run("replace into registry values (?, ?, ?)", kind, name, value)


def _check_update(installed: bundle.App, new: bundle.App) -> None:
    if new.business != installed.business:
        raise Refused(
            "other-business",
            f"The installed {new.name} is signed by another key. Sign with that key, or rename.",
        )
    if new.version <= installed.version and new.signed != installed.signed:
        raise Refused(
            "old-version",
            f"Version {installed.version} of {new.name} is installed, so version {new.version} is "
            "refused. To go back, publish the old content under a higher version.",
        )
