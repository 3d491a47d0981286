"""An app to train, whose model shows who took part, and a log for it."""

import numpy as np
from safetensors.numpy import load_file

USERS = 24
TOML = """
name = "adder"
version = 1
[reads]
events = "To add them up"
[tasks.learn]
graph = "learn"
"""
# Each user reports a 1 in a cell of their own, so the weights show who took part, and how often.
SOURCE = """
import numpy as np
from safetensors.numpy import save
from homebody import sdk

def mark(ctx, total):
    seat = int(ctx.events()[0].data["seat"])
    {fault}
    return np.eye({users})[seat]

def add(total, noised):
    return total + noised.values

def metrics(total):
    return {{"loss": float(1 / (1 + total.sum())), "odd": float("nan")}}

def weights(total):
    return save({{"total": total}})

def as_content(saved):
    return {{"model.safetensors": saved}}

def learn():
    g = sdk.Graph("train", repeats={rounds}, joins={joins})
    before = g.previous(g.constant(np.zeros({users})), "add")
    marks = g.on_device(mark, g.read(), before)
    total = g.post_process(add, before, g.aggregate(marks, size={users}, clip=1, rho={rho}, band=3))
    g.release(g.post_process(metrics, total, name="measure"), "metrics")
    saved = g.post_process(weights, total, name="save")
    g.release(saved, "weights")
    g.publish(g.post_process(as_content, saved))
    return g
"""
FAINT = 10_000


def write_log(folder):
    path = folder / "log.csv"
    path.write_text("user,seat\n" + "".join(f"u{n},{n}\n" for n in range(USERS)))
    return path


def write_app(parent, rounds=6, joins=2, rho=FAINT, fault=""):
    folder = parent / "adder"
    folder.mkdir(exist_ok=True)
    (folder / "app.toml").write_text(TOML)
    source = SOURCE.format(users=USERS, rounds=rounds, joins=joins, rho=rho, fault=fault)
    (folder / "app.py").write_text(source)
    return folder


def totals(out, result):
    return np.array([load_file(out / version.file)["total"] for version in result.curve])
