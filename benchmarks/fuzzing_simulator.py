"""What a kernel costs on the simulated device, in CPU time.

    rngparity simulate benchmarks/fuzzing_simulator.py [--rival RUNNER.py]

Each kernel of some generated programs, and of a large unrolled reduction, is built in three ways. The PTX of
nvFuser's own text is then run by the interpreter and, if one is given, by a rival: a file whose `build(ptx)`
returns `launch(shape, arguments)`, such as one that translates PTX to C for gcc.
"""

import argparse
import ctypes
import os
import runpy
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from rngparity.fuzzing.clock import cpu_seconds
from rngparity.fuzzing.generating import ProgramSource
from rngparity.programs import Program, Step
from rngparity.programs.fusion import lower
from rngparity.simulator import is_installed, nvrtc, runtime
from rngparity.simulator.ptx.kernel import Kernel
from rngparity.strategies import basic_programs

LARGE = Program([(64, 96)], [Step("uniform", (0,)), Step("mul", (0, 1)), Step("outer_sum", (2,))], [3])
MOST_OF_THE_RIVALS = 0.5

seconds: Counter[str] = Counter()
_build = nvrtc.build


@contextmanager
def timed(what: str) -> Iterator[None]:
    start = cpu_seconds()
    yield
    seconds.update({what: cpu_seconds() - start})


def build_three_ways(source: str, options: Sequence[str]) -> nvrtc.Build:
    with tempfile.TemporaryDirectory() as empty, patch.dict(os.environ, XDG_CACHE_HOME=empty):
        for what in "NVRTC, as the simulator calls it", "the same, from the disk cache":
            with timed(what):
                _build(source, options)
    with patch.dict(os.environ, {nvrtc.VERBATIM: "1"}), timed("NVRTC, on nvFuser's own text"):
        return _build(source, options)


@dataclass(frozen=True)
class RunTwice:
    ptx: str
    rival: Callable[[str], Any] | None

    def launch(self, grid: list[int], block: list[int], arguments: int, *, shared_bytes: int) -> None:
        seconds["kernels"] += 1
        with timed("the interpreter"):
            Kernel(self.ptx).launch(grid, block, arguments, shared_bytes=shared_bytes)
        if self.rival is not None:
            with timed("the rival"):
                if self.rival(self.ptx)((ctypes.c_uint * 7)(*grid, *block, shared_bytes), arguments):
                    raise RuntimeError("the rival failed to run a kernel")


def run(program: Program) -> None:
    lower(program, offsets="explicit")(*(arg.cuda() for arg in program.args))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--examples", type=int, default=4)
    parser.add_argument("--rival", metavar="RUNNER.py")
    options = parser.parse_args()
    if not is_installed():
        parser.error("run it with `rngparity simulate`")
    rival = runpy.run_path(options.rival)["build"] if options.rival else None
    source = ProgramSource(basic_programs(max_draws=3, max_ops=5), 0, steer_to_cuts=False)
    generated = [source.program(number) for number in range(options.examples)]

    run(LARGE.returning([1]))  # builds the interpreter
    with (
        patch.object(nvrtc, "build", build_three_ways),
        patch.object(runtime, "_kernel", lambda ptx: RunTwice(ptx.decode(), rival)),
    ):
        for title, programs in ("generated programs", generated), ("an outer sum of 64 x 96", [LARGE]):
            seconds.clear()
            for program in programs:
                run(program)
            kernels = seconds.pop("kernels")
            print(f"{title}: seconds for each of {kernels} kernels")
            for what, total in seconds.items():
                print(f"  {total / kernels:7.3f}  {what}")
            if rival:
                ratio = seconds["the interpreter"] / seconds["the rival"]
                verdict = "met" if ratio <= MOST_OF_THE_RIVALS else "missed"
                print(f"  the interpreter takes {ratio:.3f} of that time; {MOST_OF_THE_RIVALS} is {verdict}")


if __name__ == "__main__":
    main()
