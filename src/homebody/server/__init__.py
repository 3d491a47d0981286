"""The operator's service. It is not trusted: it only carries signed and sealed bytes."""

from homebody.server.service import Server

__all__ = ["Server"]
