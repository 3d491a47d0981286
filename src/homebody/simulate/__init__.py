"""Runs a log on a fleet of real devices, and measures the result."""

from homebody.simulate.recommender import recommend, simulate
from homebody.simulate.result import Result
from homebody.simulate.statistics import Statistics, stats

__all__ = ["Result", "Statistics", "recommend", "simulate", "stats"]
