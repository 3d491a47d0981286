"""An independent party. It holds a share of each enclave round's key, or sums split reports."""

from homebody.coordinator.aggregator import Aggregator
from homebody.coordinator.keeper import Coordinator

__all__ = ["Aggregator", "Coordinator"]
