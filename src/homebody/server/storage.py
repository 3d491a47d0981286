"""The server's records. Each part keeps one kind, in a shared database and blob store."""

from pathlib import Path

from homebody.server import sql
from homebody.server.accounts import Accounts
from homebody.server.blobs import Blobs, Folder
from homebody.server.bundles import Bundles
from homebody.server.inbox import Inbox
from homebody.server.jobs import Jobs
from homebody.server.roundbook import RoundBook


class Storage:
    def __init__(self, database: sql.Sql, blobs: Blobs) -> None:
        self.sql = database
        self.accounts = Accounts(database)
        self.bundles = Bundles(database, blobs)
        self.rounds = RoundBook(database)
        self.inbox = Inbox(database, blobs)
        self.jobs = Jobs(database)

    @classmethod
    def at(cls, path: Path, durable: bool = True) -> "Storage":
        """SQLite at `path`, and a folder beside it."""
        return cls(sql.sqlite(path, durable), Folder(path.with_suffix(".blobs"), durable))

    def close(self) -> None:
        self.sql.close()
