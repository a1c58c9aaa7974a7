"""The generated programs. Every executor gets the same ones."""

from functools import cache

import hypothesis

from rngparity.checking.known_faults import GENERATED
from rngparity.programs import Program
from rngparity.strategies import basic_programs
from rngparity.suite.fixed import SuiteProgram

ASKS = ("outputs", "segmentation")


@cache
def generated(seed: int, number: int) -> SuiteProgram:
    """Each has a search of its own, so it is the same however many others run, and in whichever process."""
    found: list[Program] = []

    @hypothesis.seed(f"{seed} {number}")
    @hypothesis.settings(
        max_examples=2,  # the first is always the simplest program
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(basic_programs())
    def keep(program: Program) -> None:
        found.append(program)

    keep()
    return SuiteProgram(GENERATED, found[-1].fn, found[-1].args, ASKS)
