"""Tools for writing an app: read its folder, pack it, and try it on one device."""

from homebody.author.folder import read_app

__all__ = ["read_app"]
