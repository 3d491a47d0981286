"""Four ways to train a model and infer with it. The model maps an aisle to an offer.

It trains on the offer that each user last took, and predicts for the aisle that they are in now.
"""

import json

import numpy as np

from homebody.sdk import Graph, rho_for

AISLES = ("books", "garden", "kitchen", "toys")
OFFERS = ("coupon", "delivery", "points")
CELLS = len(AISLES) * len(OFFERS)
EPSILON = 1.0  # for each noise step


def latest(ctx, kind):
    return next(event for event in reversed(ctx.events()) if event.kind == kind)


def example(ctx):
    taken = latest(ctx, "take")
    return AISLES.index(taken.data["aisle"]) * len(OFFERS) + OFFERS.index(taken.item)


def example_vector(ctx):
    return np.eye(CELLS)[example(ctx)]


def aisle(ctx):
    return AISLES.index(latest(ctx, "browse").item)


def fit(counts):
    return counts.values.reshape(len(AISLES), len(OFFERS)).argmax(axis=1).tolist()


def predict_each(model, aisles):
    return [model[each] for each in aisles.answers]


def predict(ctx, file):
    return json.loads(bytes(ctx.content[file]))[aisle(ctx)]


def train_sealed(graph, events):
    vector = graph.on_device(example_vector, events)
    counts = graph.aggregate(vector, size=CELLS, clip=1, rho=rho_for(EPSILON, 1e-6), name="counts")
    return graph.post_process(fit, counts)


def infer_at_server(graph, events, model):
    raw = graph.on_device(aisle, events)
    aisles = graph.local_noise(raw, values=len(AISLES), epsilon=EPSILON, each=True, name="aisles")
    graph.release(graph.post_process(predict_each, model, aisles))


def infer_on_device(graph, events, model, file):
    return graph.on_device(predict, events, graph.publish(model, file), graph.constant(file))


def all_local():
    """Local noise on every input. The server trains and infers."""
    graph = Graph("train")
    events = graph.read("events")
    raw = graph.on_device(example, events)
    counts = graph.local_noise(raw, values=CELLS, epsilon=EPSILON, name="counts")
    infer_at_server(graph, events, graph.post_process(fit, counts))
    return graph


def noised_input():
    """Private training. The server infers from a noised input."""
    graph = Graph("train")
    events = graph.read("events")
    infer_at_server(graph, events, train_sealed(graph, events))
    return graph


def noised_answer():
    """Training and inference are both sealed. The host gets a noised answer."""
    graph = Graph("train")
    events = graph.read("events")
    offer = infer_on_device(graph, events, train_sealed(graph, events), "host-model")
    graph.answer_host(offer, values=len(OFFERS), epsilon=EPSILON)
    return graph


def on_device():
    """The answer never leaves, so only training is paid for."""
    graph = Graph("train")
    events = graph.read("events")
    graph.show(infer_on_device(graph, events, train_sealed(graph, events), "screen-model"))
    return graph
