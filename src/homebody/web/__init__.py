"""HTTP plumbing that the services and their clients share. It needs the `server` extra."""

from importlib.util import find_spec

from homebody.core.errors import MachineError


def require_extra(*modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise MachineError(
                f"This needs {module}, which is not installed. In Homebody's folder, run: "
                "pip install '.[server]'"
            )


require_extra("httpx")
