"""Storage for a deployed server: SQLite or PostgreSQL, and a folder or any fsspec store."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec
import sqlalchemy
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from homebody.core.errors import InputError, MachineError
from homebody.server import sql
from homebody.server.blobs import Blobs, Folder
from homebody.server.storage import Storage

_TAKE_TURNS = "select pg_advisory_xact_lock(1752133490)"  # any number that all servers agree on


def connect(database: str, blobs: str) -> Storage:
    """`database` is a file's path or a postgresql:// URL; `blobs` a folder or an fsspec URL."""
    store: Blobs = _Remote(blobs) if "://" in blobs else Folder(Path(blobs))
    if "://" not in database:
        Path(database).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        migrate(sqlalchemy.URL.create("sqlite", database=database), "begin immediate")
        return Storage(sql.sqlite(Path(database)), store)
    if not database.startswith("postgresql://"):
        raise InputError("The database must be a file's path, or a postgresql:// URL.")
    import psycopg

    migrate(sqlalchemy.make_url(database).set(drivername="postgresql+psycopg"), _TAKE_TURNS)

    def connection() -> Any:
        return psycopg.connect(database, autocommit=True, connect_timeout=10)

    return Storage(sql.Sql(connection, ["begin", _TAKE_TURNS], "%s", psycopg.Error), store)


def migrate(url: sqlalchemy.URL, lock: str) -> None:
    """Bring the tables up to date, in one transaction. Servers that start together take turns."""
    config = Config()
    config.set_main_option("script_location", "homebody.server:migrations")
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    try:
        with engine.begin() as connection:
            connection.exec_driver_sql(lock)
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
    except CommandError:
        raise MachineError("A newer Homebody wrote the database. Upgrade to open it.") from None
    except sqlalchemy.exc.DBAPIError as error:
        cause = str(error.orig).partition("\n")[0]
        raise MachineError(f"Can't use the database ({cause}). Check its address.") from None


class _Remote:
    def __init__(self, url: str) -> None:
        try:
            self._files, self._root = fsspec.url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise InputError(f"Can't use the blob store: {error}. Install its driver.") from None

    def put(self, name: str, data: bytes) -> None:
        self._files.makedirs(f"{self._root}/{name.partition('/')[0]}", exist_ok=True)
        self._files.pipe_file(f"{self._root}/{name}", data)

    def get(self, name: str) -> bytes:
        return bytes(self._files.cat_file(f"{self._root}/{name}"))

    def delete(self, group: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm(f"{self._root}/{group}", recursive=True)
