"""The operator's console: read-only pages behind a login, with nothing about any one device."""

from homebody.server.console.health import Health
from homebody.server.console.login import Login
from homebody.server.console.routes import add

__all__ = ["Health", "Login", "add"]
