"""Loads an app inside the sandbox and turns the device's calls into its callbacks."""

import linecache
import random
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import msgspec
import numpy as np

from homebody.core import calls
from homebody.sdk import _content
from homebody.sdk._context import Context, Sparse

Ask = Callable[[bytes], bytes]


def load(files: Mapping[str, memoryview]) -> Callable[[bytes, Ask], bytes]:
    for name, data in files.items():
        if name.startswith("content/"):
            _content.loaded[name.removeprefix("content/")] = data
    app = _execute("app.py", str(files["app.py"], "utf-8"))

    def handle(request: bytes, ask: Ask) -> bytes:
        call = msgspec.msgpack.decode(request, type=calls.Call)
        # A child inherits the zygote's random state, which would be the same in every call.
        random.seed(call.seed)
        np.random.seed(call.seed)
        function, ctx = getattr(app, call.function), Context(call, ask)
        if call.callback == "task":
            return msgspec.msgpack.encode(_contribution(function(ctx)))
        return msgspec.json.encode(function(ctx, call.argument), enc_hook=_plain)

    return handle


def _execute(name: str, source: str) -> ModuleType:
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    module = sys.modules["app"] = ModuleType("app")
    exec(compile(source, name, "exec", dont_inherit=True), module.__dict__)
    return module


def _contribution(result: Any) -> calls.Contribution:
    if result is None:
        result = Sparse([], [])
    if isinstance(result, Sparse):
        indices = np.asarray(result.indices, "<i8").tobytes()
        return calls.Contribution(indices, np.asarray(result.values, "<f8").tobytes())
    return calls.Contribution(None, np.asarray(result, "<f8").tobytes())


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"A result must be plain JSON data, not {type(value).__name__}.")
