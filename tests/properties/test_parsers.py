"""Keeps the fuzzer's targets working, and holds what it has found."""

from contextlib import closing

import parsers
import pytest


@pytest.fixture
def bench(tmp_path):
    with closing(parsers.Bench(tmp_path / "bench")) as made:
        yield made


@pytest.mark.parametrize("name", parsers.TARGETS)
def test_a_fuzz_target_accepts_its_seed_and_refuses_it_cut_short(bench, name):
    read, seeds = parsers.TARGETS[name](bench)
    read(seeds[0])
    for seed in seeds:
        parsers.accepts(read, seed)
    assert not parsers.accepts(read, seeds[0][:-1])
