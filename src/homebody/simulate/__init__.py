"""Runs a log on a fleet of real devices, and measures the result."""
