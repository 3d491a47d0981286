"""A PyTorch module that is trained across devices, and then runs on each of them."""

from typing import Any

import torch

from homebody.apps import learning, pytorch
from homebody.sdk import Context, Graph

ITEMS = ["boots", "lamp", "stove", "tent"]
EPOCHS = 5


def network() -> torch.nn.Module:
    """From an item to a score for each item that may follow it."""
    return torch.nn.Sequential(
        torch.nn.Embedding(len(ITEMS), 8), torch.nn.Tanh(), torch.nn.Linear(8, len(ITEMS))
    )


PUBLISHED = learning.published()
MODEL = None if PUBLISHED is None else pytorch.load(network(), PUBLISHED)


def learn() -> Graph:
    return learning.graph(
        start=start, train=train, epsilon=4, rounds=4, per_device=4, clip=1.0, seconds=5
    )


def start() -> learning.Weights:
    return pytorch.weights_of(network())


def train(ctx: Context, weights: learning.Weights) -> learning.Weights | None:
    viewed = _viewed(ctx)
    if len(viewed) < 2:
        return None
    batches = [(viewed[:-1], viewed[1:])] * EPOCHS
    return pytorch.train(network(), weights, torch.nn.functional.cross_entropy, batches, rate=0.5)


def on_request(ctx: Context, params: dict[str, Any]) -> list[str]:
    viewed = _viewed(ctx)
    if MODEL is None or not len(viewed):
        return ITEMS
    with torch.inference_mode():
        order = MODEL(viewed[-1]).argsort(descending=True)
    return [ITEMS[place] for place in order.tolist() if place != viewed[-1]]


def _viewed(ctx: Context) -> torch.Tensor:
    places = [ITEMS.index(event.item) for event in ctx.events(200) if event.item in ITEMS]
    return torch.tensor(places, dtype=torch.long)
