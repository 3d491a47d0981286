"""Behaviour that the pins can't show."""

import json
import re

import adder
import pytest
from typer.testing import CliRunner

from homebody import InputError, cli, sdk
from homebody.cli import _output
from homebody.simulate import recommend


def homebody(*words):
    return CliRunner().invoke(cli.app, [*map(str, words)], catch_exceptions=False)


def test_json_is_strict_and_cannot_drive_a_terminal(capsys):
    _output.print_json({"text": (text := "\x1b[2J\x9b\x7f\udc80ε"), "figure": float("nan")})
    printed = capsys.readouterr().out
    assert re.fullmatch("[ -~\n]+", printed)
    assert json.loads(printed) == {"text": text, "figure": None}


def test_each_round_names_its_budget_and_an_app_that_does_not_rank_is_told_so(tmp_path):
    app, log, out = adder.write_app(tmp_path, rounds=2), adder.write_log(tmp_path), tmp_path / "run"
    with (app / "app.py").open("a") as source:
        source.write("\ndef on_request(ctx, params):\n    return {'a': 1}\n")
    said = homebody("train", app, log, "--epsilon", "1,0.5", "--out", out).stderr
    found = re.findall(r"Round (\d) of 2 for the budget ε = ([\d.]+):", said)
    assert found == [("1", "1"), ("2", "1"), ("1", "0.5"), ("2", "0.5")]
    (log := tmp_path / "one.csv").write_text("user,item\nann,tea\n")
    with pytest.raises(InputError, match="list of items"):
        recommend(out, log)


def test_an_output_is_never_renamed_because_a_step_has_its_name():
    graph = sdk.Graph()
    noised = graph.aggregate(graph.on_device("count"), size=1, clip=1, rho=1)
    with pytest.raises(InputError, match="'metrics' already"):
        graph.release(graph.post_process("metrics", noised), "metrics")
