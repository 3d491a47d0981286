"""Runs a log on a fleet of real devices, and measures the result."""

from homebody.simulate.ranking import recommend
from homebody.simulate.recommender import simulate
from homebody.simulate.result import Recommendations, Result, Statistics, Trained
from homebody.simulate.statistics import stats
from homebody.simulate.training import train

__all__ = [
    "Recommendations",
    "Result",
    "Statistics",
    "Trained",
    "recommend",
    "simulate",
    "stats",
    "train",
]
