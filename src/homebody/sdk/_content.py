"""The app's signed content. It is public, so it can be read at import time, ahead of any call."""

from collections.abc import Mapping
from types import MappingProxyType

import jinja2

loaded: dict[str, memoryview] = {}

content: Mapping[str, memoryview] = MappingProxyType(loaded)
"""The files in the app's `content` folder, by their names within it."""


class Template:
    """A Jinja2 template from the content. Every value is escaped. Make it at import time."""

    def __init__(self, name: str) -> None:
        loader = jinja2.FunctionLoader(lambda n: str(content[n], "utf-8") if n in content else None)
        environment = jinja2.Environment(
            loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
        )
        self._template = environment.get_template(name)

    def render(self, **values: object) -> str:
        return self._template.render(values)
