"""What the benchmarks share: the data folder, and a meter for a whole tree of processes."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

SHARED = Path(__file__).resolve().parents[2] / "shared"
MSWEB = SHARED / "data" / "msweb"
MSWEB_FILES = [
    *(MSWEB / "visits.csv", "--items", MSWEB / "areas.csv"),
    *("--test", MSWEB / "test_visits.csv"),
]


class Measured(NamedTuple):
    result: dict
    seconds: float
    busy_cores: float
    peak_mb: float


def tree_mb(root):
    """Proportional set size, which counts a page that processes share once."""
    total = 0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e6


def homebody(*arguments):
    """Run a command with --json. Busy cores are the whole machine's, so keep it otherwise idle."""
    command = [sys.executable, "-m", "homebody", *map(str, arguments), "--json"]
    started, peak = time.perf_counter(), 0.0
    psutil.cpu_percent()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        root = psutil.Process(child.pid)
        while True:
            try:
                output, _ = child.communicate(timeout=1)
                break
            except subprocess.TimeoutExpired:
                peak = max(peak, tree_mb(root))
    if child.returncode:
        sys.exit(f"This failed; run it to see why: {' '.join(command)}")
    cores = psutil.cpu_percent() / 100 * psutil.cpu_count()
    return Measured(json.loads(output), time.perf_counter() - started, cores, peak)
