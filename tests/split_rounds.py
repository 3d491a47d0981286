"""Graphs and reports for the split seal."""

import os

import numpy as np
from harness import FAINT, LAYOUT, graph
from msgspec.structs import replace

from homebody.core.graph import Noise, Sum


def split_graph(layout=LAYOUT, sigma=FAINT, band=(1,), cohort=None, **settings):
    usual = graph(layout, sigma, **settings)
    changes = {Sum: {"seal": "split", "cohort": cohort}, Noise: {"band": band}}
    steps = (replace(step, **changes.get(type(step), {})) for step in usual.steps)
    return replace(usual, steps=tuple(steps))


def honest(round_, *values):
    """A device's report, whose first cells hold `values`."""
    plain = np.array(values, "<i2").tobytes().ljust(round_.descriptor.exit.layout.nbytes, b"\0")
    return round_.envelope.close(plain, os.urandom(32))
