"""The app's signed content. It is public, so it can be read at import time, ahead of any call."""

from collections.abc import Mapping
from types import MappingProxyType

loaded: dict[str, memoryview] = {}

content: Mapping[str, memoryview] = MappingProxyType(loaded)
"""The files in the app's `content` folder, by their names within it."""
