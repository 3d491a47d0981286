"""Trains a business's own app on a log, with a device for each user."""

import time as clock
from collections.abc import Callable, MutableMapping
from contextlib import nullcontext
from pathlib import Path

import msgspec
from msgspec.structs import replace

from homebody.author.folder import read_app
from homebody.core import budget
from homebody.core.errors import InputError
from homebody.core.formats import digest
from homebody.core.graph import Seal
from homebody.core.manifest import Manifest
from homebody.enclave.platform import measure
from homebody.simulate import folder, training_folder, training_plan
from homebody.simulate.conditions import Conditions, Progress
from homebody.simulate.fleet import Isolation
from homebody.simulate.result import Privacy, Trained, Version
from homebody.simulate.training_log import read_examples
from homebody.simulate.training_rounds import Training, cohort_count


def train(
    app: str | Path,
    log: str | Path,
    *,
    task: str | None = None,
    user: str | None = None,
    item: str | None = None,
    time: str | None = None,
    encoding: str = "utf-8",
    epsilon: float | None = None,
    delta: float = 1e-6,
    seal: Seal | None = None,
    raise_caps: bool = False,
    dropout: float = 0.0,
    isolation: Isolation = "pooled",
    network: bool = False,
    cluster: str | None = None,
    seed: int | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    progress: Progress | None = None,
    on_round: Callable[[Version, int], None] | None = None,
) -> Trained:
    """Run a task of the app in the folder `app`, round by round.

    The arguments are the options of `homebody train`. `progress` is as for `simulate`, and
    `on_round` is called with each new version of the model and the number of rounds.
    """
    started, out = clock.monotonic(), folder.writable(out)
    conditions = Conditions(
        isolation=isolation, network=network, cluster=cluster, seed=seed, progress=progress
    )
    budget.rho_for(1.0 if epsilon is None else epsilon, delta)  # refuses a bad one by name
    if resume and network:
        raise InputError(
            "The services of --network end with their run, and their keys too, so it can't be "
            "resumed. Leave out --resume or --network."
        )
    if not 0 <= dropout < 1:
        raise InputError(f"dropout must be at least 0 and below 1, not {dropout}.")
    if resume and out is None:
        raise InputError("--resume needs the run's folder. Name it with --out.")
    manifest, files = read_app(app)
    task = training_plan.choose_task(manifest, task)
    graph = manifest.tasks[task]
    if seal is not None:
        graph = training_plan.with_seal(graph, seal)
    if epsilon is not None:
        graph = training_plan.with_budget(graph, epsilon, delta)
    if not raise_caps:
        training_plan.check_affordable(graph, delta)
    manifest = replace(manifest, tasks=manifest.tasks | {task: graph})
    people = read_examples(log, user, item, time, encoding)
    warnings = list(people.rows.warnings)
    if len(people) < (count := cohort_count(graph)):
        warnings.append(
            f"{len(people):,} users can't fill {count:,} cohorts: some rounds are empty."
        )
    source = msgspec.msgpack.encode((files, Path(app, "app.toml").read_bytes()))
    inputs = {
        "app": digest(source).hex(),
        "log": people.digest(),
        "version of Homebody": measure().hex(),
        "--task": task,
        "--epsilon": str(epsilon and float(epsilon)),
        "--delta": str(delta),
        "--seal": str(seal),
        "--dropout": str(float(dropout)),
        "--isolation": isolation,
        "--network": str(network),
        "--cluster": str(cluster is not None),  # any cluster will do
        "--seed": str(seed),
    }
    if out and resume and (result := training_folder.finished(out, inputs)):
        return result
    rho, keys = training_plan.needs(graph)
    with (
        training_folder.running(out, inputs, resume) if out else nullcontext() as lasting,
        conditions.world(rho, keys, lasting) as world,
    ):
        notebook: MutableMapping[str, bytes] = {} if lasting is None else lasting
        # An app may compose its graph with random first weights, so the first manifest stands.
        first = notebook.setdefault("manifest", msgspec.msgpack.encode(manifest))
        world.publish(msgspec.msgpack.decode(first, type=Manifest), files)
        training = Training(world, task, notebook, delta, dropout, out, on_round)
        bundle = training.finish(people)
        last = training.curve[-1]
        result = Trained(
            app=manifest.name,
            task=task,
            devices=len(people),
            events=len(people.items),
            rounds=last.round,
            reports=sum(version.reports for version in training.curve),
            report_bytes=max(seen.report_bytes for seen in world.seen),
            zero_reports=world.zero_reports,
            seconds=round(clock.monotonic() - started, 2),
            warnings=warnings + world.warnings,
            privacy=Privacy(budget.epsilon_for(last.rho, delta), delta + keys, last.rho),
            protection=world.protection(),
            curve=training.curve,
            inputs=inputs,
        )
        if out:
            folder.save(out, result.to_dict(), {folder.BUNDLE: bundle})
    return result
