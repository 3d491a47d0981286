"""A database that threads and processes share. Write transactions take turns, on either engine."""

import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from homebody.core.errors import MachineError
from homebody.server import schema


class Sql:
    """`connect` gives a connection in autocommit mode. Queries mark parameters with `?`."""

    def __init__(
        self, connect: Callable[[], Any], begin: Sequence[str], mark: str, fault: type[Exception]
    ) -> None:
        self._connect, self._begin, self._mark, self._fault = connect, begin, mark, fault
        self._held, self._idle = threading.local(), list[Any]()
        self._writing = threading.RLock()  # quicker than waiting inside the database

    def run(self, query: str, *parameters: object) -> list[Any]:
        with self._connection() as connection, closing(connection.cursor()) as cursor:
            cursor.execute(query.replace("?", self._mark), parameters)
            return list(cursor.fetchall()) if cursor.description else []

    def value(self, query: str, *parameters: object) -> Any:
        """The first column of the first row, or None."""
        rows = self.run(query, *parameters)
        return rows[0][0] if rows else None

    def run_many(self, query: str, rows: Iterable[Sequence[object]]) -> None:
        with self._connection() as connection, closing(connection.cursor()) as cursor:
            cursor.executemany(query.replace("?", self._mark), rows)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """An inner transaction joins the outer one."""
        if getattr(self._held, "connection", None):
            yield
            return
        with self._writing, self._connection() as connection:
            for statement in self._begin:
                self.run(statement)
            try:
                yield
                self.run("commit")
            except BaseException:
                with suppress(self._fault):
                    connection.rollback()
                raise

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        if connection := getattr(self._held, "connection", None):
            yield connection
            return
        try:
            with suppress(IndexError):
                connection = self._idle.pop()
            self._held.connection = connection = connection or self._connect()
            yield connection
        except self._fault as error:
            if connection:  # it may be broken, so the next call makes a new one
                connection.close()
                connection = None
            cause = str(error).partition("\n")[0]
            raise MachineError(f"The server's database failed ({cause}). Check it.") from error
        finally:
            self._held.connection = None
            if connection:
                self._idle.append(connection)


def sqlite(path: Path, durable: bool = True) -> Sql:
    """Opens the file, and gives a new one its tables. That needs no server package."""

    def connect() -> sqlite3.Connection:
        db = sqlite3.connect(path, isolation_level=None, timeout=30, check_same_thread=False)
        db.execute(f"pragma synchronous = {'full' if durable else 'off'}")
        return db

    sql = Sql(connect, ["begin immediate"], "?", sqlite3.DatabaseError)
    with sql.transaction():
        if not sql.run("select 1 from sqlite_master"):
            for statements in schema.REVISIONS.values():
                for statement in statements:
                    sql.run(statement)
            sql.run("create table alembic_version (version_num varchar(32) primary key)")
            sql.run("insert into alembic_version values (?)", schema.NEWEST)
    if sql.value("select version_num from alembic_version") != schema.NEWEST:
        sql.close()
        raise MachineError(f"Another version of Homebody wrote {path}. Use that one, or upgrade.")
    sql.run("pragma journal_mode = wal")
    return sql
