"""Follows docs/tutorial.md, block by block."""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text("utf-8")
BLOCK = re.compile(r"(?:(Add to|Save as) `(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


def test_the_tutorial_goes_from_dev_to_a_device_that_serves_a_trained_model(tmp_path):
    commands, shown = [], []
    for verb, file, language, text in BLOCK.findall(PAGE):
        if file:
            commands.append(
                f"printf '\\n%s' {shlex.quote(text)} {'>>' if verb == 'Add to' else '>'} {file}"
            )
        else:
            {"sh": commands, "text": shown}[language].append(text)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    there = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "text": True}
    start = [*shlex.split(commands[0]), "--port", "0"]
    with subprocess.Popen(start, stdout=subprocess.PIPE, **there) as dev:
        try:
            assert any("Ctrl-C" in line for line in dev.stdout)
            script = ["bash", "-euc", "\n".join(commands[1:])]
            done = subprocess.run(script, capture_output=True, timeout=180, **there)
        finally:
            dev.send_signal(signal.SIGINT)
            try:
                dev.wait(60)
            finally:
                dev.terminate()  # or a failure to stop would hang the whole run
        assert dev.returncode == 0
    assert done.returncode == 0, done.stdout + done.stderr
    for words in *shown, "24 reports sent", "shop, version 2", "SIMULATED", "which cost 0.125":
        assert words in done.stdout
