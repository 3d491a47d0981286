"""What business code imports."""

from homebody.core.calls import Event
from homebody.sdk._content import content
from homebody.sdk._context import Context, Sparse

__all__ = ["Context", "Event", "Sparse", "content"]
