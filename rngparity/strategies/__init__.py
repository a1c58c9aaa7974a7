"""Hypothesis strategies of programs with several draws."""

from rngparity.strategies.api import basic_programs, programs

__all__ = ["basic_programs", "programs"]
