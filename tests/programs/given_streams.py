"""Example programs, and what they give on nvFuser's Philox streams."""

from rngparity.fuzzing.reference import Reference
from rngparity.fuzzing.sources import PhiloxOffset

from rngparity.fuzzing.generating import ProgramSource
from rngparity.programs.evaluation import evaluate


def examples(strategy, count, seed=0):
    source = ProgramSource(strategy, seed, steer_to_cuts=False)
    return [source.program(number) for number in range(count)]


def streams_at(program, seed, offsets):
    """The k-th draw gets the stream at `offsets[k]`."""
    return {
        draw: next(
            PhiloxOffset(offset, seed).streams(program.numbered_steps[draw], program.types[draw])
        ).numbers
        for draw, offset in zip(program.draws, offsets, strict=True)
    }


def run_on_streams(program, seed, offsets):
    args = [arg.detach().double() for arg in program.args]
    return evaluate(program, args, streams_at(program, seed, offsets), rounding=False)


def is_given_by(program, seed, offsets, outputs):
    return Reference(program).gives(streams_at(program, seed, offsets), outputs)
