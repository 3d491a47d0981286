"""Fuzzes the parsers that read another party's bytes. It needs `pip install atheris`.

A finding is any error but a HomebodyError, a warning, a call of over 10 s, or over 1 GB of memory.
Each is printed once, and its input is saved. The targets and their seeds are in tests/parsers.py.
"""

import argparse
import math
import os
import random
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import msgspec

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

FOUND = 3  # an exit status
EDGES = [
    *(
        sign * 2**n + step
        for n in (0, 15, 25, 31, 32, 53, 62)
        for sign in (1, -1)
        for step in (-1, 0)
    ),
    *(2**63 - 1, 2**63, 2**64 - 1, -(2**63), 256, 1024, 10**6),
    *(math.nan, math.inf, -math.inf, 1e308, 5e-324, 1e100, 1e-100, 0.5, -0.0),
    *(None, True, "", "\0", "é" * 99, b"", bytes(32), b"1e999", b'"\\ud800"', b'"\xff"', [], {}),
    *(b"[" * 5000 + b"]" * 5000, b"9" * 5000),
]


def mutate(value, chance, mutate_bytes):
    """Change one part of a message, however deep. Byte flips alone rarely leave one readable."""
    if isinstance(value, bytes):
        head, line, body = (
            value.partition(b"\n") if value[:9] == b"homebody/" else (b"", b"", value)
        )
        with suppress(msgspec.DecodeError, ValueError, TypeError, RecursionError):
            if isinstance(inner := msgspec.msgpack.decode(body), list | dict):
                return head + line + msgspec.msgpack.encode(mutate(inner, chance, mutate_bytes))
        return mutate_bytes(value) if chance.random() < 0.8 else chance.choice(EDGES)
    if value and isinstance(value, list | dict) and chance.random() < 0.97:
        places = list(value) if isinstance(value, dict) else range(len(value))
        place, other, roll = chance.choice(places), chance.choice(places), chance.random()
        if roll < 0.03:
            del value[place]
        elif roll < 0.06:
            value[place] = value[other]
        elif roll < 0.09 and isinstance(value, list):
            value += [value[place]] * chance.choice((1, 255))
        else:
            value[place] = mutate(value[place], chance, mutate_bytes)
        return value
    if isinstance(value, str) and chance.random() < 0.7:
        return mutate_bytes(value.encode()).decode(errors="replace")
    return chance.choice(EDGES)


def fuzz(name, seconds, scratch, saved):
    import atheris

    with atheris.instrument_imports(include=["homebody"]):
        import parsers
    read, seeds = parsers.TARGETS[name](parsers.Bench(scratch / "bench"))
    (corpus := scratch / "corpus").mkdir()
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    warnings.simplefilter("error")
    found, counts, end = set(), [0, 0], time.process_time() + seconds

    def one(data):
        counts[0] += 1
        try:
            counts[1] += parsers.accepts(read, data)
        except Exception as error:
            if (
                kind := (type(error), *traceback.extract_tb(error.__traceback__)[-1][:2])
            ) not in found:
                found.add(kind)
                (path := saved / f"{name}-{len(found)}").write_bytes(data)
                print(path, traceback.format_exc(-3)[-1500:], sep="\n", flush=True)
        if time.process_time() > end:
            print(f"{name}: {counts[0]:,} inputs, {counts[1]:,} accepted, {len(found)} findings")
            sys.stdout.flush()
            os._exit(FOUND if found else 0)

    def mutator(data, most, seed):
        chance = random.Random(seed)
        changed = chance.random() < 0.7 and mutate(
            data, chance, lambda part: atheris.Mutate(part, len(part) + chance.choice((1, 16)))
        )
        return changed[:most] if isinstance(changed, bytes) else atheris.Mutate(data, most)

    limits = "-seed=1", "-timeout=10", "-rss_limit_mb=1024", "-max_len=32768", "-len_control=0"
    arguments = [sys.argv[0], str(corpus), f"-artifact_prefix={saved}/{name}-", *limits]
    atheris.Setup(arguments, one, custom_mutator=mutator)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help="all of them by default")
    parser.add_argument("--seconds", type=float, default=45, help="of CPU, for each target")
    parser.add_argument("--inside", nargs=2, type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:  # libFuzzer never returns, so each target has a process of its own
        fuzz(options.targets[0], options.seconds, *options.inside)
    from parsers import TARGETS

    if unknown := set(options.targets) - TARGETS.keys():
        parser.error(f"no target {min(unknown)}. Choose from {', '.join(TARGETS)}")
    saved, failed = tempfile.mkdtemp(prefix="homebody-findings-"), []
    for name in options.targets or TARGETS:
        with tempfile.TemporaryDirectory() as scratch:
            command = [__file__, name, f"--seconds={options.seconds}", "--inside", scratch, saved]
            ended = subprocess.run([sys.executable, *command], stderr=subprocess.PIPE)
        if ended.returncode:
            failed.append(name)
            if ended.returncode != FOUND:
                print(ended.stderr[-3000:].decode(errors="replace"))
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}. The inputs are in {saved}.")
    Path(saved).rmdir()


if __name__ == "__main__":
    main()
