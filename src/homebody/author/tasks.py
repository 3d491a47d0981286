"""Compiles `[tasks.NAME]` of app.toml into the bound and noise that a device enforces."""

import math
from typing import Annotated, Literal

from msgspec import Meta

from homebody.author import fields
from homebody.core import budget, noise
from homebody.core.bounding import MAX_SIZE, Layout
from homebody.core.errors import InputError
from homebody.core.formats import Record
from homebody.core.keys import SEAL_OVERHEAD
from homebody.core.manifest import Function, Seconds, Task
from homebody.device.exchange import MAX_REPORT

_Cells = Annotated[int, Meta(ge=1, le=MAX_SIZE)]


class _Written(Record, frozen=True):
    size: _Cells
    epsilon: Annotated[float, Meta(gt=0, le=1000)]
    function: Function = ""
    purpose: Literal["train", "measure"] = "train"
    slots: _Cells | None = None
    clip: Annotated[float, Meta(ge=1e-100, le=1e100)] = 1.0
    delta: Annotated[float, Meta(gt=0, lt=1)] = 1e-6
    seconds: Seconds = 2.0


def compile_task(name: str, table: object) -> Task:
    """The task whose every round costs no more than its (ε, δ)."""
    where = f"tasks.{name}"
    it = fields.read(table, _Written, where)
    if it.slots is not None and it.slots > it.size:
        raise fields.fault(f"{where}.slots", f"there are only {it.size} cells. Use fewer slots.")
    try:
        rho = budget.rho_for(it.epsilon, it.delta)
    except InputError as error:
        raise fields.fault(f"{where}.epsilon", str(error)) from None
    layout, sigma = calibrate(it.size, it.slots, it.clip, rho)
    if layout.nbytes + SEAL_OVERHEAD > MAX_REPORT:
        problem = f"a report can have {MAX_REPORT >> 20} MiB. Send fewer cells, with slots."
        raise fields.fault(f"{where}.size", problem)
    return Task(it.function or name.replace("-", "_"), layout, sigma, it.purpose, it.seconds)


def calibrate(size: int, slots: int | None, clip: float, rho: float) -> tuple[Layout, int]:
    """The finest 16-bit layout, and the least noise, that cost no more than `rho`."""
    bound = max(1, min(2**15 - 1, int(noise.MAX_SIGMA * math.sqrt(rho))))
    return Layout(size, slots, clip, bound), budget.sigma_for(bound, int(rho * budget.UNIT))
