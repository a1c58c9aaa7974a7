"""Generated programs: their form, their ops and their lowerings."""

from rngparity.programs.form import Program, Step

__all__ = ["Program", "Step"]
