"""Pytest fixtures for app authors."""
