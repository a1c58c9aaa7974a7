"""The guard: snapshot, seed and restore every generator that a program can draw from."""

from rngparity.generators.guarding import Guard, checked_seed, fingerprints, guard, set_state, state_of
from rngparity.generators.kinds import NUMPY_GLOBAL, PYTHON_GLOBAL, is_generator

__all__ = [
    "NUMPY_GLOBAL",
    "PYTHON_GLOBAL",
    "Guard",
    "checked_seed",
    "fingerprints",
    "guard",
    "is_generator",
    "set_state",
    "state_of",
]
