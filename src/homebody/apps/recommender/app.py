"""The recommender's device side. This one file ships in the bundle and runs in the sandbox.

Content: "catalogue" is a JSON list of item names. "model", present after training, holds `order`
(catalogue indices, most popular first) and, for a head of that order, `prior` and `weights`.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, filterfalse, islice
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load

from homebody.sdk import Context, Sparse, content

POPULAR_ITEMS = 128  # The most items that one device reports as used,
PAIRED_ITEMS = 32  # and the most whose pairs it reports.
DIAGONAL = 0.3  # Pairs are the scarce signal, so an item alone gets less of the norm.
_RECENT_EVENTS = 200

# Import runs ahead of each call, so work here keeps a request quick, but delays the next.
_NAMES = msgspec.json.decode(content.get("catalogue", b"[]"), type=list[str])
_MODEL: dict[str, NDArray[Any]] = (
    load(bytes(content["model"]))
    if "model" in content
    else {
        "order": np.arange(len(_NAMES)),
        "prior": np.zeros(0, np.int32),
        "weights": np.zeros((0, 0), np.int16),
    }
)
_HEAD = len(_MODEL["prior"])
_ROW = {_NAMES[index]: row for row, index in enumerate(_MODEL["order"][:_HEAD].tolist())}

# In row-major order, the lower triangle for n items is a prefix of that for more.
_HIGH, _LOW = np.tril_indices(PAIRED_ITEMS)
_SHAPE = np.where(_HIGH == _LOW, DIAGONAL, 1.0)
_NORMS = np.sqrt(np.cumsum(_SHAPE**2))


def popularity(ctx: Context) -> Sparse:
    """This user's newest items, as a vector of length 1 over the catalogue."""
    items = np.array(_recent_items(ctx)[:POPULAR_ITEMS], np.int64)
    return Sparse(items, np.full(len(items), max(len(items), 1) ** -0.5))


def pairs(ctx: Context, counted: bytes = b"") -> Sparse:
    """The pairs among this user's newest items, as a lower triangle of length 1.

    `counted` lists the catalogue indices to count, ascending. Empty means all of them.
    """
    items = np.array(_recent_items(ctx), np.int64)
    if counted:
        head = np.frombuffer(counted, "<u4")
        places = np.searchsorted(head, items)
        items = places[head.take(places, mode="clip") == items]
    items = np.sort(items[:PAIRED_ITEMS])
    cells = len(items) * (len(items) + 1) // 2
    row_starts = items * (items + 1) // 2
    indices = row_starts[_HIGH[:cells]] + items[_LOW[:cells]]
    return Sparse(indices, _SHAPE[:cells] / _NORMS[cells - 1])


def on_request(ctx: Context, params: Mapping[str, Any]) -> list[str]:
    """The best `k` items that the user has not seen, as if those in `ignore` never occurred."""
    k, ignore = _options(params)
    items = ctx.recent(_RECENT_EVENTS)
    recent = set(items) - ignore
    candidates = filterfalse(recent.__contains__, _ranking(recent))
    if len(items) < _RECENT_EVENTS:
        return list(islice(candidates, k))
    # Older events may hold any candidate. Growing batches keep the round trips few.
    found: list[str] = []
    size = 8 * k
    while len(found) < k and (batch := list(islice(candidates, size))):
        seen = ctx.seen(batch)
        seen -= ignore
        found += filterfalse(seen.__contains__, batch)
        size = min(4 * size, 1024)
    return found[:k]


def _options(params: Mapping[str, Any]) -> tuple[int, set[str]]:
    k, ignore = params.get("k", 10), params.get("ignore", [])
    if type(k) is not int or k < 0:
        raise ValueError("k must be a whole number, 0 or more.")
    if not isinstance(ignore, list | tuple) or not all(isinstance(name, str) for name in ignore):
        raise ValueError("ignore must be a list of item names.")
    return min(k, len(_NAMES)), set(ignore)


def _recent_items(ctx: Context) -> list[int]:
    """Distinct catalogue indices, newest first."""
    names = dict.fromkeys(event.item for event in reversed(ctx.events(limit=_RECENT_EVENTS)))
    index = _index()
    return [index[name] for name in names if name in index]


@functools.cache
def _index() -> dict[str, int]:
    return {name: index for index, name in enumerate(_NAMES)}


def _ranking(history: Iterable[str]) -> Iterator[str]:
    """The whole catalogue, best first. Sums are integers, so every device breaks ties alike."""
    rows = [_ROW[name] for name in history if name in _ROW]
    scores = _MODEL["prior"] + _MODEL["weights"][rows].sum(axis=0, dtype=np.int32)
    head, tail = _MODEL["order"][np.argsort(-scores, kind="stable")], _MODEL["order"][_HEAD:]
    return map(_NAMES.__getitem__, chain(head.data, tail.data))


next(_ranking(islice(_ROW, _RECENT_EVENTS)), None)  # A process's first ranking is its slowest.
