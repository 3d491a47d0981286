"""`--network` gives what the in-process simulation gives, from the real services."""

import json
import subprocess
import sys

import psutil
import pytest

from homebody import InputError
from homebody.simulate import simulate, stats
from homebody.simulate.result import Result

QUERY = {
    "sql": "select item from events",
    "group_by": ["item"],
    "keys": ["a", "b", "c", "d"],
    "max_groups": 2,
    "metrics": ["users"],
    "max_rows": 1,
}


@pytest.fixture
def log(tmp_path):
    """48 users have a and b, and 32 have c and d."""
    rows = [f"u{n},{item}\n" for n in range(80) for item in ("ab" if n < 48 else "cd")]
    (tmp_path / "log.csv").write_text("".join(["user,item\n", *rows]))
    return tmp_path / "log.csv"


def test_the_fleet_trains_the_recommender_over_http(log):
    options = ["--test", log, "--epsilon", "1000", "--network", "--json"]
    command = [sys.executable, "-m", "homebody", "simulate", log, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert list(result) == list(Result.__struct_fields__)
    assert result["reports"] == 80 * result["rounds"] > 0
    assert result["quality"]["private"]["hit@1"] == 1  # popularity alone gets 0.6
    assert result["privacy"]["epsilon"] == pytest.approx(1000, rel=0.01)
    assert result["protection"]["noise"] == "secret"


def test_a_query_over_http_matches_one_in_process_and_stops_its_services(log):
    near, far = (stats(QUERY, log, epsilon=1000, network=each) for each in (False, True))
    assert [round(row["value"]) for row in far.rows] == [48, 48, 32, 32]
    for same in "columns", "privacy", "protection", "business_saw", "warnings":
        assert getattr(far, same) == getattr(near, same)
    assert not [
        each
        for each in psutil.Process().children()
        if each.status() != "zombie" and any("/services/" in word for word in each.cmdline())
    ]


def test_what_the_real_services_cannot_do_is_refused_before_they_start(log):
    with pytest.raises(InputError, match="takes no seed"):
        simulate(log, network=True, seed=1)
    with pytest.raises(InputError, match="takes no seed"):
        stats(QUERY, log, network=True, seed=1)
    with pytest.raises(InputError, match="real time"):
        stats(QUERY | {"every": "day", "repeats": 2}, log, network=True)
