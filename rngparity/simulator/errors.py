"""The simulator's own error and warning: it imports nothing from the rest of rngparity."""


class SimulatorError(RuntimeError):
    """The simulated device cannot start, or was asked for something that it does not model."""


class UnmodelledDrawWarning(UserWarning):
    """An eager draw follows the CUDA generator, but its numbers are not those of a GPU."""
