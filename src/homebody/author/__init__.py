"""Tools for writing an app: read its folder, pack it, and try it on one device."""
