"""Runs a business's code in a process that the kernel confines. See docs/privacy.md."""

from homebody.sandbox._launch import START_SECONDS
from homebody.sandbox._probe import Check, probe
from homebody.sandbox._sandbox import Sandbox
from homebody.sandbox._types import AppFailure, Limits, Program

__all__ = ["START_SECONDS", "AppFailure", "Check", "Limits", "Program", "Sandbox", "probe"]
