"""Runs a log on a fleet of real devices, and measures the result."""

from homebody.simulate.recommender import recommend, simulate
from homebody.simulate.result import Result

__all__ = ["Result", "recommend", "simulate"]
