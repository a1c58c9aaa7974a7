"""Generated programs: their form, their ops and their lowerings."""

from rngparity.programs.form import Program
from rngparity.programs.inputs import Input
from rngparity.programs.steps import Step

__all__ = ["Input", "Program", "Step"]
