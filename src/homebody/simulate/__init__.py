"""Runs a log on a fleet of real devices, and measures the result."""

from homebody.simulate.recommender import recommend, simulate
from homebody.simulate.result import Result, Statistics, Trained
from homebody.simulate.statistics import stats
from homebody.simulate.training import train

__all__ = ["Result", "Statistics", "Trained", "recommend", "simulate", "stats", "train"]
