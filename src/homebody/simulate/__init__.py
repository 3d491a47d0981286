"""Runs a log on a fleet of real devices, and measures the result."""

from homebody.simulate.recommender import recommend, simulate
from homebody.simulate.result import Result, Trained
from homebody.simulate.statistics import Statistics, stats
from homebody.simulate.training import train

__all__ = ["Result", "Statistics", "Trained", "recommend", "simulate", "stats", "train"]
