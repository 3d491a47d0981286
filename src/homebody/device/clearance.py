"""Asks the policy engine about all that a callback could do, before it starts.

The questions come from the manifest and the table in `core.calls`, never from the running code, so
the decisions that go into the audit trail say nothing about the user's data.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from homebody.core import calls, checker, policy
from homebody.core.bundle import App, verify_head
from homebody.core.graph import Graph, Read, Source
from homebody.core.policy import Act, Flow, Purpose
from homebody.device.controls import Terms
from homebody.device.home import Home

_ALL = frozenset(get_args(Source))
_FLOWS: dict[calls.Stage | Purpose, Flow] = {
    "on_download": "download",
    "on_request": "serve",
    "on_render": "serve",
    "on_event": "serve",
    "train": "train",
    "measure": "report",
}


@dataclass(frozen=True)
class Clearance:
    app: App
    stage: calls.Stage
    terms: Terms
    decisions: tuple[policy.Decision, ...]
    partners: dict[str, App]  # the installed apps among those that this one reads
    graph: Graph | None = None
    work: checker.Work | None = None  # the part of `graph` to run, in place of a callback

    def allows(self, act: str) -> bool:
        return any(each.allowed and each.act == act for each in self.decisions)

    def require_start(self) -> None:
        """Inputs that are denied just look empty. These the callback can't do without."""
        needed = ("run code", "write screen", "write report", f"read content {self.app.name}")
        starts = tuple(f"{act} " for act in needed)
        policy.require(each for each in self.decisions if f"{each.act} ".startswith(starts))


def clear(home: Home, app: App, stage: calls.Stage, task: str = "", step: str = "") -> Clearance:
    """With `task`, for that graph's noise step `step`, or in a request for what it shows."""
    manifest, terms = app.head.manifest, home.registry.terms(app.business)
    graph, work, sources = manifest.tasks.get(task), None, _ALL
    purpose: Purpose = graph.purpose if graph and step else "personalize"
    if graph:
        checked = checker.check(graph)
        work = checked.exits[step].work if step else checked.screen
        sources = frozenset(work.reads.values() if work else ())
    flow = _FLOWS[purpose if step else stage]
    acts = _own_acts(app.signed, stage, flow, task, sources)
    partners = {}
    for name in (
        manifest.reads.apps
        if "read user data" in calls.MAY[stage] and "partners" in sources
        else ()
    ):
        if name != app.name and (other := home.registry.find(name)):
            partners[name] = other
            acts += _partner_acts(flow, other, home.registry.terms(other.business))
    decisions = policy.decide(terms.situation(app.name, purpose), acts)
    return Clearance(app, stage, terms, decisions, partners, graph, work)


def ask(home: Home, app: App, purpose: Purpose, act: Act) -> tuple[policy.Decision, ...]:
    """For a flow that runs no business code."""
    return policy.decide(home.registry.terms(app.business).situation(app.name, purpose), (act,))


@functools.lru_cache(maxsize=64)
def _own_acts(
    signed: bytes, stage: calls.Stage, flow: Flow, task: str, sources: frozenset[Source]
) -> tuple[Act, ...]:
    app = verify_head(signed)
    manifest, may = app.head.manifest, calls.MAY[stage]

    def acts() -> Iterator[Act]:
        yield Act(flow, "read", "content", app.name)
        if "read the log" in may and manifest.reads.events and "events" in sources:
            yield Act(flow, "read", "events", app.name, manifest.category)
        if "read the store" in may and sources & {"store", "health"}:
            yield Act(flow, "read", "store", app.name, manifest.category)
        if "read user data" in may and "facts" in sources:
            yield from (Act(flow, "read", "fact", n, _category(n)) for n in manifest.reads.facts)
        if "read user data" in may and "signals" in sources:
            yield from (Act(flow, "read", "signal", name) for name in manifest.reads.signals)
        yield Act(flow, "run", "code", task or stage)
        if "write the store" in may and "store" in sources:
            yield Act(flow, "write", "store", app.name, manifest.category)
        if "infer" in may and "facts" in sources:
            yield from (
                Act("infer", "write", "fact", n, _category(n)) for n in manifest.reads.facts
            )
        if stage == "on_request" and manifest.reads.events:
            yield Act(flow, "write", "events", app.name, manifest.category)
        if stage != "task" and any(_reads_health(graph) for graph in manifest.tasks.values()):
            yield Act(flow, "write", "store", f"{app.name}/health")
        if stage in ("on_request", "on_render"):
            yield Act(flow, "write", "screen")
        if stage == "task":
            yield Act(flow, "write", "report", task, private=True)  # the checker saw to that

    return tuple(acts())


def _partner_acts(flow: Flow, other: App, terms: Terms) -> tuple[Act, ...]:
    manifest = other.head.manifest
    content = Act(flow, "read", "content", other.name, "", terms.business, manifest.partners)
    return content, content._replace(kind="events", category=manifest.category)


def _reads_health(graph: Graph) -> bool:
    return any(isinstance(step, Read) and step.source == "health" for step in graph.steps)


def _category(fact: str) -> str:
    return fact.partition(".")[0]
