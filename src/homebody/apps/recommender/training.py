"""The recommender's business side: pure functions of public facts and releases.

Nothing here sees a user's data. docs/recommender.md gives the method and the settings' reasons.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from homebody.apps.recommender._denoise import Array, denoise
from homebody.apps.recommender.app import DIAGONAL, PAIRED_ITEMS, POPULAR_ITEMS

_MAX_ITEMS = 2_000_000
_MAX_HEAD = 1024  # The model is then 2 MB.
# These three are in devices per unit of noise, with all of the budget in one round.
_PER_HEAD_ITEM = 4
_PAIRS_POSSIBLE = 200
_PAIRS_USEFUL = 1000

_POPULARITY_SHARE = 0.2
_RIDGE = 15.0
_PRIOR = 0.3


@dataclass(frozen=True)
class Step:
    """One round: the function in `app` that devices run, its layout, and what it costs."""

    function: str
    size: int
    slots: int | None
    clip: float
    rho: float

    @property
    def sigma(self) -> float:
        return self.clip / math.sqrt(2 * self.rho)


@dataclass(frozen=True)
class Plan:
    """The rounds to run, in order. `head` is the number of items whose pairs are counted."""

    rounds: list[Step]
    warnings: list[str]
    devices: int
    items: int
    head: int


@dataclass(frozen=True)
class Model:
    """Content to publish beside the catalogue. The warnings add to those of the plan."""

    content: dict[str, bytes]
    warnings: list[str]


def plan(devices: int, items: int, rho: float) -> Plan:
    """Fix every round from the population, the catalogue's size and the budget."""
    if devices < 1:
        raise ValueError(f"The recommender needs at least 1 device, not {devices}.")
    if not 1 <= items <= _MAX_ITEMS:
        raise ValueError(f"The catalogue must have 1 to {_MAX_ITEMS:,} items, not {items:,}.")
    if not 0 < rho < math.inf:
        raise ValueError(f"rho must be a positive number, not {rho}.")
    everything = _popularity_step(items, rho)
    strength = devices / everything.sigma
    if items <= 2:  # A history leaves at most one item to rank.
        return Plan([everything], [], devices, items, head=0)
    if strength < _PAIRS_POSSIBLE:
        warning = _too_few("ranks by popularity alone", devices, _PAIRS_USEFUL * everything.sigma)
        return Plan([everything], [warning], devices, items, head=0)
    head = min(items, _MAX_HEAD, int(strength / _PER_HEAD_ITEM))
    if head == items:
        return Plan([_pairs_step(head, rho)], [], devices, items, head)
    # The larger part is found first, so that the subtraction is exact and the two sum to rho.
    for_pairs = rho * (1 - _POPULARITY_SHARE)
    rounds = [_popularity_step(items, rho - for_pairs), _pairs_step(head, for_pairs)]
    return Plan(rounds, [], devices, items, head)


def catalogue_content(items: Sequence[str]) -> dict[str, bytes]:
    """The content that devices need before the first round."""
    if len(set(items)) != len(items):
        raise ValueError("The catalogue names an item twice. List each item once.")
    return {"catalogue": json.dumps(list(items), separators=(",", ":")).encode()}


def public_input(plan: Plan, releases: Sequence[Array]) -> bytes:
    """The public input of the round that follows `releases`."""
    _check(plan.rounds[:-1][: len(releases)], releases)
    return _head(plan, releases[0]).astype("<u4").tobytes() if releases else b""


def fit(plan: Plan, releases: Sequence[Array]) -> Model:
    """Turn the releases of all the plan's rounds into the content that devices rank with."""
    _check(plan.rounds, releases)
    if not plan.head:
        return Model(_content(_descending(releases[0]), np.zeros(0), np.zeros((0, 0))), [])

    noisy = np.zeros((plan.head, plan.head))
    noisy[np.tril_indices(plan.head)] = releases[-1] / plan.rounds[-1].sigma
    noisy += np.tril(noisy, -1).T
    alone = noisy.diagonal() / DIAGONAL
    popularity = alone if len(releases) == 1 else releases[0] / plan.rounds[0].sigma
    order = _descending(popularity)
    # The release lists the head in catalogue order, and the model by popularity.
    rows = np.searchsorted(_head(plan, popularity), order[: plan.head])
    noisy, alone = noisy[np.ix_(rows, rows)], alone[rows]
    popularity = np.maximum(popularity[order[: plan.head]], 1)

    gram = denoise(noisy, popularity)
    weights = _ease(gram, alone)
    prior = _PRIOR * popularity / popularity.sum()
    return Model(_content(order, prior, weights), _warnings(plan, noisy))


def _popularity_step(items: int, rho: float) -> Step:
    return Step("popularity", items, min(items, POPULAR_ITEMS), 1.0, rho)


def _pairs_step(head: int, rho: float) -> Step:
    return Step(
        "pairs", math.comb(head + 1, 2), math.comb(min(head, PAIRED_ITEMS) + 1, 2), 1.0, rho
    )


def _check(rounds: Sequence[Step], releases: Sequence[Array]) -> None:
    if [release.shape for release in releases] != [(step.size,) for step in rounds]:
        raise ValueError("The releases don't match the plan. Pass one for each round, in order.")


def _descending(values: Array) -> NDArray[np.intp]:
    return np.argsort(-values, kind="stable")


def _head(plan: Plan, popularity: Array) -> NDArray[np.intp]:
    return np.sort(_descending(popularity)[: plan.head])


def _ease(gram: Array, alone: Array) -> Array:
    """Regress each item on the others (Steck, 2019), with a ridge that follows the noise."""
    # No pair can outnumber one of its items, whatever the noise says.
    diagonal = np.maximum(alone, gram.max(axis=1))
    inverse = np.linalg.inv(gram + np.diag(diagonal + _RIDGE))
    weights: Array = -inverse / inverse.diagonal()
    np.fill_diagonal(weights, 0)
    return weights


def _warnings(plan: Plan, noisy: Array) -> list[str]:
    return []


def _too_few(outcome: str, devices: int, needed: float) -> str:
    return (
        f"Too few users ({devices:,}) for this privacy budget, so the model {outcome}. "
        f"Personal rankings need roughly {float(f'{needed:.2g}'):,.0f} users, or a larger epsilon."
    )


def _content(order: NDArray[np.intp], prior: Array, weights: Array) -> dict[str, bytes]:
    scale = np.iinfo(np.int16).max / max(np.abs(weights).max(initial=0), _PRIOR)
    tensors: dict[str, NDArray[np.integer]] = {
        "order": order.astype(np.int32),
        "prior": np.rint(prior * scale).astype(np.int32),
        "weights": np.rint(weights * scale).astype(np.int16, order="C"),
    }
    return {"model": save(tensors)}
