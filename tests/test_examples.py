import ast
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted(path.parent for path in Path(__file__).parents[1].glob("examples/*/app.toml"))
each_example = pytest.mark.parametrize("folder", EXAMPLES, ids=lambda folder: folder.name)


def test_the_examples_are_found():
    assert {"news", "offers"} <= {folder.name for folder in EXAMPLES}


@pytest.mark.parametrize(
    "folder",
    [
        pytest.param(each, id=each.name, marks=[pytest.mark.slow] * (each.name == "pytorch"))
        for each in EXAMPLES
    ],
)
def test_an_example_passes_its_own_tests(folder):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    done = subprocess.run([*command, "."], cwd=folder, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr


@each_example
def test_an_example_imports_only_the_sdk_and_apps_built_on_it(folder):
    modules = set()
    for path in set(folder.rglob("*.py")) - set(folder.glob("test_*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module or "")
    ours = {".".join(name.split(".")[:2]) for name in modules if name.split(".")[0] == "homebody"}
    assert ours - {"homebody.apps"} == {"homebody.sdk"}
