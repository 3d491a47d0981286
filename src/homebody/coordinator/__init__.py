"""An independent party that checks evidence and holds one share of each round's key."""

from homebody.coordinator.keeper import Coordinator

__all__ = ["Coordinator"]
