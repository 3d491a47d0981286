"""Starts the services from their files. It needs the `server` extra."""

from homebody.web import require_extra

require_extra("fastapi", "uvicorn", "prometheus_client")

from homebody.deploy.local import LocalStack  # noqa: E402

__all__ = ["LocalStack"]
