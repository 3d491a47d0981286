"""Where the server keeps large, unchanging things: bundles, and segments of reports."""

import shutil
from pathlib import Path
from typing import Protocol

from homebody.device.disk import write_whole


class Blobs(Protocol):
    """A name is `group/item`."""

    def put(self, name: str, data: bytes) -> None:
        """Returns once the data would survive a crash."""

    def get(self, name: str) -> bytes: ...

    def delete(self, group: str) -> None: ...


class Folder:
    def __init__(self, root: Path, durable: bool = True) -> None:
        self._root, self._durable = root, durable

    def put(self, name: str, data: bytes) -> None:
        path = self._root / name
        if not path.parent.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            if self._durable:  # writing beside the new folder flushes its name too
                write_whole(self._root / ".flushed", b"")
        if self._durable:
            write_whole(path, data)
        else:
            path.write_bytes(data)

    def get(self, name: str) -> bytes:
        return (self._root / name).read_bytes()

    def delete(self, group: str) -> None:
        shutil.rmtree(self._root / group, ignore_errors=True)
