"""Kills devices with SIGKILL at seeded points, and checks what each leaves on disk.

The kernel still writes out what a killed process gave it, so this does not test power loss.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import killing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, killing.laboratory(Path(folder, "lab")) as lab:
        try:
            seen = lab.kill(options.kills, options.seed)
        except killing.Fault as fault:
            sys.exit(f"After {lab.seen['kills']} kills, this no longer holds: {fault}")
    for name in "kills", *killing.PHASES, *sorted(seen.keys() - {"kills", *killing.PHASES}):
        print(f"{seen[name]:6,}  {name}")
    if missed := [phase for phase in killing.PHASES if not seen[phase]]:
        sys.exit(f"No kill landed in: {', '.join(missed)}. Ask for more kills.")
    print("Every promise held.")


if __name__ == "__main__":
    main()
