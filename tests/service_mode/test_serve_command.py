"""`homebody device serve`, as its owner runs it."""

import os
import signal
import socket
import subprocess
import sys

import pytest
from harness import APP
from served import host_at

from homebody.device.device import Device

ME = f"{os.getuid()}:{APP}"


@pytest.fixture
def command(world, short):
    with Device.open(short / "home", key=short / "key") as device:
        device.install(world.app())
    return [sys.executable, "-m", "homebody", "device", "serve", "--home", short / "home"]


def refusal(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode
    (line,) = done.stderr.splitlines()
    return line


def test_it_serves_until_ctrl_c_and_then_removes_its_socket(command, short):
    path = short / "home" / "host.sock"
    with socket.socket(socket.AF_UNIX) as left_by_a_crash:
        left_by_a_crash.bind(str(path))
    command += ["--port", "0", "--allow", ME]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            said = ""
            while "Ctrl-C" not in said:
                said += process.stdout.readline() or pytest.fail(process.stderr.read())
            assert "Weaker mode" in said
            assert "Address already in use" in refusal(*command)
            assert "being served already" in refusal(*command, "--socket", short / "other")
            with host_at(path) as host:
                assert host.post(f"/{APP}/requests").json()["url"].partition("/frame")[0] in said
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("", 0)
    assert not path.exists()


def test_a_port_in_use_gives_one_clear_line(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert f"port {port}: Address already in use" in refusal(*command, "--port", port)


@pytest.mark.parametrize(
    ("allow", "says"),
    [("shop", "ACCOUNT:APP"), ("no such:shop", "no account"), ("0:news", "No app named 'news'")],
)
def test_a_wrong_allowance_gives_one_clear_line(command, allow, says):
    assert says in refusal(*command, "--allow", allow)
