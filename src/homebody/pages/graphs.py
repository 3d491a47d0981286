"""A task's graph in words, for the console and for `homebody explain`."""

from homebody.core import checker
from homebody.core.bounding import Layout
from homebody.core.checker import Checked, Exit, Label
from homebody.core.formats import Record
from homebody.core.graph import Code, Constant, LocalNoise, Noise, Output, Previous, Read, Step, Sum
from homebody.core.groups import Groups
from homebody.core.local import Oracle


class Row(Record, frozen=True):
    name: str
    does: str
    inputs: tuple[str, ...]
    label: Label
    seal: str | None  # "device" or "aggregator", if the step runs inside one


def rows(checked: Checked) -> list[Row]:
    return [
        Row(step.name, _does(step), checker.inputs(step), checked.labels[step.name], _seal(step))
        for step in checked.graph.steps
    ]


def noise(exit_: Exit) -> str:
    match layout := exit_.layout:
        case Oracle():
            kind = "unary encoding" if layout.unary else "randomized response"
            return f"{kind} with ε = {layout.epsilon:g}"
        case Layout():
            sigma, span = exit_.spread * layout.unit / exit_.band[0], len(exit_.band)
            banded = f", correlated over {span} repeats" if span > 1 else ""
            return f"Gaussian noise of σ = {sigma:.3g}{banded}"
        case Groups():
            sigmas = (f"{exit_.spread * it.clip / it.bound:.3g}" for it in layout.blocks)
            return f"Gaussian noise of σ = {', '.join(sigmas)}"


def _does(step: Step) -> str:
    match step:
        case Constant():
            return "constant"
        case Read():
            return f"read {step.source}"
        case Code():
            return f"run {step.function}" + (f" if {step.when}" if step.when else "")
        case Sum():
            return "bound and sum"
        case Noise():
            return "add noise"
        case LocalNoise():
            return "add local noise"
        case Previous():
            return f"last value of {step.of}"
        case Output():
            return f"to the {step.to}"


def _seal(step: Step) -> str | None:
    match step:
        case Read() | Code(place="device") | LocalNoise() | Output(to="screen"):
            return "device"
        case Sum() | Noise():
            return "aggregator"
        case _:
            return None
