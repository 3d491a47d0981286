"""Homebody: on-device personalization, with only differentially private results leaving."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from homebody.business import Business
    from homebody.core.calls import Event
    from homebody.core.errors import HomebodyError, InputError, MachineError, Refused
    from homebody.device.device import Device
    from homebody.device.serving import Result

__all__ = [
    "Business",
    "Device",
    "Event",
    "HomebodyError",
    "InputError",
    "MachineError",
    "Refused",
    "Result",
]

# Loaded on first use: the sandbox imports this package too, and must stay small.
_HOMES = {
    "Business": "business",
    "Device": "device.device",
    "Result": "device.serving",
    "Event": "core.calls",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'homebody' has no attribute {name!r}")
    return getattr(import_module(f"homebody.{_HOMES.get(name, 'core.errors')}"), name)
