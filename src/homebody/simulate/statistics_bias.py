"""What bounding does to each metric, worked out from the raw log. None of it is private."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from homebody.apps.statistics.query import Key, Metric, Query, Term
from homebody.apps.statistics.rows import clamp, select, usable
from homebody.core.formats import Record

Events = Sequence[Sequence[Any]]


class Bias(Record, frozen=True):
    """A metric with no noise, as the mean over the reported groups that have data: from the raw
    log, and within the bounds. `largest` is the largest difference in any one group."""

    metric: str
    raw: float
    bounded: float
    largest: float


class Truth:
    """Exact metrics. A row that a device may sample out counts with its chance of staying."""

    def __init__(self, query: Query, bounded: bool) -> None:
        self._query, self._bounded = query, bounded
        self._groups: dict[Key, list[list[float]]] = defaultdict(list)  # users, weight, *values
        self.rows = self.skipped = 0

    def add(self, events: Events) -> None:
        query = self._query
        try:
            rows = select(query, events) if events else []
        except sqlite3.Error:  # as on a device, which then sends zeros and is counted there
            return
        groups = usable(query, rows)
        self.rows += len(rows)
        self.skipped += len(rows) - sum(map(len, groups.values()))
        for key, values in groups.items():
            user = row = 1.0
            if self._bounded:
                user = min(1, query.max_groups / len(groups))
                row = user * min(1, query.max_rows / len(values))
                values = [clamp(query, each) for each in values]
            self._groups[key] += ([user / len(values), row, *each] for each in values)

    def value(self, key: Key, metric: Metric) -> float | None:
        if key not in self._groups:
            return None
        table = np.array(self._groups[key])
        with np.errstate(all="ignore"):
            found = np.float64(self._term(table, metric.term))
            found /= self._term(table, metric.per) if metric.per else 1
        return float(found) if np.isfinite(found) else None

    def _term(self, table: NDArray[np.float64], term: Term) -> float:
        if not term.column:
            return float(table[:, 0 if term.kind == "users" else 1].sum())
        weights, x = table[:, 1], table[:, 2 + list(self._query.bounds).index(term.column)]
        if term.kind == "sum":
            return float(weights @ x)
        if term.kind == "quantile":
            return float(np.quantile(x, term.q, weights=weights, method="inverted_cdf"))
        mean = np.average(x, weights=weights)
        return float(mean if term.kind == "mean" else np.average((x - mean) ** 2, weights=weights))


def compare(
    query: Query, raw: Truth, bounded: Truth, rows: Iterable[dict[str, Any]]
) -> Iterable[tuple[str, float, float]]:
    """For each released row with data: its metric, raw and bounded."""
    metrics = {metric.name: metric for metric in query.metrics}
    for row in rows:
        key, metric = tuple(row[name] for name in query.group_by), metrics[row["metric"]]
        before, after = raw.value(key, metric), bounded.value(key, metric)
        if before is not None and after is not None:
            yield metric.name, before, after


def summarize(compared: Iterable[tuple[str, float, float]]) -> list[Bias]:
    pairs = defaultdict(list)
    for name, before, after in compared:
        pairs[name].append((before, after))
    biases = []
    for name, found in pairs.items():
        raw, bounded = np.mean(found, axis=0).tolist()
        biases.append(Bias(name, raw, bounded, max((b - a for a, b in found), key=abs)))
    return biases
