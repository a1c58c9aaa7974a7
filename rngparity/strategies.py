"""Hypothesis strategies of programs with several draws."""

from rngparity.programs.basic import basic_programs

programs = basic_programs

__all__ = ["basic_programs", "programs"]
