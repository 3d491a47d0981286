import os
import subprocess
import sys

import pytest
from hosted import counting, hosting

pytestmark = pytest.mark.slow

# Real names and ids most of the time, so that requests get past the first look-up.
CONFIG = """
[dictionaries]
id = {{ values = ["{done}", "{running}"] }}
app = {{ values = ["shop"] }}
task = {{ values = ["count"] }}
round = {{ values = {rounds} }}
business = {{ values = ["{business}"] }}
version = {{ values = [1, 2] }}

[parameters]
"path.id" = {{ dictionary = "id", probability = 0.7 }}
"path.app" = {{ dictionary = "app", probability = 0.7 }}
"path.round" = {{ dictionary = "round", probability = 0.7 }}
"path.business" = {{ dictionary = "business", probability = 0.7 }}
"path.version" = {{ dictionary = "version", probability = 0.7 }}
"body.app" = {{ dictionary = "app", probability = 0.7 }}
"body.task" = {{ dictionary = "task", probability = 0.7 }}
"""


def test_generated_requests_get_no_server_error(world, tmp_path):
    with hosting(world) as host:
        done, running = host.run(counting()[0]), host.start(counting()[0])
        host.step()
        rounds = [done["rounds"][0]["id"], host.open_rounds()[0].id.hex()]
        ids = {"done": done["id"], "running": running, "business": world.business.public.hex()}
        (tmp_path / "schemathesis.toml").write_text(CONFIG.format(rounds=rounds, **ids))
        options = "--checks not_a_server_error,response_schema_conformance --seed 1 --workers 1"
        options += " --phases coverage,fuzzing --max-examples 20 --no-shrink --request-timeout 60"
        run = subprocess.run(
            [
                *(sys.executable, "-c", "from schemathesis.cli import schemathesis as s; s()"),
                *("run", f"{host.url}/openapi.json", *options.split()),
                *("--header", f"Authorization: Bearer {host.token}"),
            ],
            cwd=tmp_path,
            env={name: value for name, value in os.environ.items() if "proxy" not in name.lower()},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert run.returncode == 0, run.stdout + run.stderr
        assert len(host.business.tasks()) > 2  # generated requests did get through
