"""Apps' files on disk, named by their digest. They are public, so devices may share a shelf."""

import functools
import os
import tempfile
from pathlib import Path

from homebody.core import bundle
from homebody.core.errors import MachineError, Refused
from homebody.core.formats import digest
from homebody.sandbox import Program


class Shelf:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.program = functools.lru_cache(maxsize=16)(self._load)

    def put(self, app: bundle.App, payload: bytes) -> None:
        path = self._path(app)
        if path.exists():
            return
        self._folder.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
            file.write(payload)
            file.flush()
            os.fsync(file.fileno())
        Path(file.name).replace(path)

    def _load(self, signed: bytes) -> Program:
        app = bundle.verify_head(signed)
        try:
            files = bundle.read_files(app, self._path(app).read_bytes())
        except (OSError, Refused) as error:
            raise MachineError(
                f"The files of {app.name} are damaged. Delete {self._path(app)} and reinstall it."
            ) from error
        return Program(files, digest(signed).hex())

    def _path(self, app: bundle.App) -> Path:
        return self._folder / app.head.payload.hex()
