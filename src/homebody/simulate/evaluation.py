"""Leave-one-out hit rates. This reads the raw log, so its figures are not private releases."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from homebody.device.device import Device
from homebody.simulate import baselines
from homebody.simulate.fleet import Person
from homebody.simulate.mirror import Mirror, ask
from homebody.simulate.people import Users
from homebody.simulate.result import Hits, Quality
from homebody.simulate.world import World

Score = tuple[float, float]  # one user's hit rates at 10 and at 1

_MOST_TRIALS = 50  # per user; a longer history is sampled, which leaves its mean unbiased


def evaluate(world: World, app: str, train: Users, test: Users, catalogue: list[str]) -> Quality:
    trial = _OnDevice(world.mirror(), app)
    private = [s for some in world.visit("Devices rank", test, trial, last=True) for s in some]
    index = {name: place for place, name in enumerate(catalogue)}
    raw = (*train.indexed(index), len(catalogue))

    def baseline(ranker: baselines.Ranker) -> Hits:
        def rank(history: list[str], held: str) -> list[str]:
            rest = [index[name] for name in history if name != held and name in index]
            return [catalogue[place] for place in ranker(rest, 10)]

        return _average([_score(person, rank) for person in test])

    return Quality(
        _average(private),
        baseline(baselines.popularity(*raw)),
        baseline(baselines.non_private(*raw)),
    )


@dataclass(frozen=True)
class _OnDevice:
    """Fetches the trained model, and has the app rank as if each item had not been seen."""

    mirror: Mirror
    app: str

    def __call__(self, device: Device, person: Person) -> Score | None:
        self.mirror.sync(device)
        return _score(person, lambda _, held: ask(device, self.app, {"ignore": [held]}))


def _score(person: Person, rank: Callable[[list[str], str], list[str]]) -> Score | None:
    history = sorted({event.item for event in person.events})
    if len(history) < 2:
        return None
    trials = history
    if len(history) > _MOST_TRIALS:
        trials = random.Random(person.number).sample(history, _MOST_TRIALS)
    rankings = [(held, rank(history, held)) for held in trials]
    at10, at1 = (sum(held in top[:k] for held, top in rankings) / len(trials) for k in (10, 1))
    return at10, at1


def _average(scores: list[Score | None]) -> Hits:
    measured = [score for score in scores if score is not None]
    return Hits(*np.mean(measured, axis=0).tolist()) if measured else Hits(None, None)
