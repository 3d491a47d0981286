import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from homebody.author import read_app
from homebody.sdk import Event, rho_for
from homebody.simulate.conditions import Conditions
from homebody.simulate.fleet import Person
from homebody.simulate.mirror import ask

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="needs `pip install torch`")

ROUTE = ["tent", "stove", "lamp", "boots"]
EPSILON = 1000  # No privacy to speak of: at the app's own ε, noise would drown twelve devices.


def test_devices_teach_the_module_what_comes_next_and_then_serve_it(tmp_path):
    folder = shutil.copytree(Path(__file__).parent, tmp_path / "app")
    source = (folder / "app.py").read_text("utf-8")
    (folder / "app.py").write_text(source.replace("epsilon=4", f"epsilon={EPSILON}"), "utf-8")
    # Each person has seen one step of the route, so nobody could learn all of it alone.
    people = [Person(n, [Event(ROUTE[n % 4]), Event(ROUTE[(n + 1) % 4])]) for n in range(12)]

    with Conditions(seed=0).world(rho_for(EPSILON, 1e-6)) as world:
        world.publish(*read_app(folder))
        run = world.start("learn")
        for number in range(4):
            world.repeat(run, number, people, last=False)
        world.publish_content(run, 3)
        mirror = world.mirror()

        def suggest(device, person):
            mirror.sync(device)
            return ask(device, "next-item", {})[0]

        answers = [each for some in world.visit("Serve", people, suggest, True) for each in some]

    assert answers == [ROUTE[(n + 2) % 4] for n in range(12)]
    assert not [warning for warning in world.warnings if "sent zeros" in warning]
