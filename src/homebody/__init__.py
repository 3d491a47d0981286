"""Homebody: on-device personalization, with only differentially private results leaving."""
