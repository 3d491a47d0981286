"""What business code imports. See docs/apps.md."""

from homebody.core.calls import Event, Fact
from homebody.sdk._content import Template, content
from homebody.sdk._context import Context, Denied, Request, Sparse
from homebody.sdk._embeddings import Embeddings
from homebody.sdk._filter import Filter
from homebody.sdk._table import LockedTable

__all__ = [
    "Context",
    "Denied",
    "Embeddings",
    "Event",
    "Fact",
    "Filter",
    "LockedTable",
    "Request",
    "Sparse",
    "Template",
    "content",
]
