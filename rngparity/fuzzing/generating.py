"""A campaign's programs and their variants. Program n of a seed is the same whatever came before it."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence

import hypothesis
from hypothesis import strategies as st

from rngparity.backends.executor import Executor
from rngparity.core.errors import UsageError
from rngparity.programs import Program
from rngparity.strategies import programs

# Weights of (max_draws, max_ops). The cost of compiling grows faster than size, so most programs are small.
_SIZES = {(2, 4): 5, (3, 5): 7, (3, 7): 3, (4, 8): 3, (5, 10): 1, (8, 12): 1}
_BYTES = 4096
_ATTEMPTS = 200


def mixed_sizes() -> st.SearchStrategy[Program]:
    sized = {size: programs(max_draws=size[0], max_ops=size[1]) for size in _SIZES}
    return st.sampled_from(list(Counter(_SIZES).elements())).flatmap(sized.__getitem__)


class ProgramSource:
    """The programs of one seed, by number.

    Hypothesis is fed random bytes, because its own search mutates earlier examples and repeats much of each.
    """

    def __init__(self, strategy: st.SearchStrategy[Program], seed: int, *, steer_to_cuts: bool) -> None:
        self._seed, self._steer_to_cuts = seed, steer_to_cuts
        self._drawn: list[Program] = []

        @hypothesis.settings(database=None, deadline=None)
        @hypothesis.given(strategy)
        def keep(program: Program) -> None:
            self._drawn.append(program)

        self._feed = keep.hypothesis.fuzz_one_input  # type: ignore[attr-defined]

    def program(self, number: int) -> Program:
        chance = random.Random(f"{self._seed} {number}")
        for _ in range(_ATTEMPTS):
            self._feed(chance.randbytes(_BYTES))
            if self._drawn:
                program = self._drawn.pop()
                if not isinstance(program, Program):
                    raise UsageError(f"the strategy must give generated programs, not {program!r:.80}")
                # Some single kernels stay: the order of draws within one matters too.
                if not self._steer_to_cuts or len(likely_kernels(program)) > 1 or chance.random() < 0.15:
                    return program
        raise UsageError(f"the strategy gave no program in {_ATTEMPTS} attempts")


def variants(program: Program, executor: Executor, chance: random.Random) -> list[Program]:
    """The same steps with what moves cuts changed, in a random order. None may change a stream."""
    found = list(_variants(program, executor, chance))
    chance.shuffle(found)
    return [variant for variant in dict.fromkeys(found) if variant != program]


def _variants(program: Program, executor: Executor, chance: random.Random) -> Iterator[Program]:
    outputs, inputs = program.outputs, range(len(program.inputs))
    yield program.returning(outputs[::-1])
    if len(outputs) > 1:
        kept = chance.sample(outputs, chance.choice([1, len(outputs) - 1]))
        yield program.returning(value for value in outputs if value in kept)
    if hidden := [value for value in (*program.draws, *program.intermediates) if value not in outputs]:
        extended = list(outputs)
        extended.insert(chance.randint(0, len(outputs)), chance.choice(hidden))
        yield program.returning(extended)
    inner = [value for value in hidden if value in program.live]
    if inner and not executor.front_end.takes_any_function:
        yield program.cut_after([chance.choice(inner)])
    if executor.has_autograd and program.is_differentiable:
        yield program.requiring_grad(() if program.requires_grad else inputs)
        yield program.requiring_grad(() if program.requires_grad else [chance.choice(inputs)])


def likely_kernels(program: Program) -> frozenset[object]:
    """A guess at what nvFuser cannot put in one kernel: different reductions, and what a boundary parts."""
    steps = {value: step for value, step in program.numbered_steps.items() if value in program.live}
    read = {operand for step in steps.values() for operand in step.operands}
    marks: set[object] = {value for value in program.cuts if value not in program.draws}
    for value, step in steps.items():
        if step.definition.role in ("reduction", "normalisation"):
            marks.add((step.op.removesuffix("_keepdim"), step.parameter))
        elif step.op == "matmul" or (step.op == "boundary" and value in read):
            marks.add(value)
    reduced = {value for value, step in steps.items() if step.definition.role == "reduction"}
    sizes = {
        program.types[v].size for v in program.outputs if program.returning([v]).live.isdisjoint(reduced)
    }
    return frozenset(marks | {("pointwise", size) for size in sizes})


def likeliest_recut_first(program: Program, variants: Sequence[Program]) -> list[Program]:
    kernels = likely_kernels(program)
    return sorted(variants, key=lambda variant: likely_kernels(variant) == kernels)
