"""Where a worker's CPU time goes."""

import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rngparity import simulator

PARTS = ("executor", "simulator", "harness")


def cpu_seconds() -> float:
    """The CPU time of this process and of its finished children, such as Inductor's C++ compiler."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


class Clock:
    """Parts CPU time. What is neither marked as the executor's nor in simulated kernels is the harness's."""

    def __init__(self) -> None:
        self._start, self._executor = self._now(), 0.0

    @contextmanager
    def executor(self) -> Iterator[None]:
        start = self._now()
        try:
            yield
        finally:
            self._executor += self._since(start)[0]

    def seconds(self) -> dict[str, float]:
        outside_kernels, in_kernels = self._since(self._start)
        return dict(zip(PARTS, (self._executor, in_kernels, outside_kernels - self._executor), strict=True))

    def _since(self, start: tuple[float, float]) -> tuple[float, float]:
        outside, inside = self._now()
        return outside - start[0], inside - start[1]

    @staticmethod
    def _now() -> tuple[float, float]:
        in_kernels = simulator.seconds_in_kernels()
        return cpu_seconds() - in_kernels, in_kernels
