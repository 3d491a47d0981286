"""Two chains of three steps feed a seventh. Each of the six adds one raw input to its chain.

Every noise step here has the same price, so the cost of a graph counts its noise steps.
"""

from homebody.sdk import Graph

CHAINS = (("view", "click", "buy"), ("return", "complain", "cancel"))
EPSILON = 0.5
RHO = EPSILON**2 / 2


def did(ctx, kind):
    return int(any(event.kind == kind for event in ctx.events()))


def add_own(ctx, kind, so_far=0):
    return so_far + did(ctx, kind)


def add_count(noised, so_far=0):
    return so_far + noised.values[1]


def difference(good, bad):
    return good - bad


def difference_of_sums(good, bad):
    return good.values[0] - bad.values[0]


def sealed():
    """Each chain runs on the device, so only its end needs noise."""
    graph, ends = Graph(), []
    events = graph.read("events")
    for chain in CHAINS:
        so_far = []
        for kind in chain:
            which = graph.constant(kind, name=kind)
            so_far = [graph.on_device(add_own, events, which, *so_far, name=f"add-{kind}")]
        ends.append(graph.aggregate(*so_far, size=1, clip=len(chain), rho=RHO))
    graph.release(graph.post_process(difference_of_sums, *ends, name="last"))
    return graph


def unsealed():
    """All seven steps run at the server, so each raw input needs noise of its own."""
    graph, ends = Graph(), []
    events = graph.read("events")
    for chain in CHAINS:
        so_far = []
        for kind in chain:
            raw = graph.on_device(did, events, graph.constant(kind, name=kind), name=f"did-{kind}")
            noised = graph.local_noise(raw, values=2, epsilon=EPSILON, name=f"noised-{kind}")
            so_far = [graph.post_process(add_count, noised, *so_far, name=f"add-{kind}")]
        ends += so_far
    graph.release(graph.post_process(difference, *ends, name="last"))
    return graph
