"""Builds content/excluded.filter from excluded.txt. Nothing in this folder goes into the bundle.

Whoever can guess an address can test it against the filter. `work` makes each guess slower.
"""

from pathlib import Path

from homebody.sdk import Filter

here = Path(__file__).resolve().parent
addresses = (here / "excluded.txt").read_text("utf-8-sig").lower().split()
(here.parent / "content" / "excluded.filter").write_bytes(Filter.build(addresses, work=10))
