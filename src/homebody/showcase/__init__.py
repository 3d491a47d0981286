"""`homebody demo --open`: a shop, its customer's device and the servers, all on loopback."""

from homebody import extras

extras.require("server", "fastapi", "uvicorn", "prometheus_client", "sqlalchemy")

from homebody.showcase.stage import Stage, staged  # noqa: E402

__all__ = ["Stage", "staged"]
