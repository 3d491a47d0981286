import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from browser import browser, tab  # noqa: F401
from served import Served

from homebody.device.service.desk import Desk


@pytest.fixture
def short():
    """A folder that any account can reach, with a path short enough for a socket."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture
def serve(world, short, monkeypatch):
    """Without a `deadline`, a frame leaves when the app is done, however busy the machine is."""
    find = Desk.ticket

    def when_done(desk, handle):
        if ticket := find(desk, handle):
            desk._workers[ticket.app.name].submit(int).result()
            ticket.due = 0
        return ticket

    with ExitStack() as stack:

        def start(*code, **manifest):
            monkeypatch.setattr(Desk, "ticket", find if "deadline" in manifest else when_done)
            folder = Path(tempfile.mkdtemp(dir=short))
            return stack.enter_context(Served(world, folder, *code, **manifest)).start()

        yield start
