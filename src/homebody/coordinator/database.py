"""The file in which a coordinator or an aggregator keeps its pins.

Guarantees: a transaction that has ended is on disk, and what it deleted is overwritten.
The caller owes a file that no other party can write.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from sqlite3 import Connection, DatabaseError, connect

from homebody.core.errors import MachineError

_VERSION = 1
_SCHEMA = f"""
    pragma synchronous = extra;
    pragma secure_delete = on;
    create table if not exists rounds (
        id blob primary key, round_key blob not null, signing blob not null, share blob, batch blob,
        carry blob, previous blob unique
    );
    create table if not exists split_rounds (
        id blob primary key, batch blob not null, chain blob not null, number integer not null,
        previous blob unique, total blob, answer blob
    );
    pragma user_version = {_VERSION};
"""


class Database:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        with self._explained(), ExitStack() as unless_ready:
            self._db = connect(path, check_same_thread=False, timeout=30)
            unless_ready.callback(self._db.close)
            if self._db.execute("pragma user_version").fetchone()[0] > _VERSION:
                raise MachineError(f"A newer Homebody wrote {path}. Upgrade to open it.")
            self._db.executescript(_SCHEMA)
            unless_ready.pop_all()

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        with self._explained(), self._lock, self._db:
            self._db.execute("begin immediate")
            yield self._db

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except DatabaseError as error:
            raise MachineError(
                f"The coordinator can't use {self._path} ({error}). Check the file and its disk."
            ) from error
