"""Private statistics from SQL that runs on each device. See docs/statistics.md."""

from homebody.apps.statistics.query import Metric, Query, read_query
from homebody.apps.statistics.rows import rows_to_contribution
from homebody.apps.statistics.task import contribute, estimate, graph, noise

__all__ = [
    "Metric",
    "Query",
    "contribute",
    "estimate",
    "graph",
    "noise",
    "read_query",
    "rows_to_contribution",
]
