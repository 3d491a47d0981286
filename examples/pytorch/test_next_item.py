from importlib.util import find_spec
from pathlib import Path

import pytest

from homebody.simulate import recommend, train

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="needs `pip install torch`")

ROUTE = ["tent", "stove", "lamp", "boots"]
EPSILON = 1000  # No privacy to speak of: at the app's own ε, noise would drown twelve devices.


def test_devices_teach_the_module_what_comes_next_and_then_serve_it(tmp_path):
    log, run = tmp_path / "log.csv", tmp_path / "run"
    # Each person has seen one step of the route, so nobody could learn all of it alone.
    rows = (f"{n},{ROUTE[(n + step) % 4]}\n" for n in range(12) for step in (0, 1))
    log.write_text("".join(["user,item\n", *rows]), "utf-8")

    trained = train(Path(__file__).parent, log, epsilon=EPSILON, raise_caps=True, seed=0, out=run)

    assert trained.zero_reports == 0
    rankings = recommend(run, log, k=1).rankings
    assert rankings == {str(n): [ROUTE[(n + 2) % 4]] for n in range(12)}
