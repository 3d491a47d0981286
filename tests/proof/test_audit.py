"""A small seeded run of checks/audit.py, and checks of its statistics."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

AUDIT = runpy.run_path(str(Path(__file__).parents[2] / "checks/audit.py"))
audit, lower_bound = AUDIT["audit"], AUDIT["lower_bound"]
RUNS = 50  # enough to show a loss of 2.39 at most


@pytest.mark.parametrize("seal", AUDIT["SEALS"])
def test_the_attack_stays_under_the_claim_and_passes_it_once_the_noise_is_cut(app_sandbox, seal):
    claimed, least = audit(app_sandbox, seal, RUNS, seed=0)
    assert least.epsilon <= claimed.epsilon <= 2 and least.rho <= claimed.rho
    assert audit(app_sandbox, seal, RUNS, cut=32, seed=0).at_least.epsilon > claimed.epsilon


def test_the_bound_is_that_of_exact_binomial_intervals():
    present, absent = np.arange(1000) < 700, np.arange(1000) < 20
    hit, miss = (stats.binomtest(k, 1000).proportion_ci(0.975, "exact") for k in (700, 20))
    expected = math.log((hit.low - 0.01) / miss.high)
    assert lower_bound(present, absent, 0.01).epsilon == pytest.approx(expected)


def test_the_bound_is_close_to_a_known_loss_and_seldom_above_it():
    random, truthful = np.random.default_rng(0), math.e / (1 + math.e)  # ε = 1
    found = np.array(
        [
            lower_bound(random.random(2000) < truthful, random.random(2000) > truthful, 0)
            for _ in range(300)
        ]
    )
    exact = 1, math.tanh(0.5)  # the least ρ of randomized response is its KL divergence
    assert ((found > exact).mean(axis=0) <= 0.05).all()
    assert (np.median(found, axis=0) > 0.7 * np.array(exact)).all()
