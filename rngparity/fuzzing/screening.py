"""The quick check of one program under one executor: a compile for each variant, and no more if all is well.

`check` must discover a function's draws. Here the program's form tells them, so each run can be decoded.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from rngparity.backends.nvfuser_segments import SegmentsUnreadable
from rngparity.core.evidence import is_recut
from rngparity.fuzzing import causes, crashes
from rngparity.fuzzing.cases import Case, Change, Kind, Symptom, are_comparable, change, shared_outputs
from rngparity.fuzzing.clock import PARTS, Clock
from rngparity.fuzzing.decoding import Assignment, decode, numbers_of, read_off
from rngparity.fuzzing.observing import Observed, observe
from rngparity.fuzzing.reference import Reference, error, is_wild
from rngparity.fuzzing.sources import PhiloxOffset
from rngparity.fuzzing.tables import described, side_by_side
from rngparity.fuzzing.targets import Target
from rngparity.programs import Program
from rngparity.programs.steps import TensorType

NOT_INTACT = Kind("segmentation", "unknown", "no intact Philox stream")
MISNUMBERED = Kind("segmentation", "unknown", "not the offset that was asked for")


@dataclass
class Screening:
    """Attributes:
    judged: How many variants were compiled, run and judged.
    contrasts, recut: The changes between the variants that were compared, and those that moved a cut.
    decoded: How many streams were traced to their place in the generator.
    """

    symptoms: list[Symptom] = field(default_factory=list)
    judged: int = 0
    contrasts: list[Change] = field(default_factory=list)
    recut: list[Change] = field(default_factory=list)
    decoded: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))

    def has_verdict(self, variants_wanted: int) -> bool:
        return bool(self.contrasts if variants_wanted > 1 else self.judged)


@dataclass(frozen=True)
class _Run:
    seen: Observed
    reference: Reference
    streams: Assignment | None

    @property
    def program(self) -> Program:
        return self.seen.program

    def output(self, value: int) -> Tensor:
        return self.seen.outputs[self.program.outputs.index(value)]


def screen(
    target: Target,
    variants: Sequence[Program],
    enough: int,
    seed: int,
    *,
    until_recut: bool = False,
    on_compile: Callable[[Program], None] = lambda _: None,
) -> Screening:
    """Run `enough` of the variants. Go on while there is no verdict or, if asked, all were cut alike."""
    screener = _Screener(target, seed, on_compile)
    found, runs = screener.found, list[_Run]()
    for tried, variant in enumerate(variants, start=1):
        if run := screener.run(variant):
            if earlier := next((each for each in runs if are_comparable(each.program, variant)), None):
                screener.contrast(earlier, run)
            runs.append(run)
        if tried >= enough and found.has_verdict(enough) and (found.recut or not until_recut):
            break
    found.seconds = screener.clock.seconds()
    return found


class _Screener:
    def __init__(self, target: Target, seed: int, on_compile: Callable[[Program], None]) -> None:
        self.found, self.clock = Screening(), Clock()
        self._target, self._seed, self._on_compile = target, seed, on_compile
        self._executor = target.executor

    def run(self, program: Program) -> _Run | None:
        """Judge one variant by itself. None if there is nothing to compare."""
        seen = self._observe(program)
        if seen is None:
            return None
        eager = self._eager(program) if self._target.executor.matches_eager else None
        reference = Reference(program)
        hints = [eager.streams] if eager and eager.streams and self._target.pin == "eager" else []
        streams = decode(program, reference, seen.outputs, seen.sources, hints)
        if (
            streams is None
            and is_wild(seen.outputs)
            and is_wild((eager or self._eager(program)).seen.outputs)
        ):
            return None
        run = _Run(seen, reference, self._reveal(seen, reference) if streams is None else streams)
        self.found.judged += 1
        self.found.decoded += sum(stream.place is not None for stream in (run.streams or {}).values())
        self.found.symptoms += self._of_calls(run)
        if run.streams is not None:
            self.found.symptoms += self._of_streams(run, run.streams)
            self.found.symptoms += self._of_gradients(run, run.streams)
            self.found.symptoms += self._against_eager(eager, run) if eager else ()
        return run

    def contrast(self, first: _Run, second: _Run) -> None:
        changed = change(first.program, second.program)
        recut = is_recut(first.seen.cuts, second.seen.cuts)
        self.found.contrasts.append(changed)
        self.found.recut += [changed] * recut
        if first.streams is None or second.streams is None:  # reported already
            return
        promise = "requires_grad" if changed == "requires_grad" else "segmentation" if recut else "outputs"
        titles = described(first.program), described(second.program)
        for cause, message in self._differences(first, second, titles):
            by_order = cause.name == "reordered" and changed == "output order"
            kind = Kind(promise, cause.name, changed if by_order else _ops(first.program, cause))
            self.found.symptoms.append(
                Symptom(kind, Case((first.program, second.program)), message, cause.draws)
            )

    def _observe(self, program: Program) -> Observed | None:
        self._on_compile(program)
        try:
            seen = observe(self._target, program, self._target.device, self._seed, self.clock)
        except SegmentsUnreadable:
            raise
        except (Exception, SystemExit) as failure:
            self.found.symptoms.append(crashes.crash(program, crashes.message_of(failure)))
            return None
        expected = [program.types[value][:2] for value in program.outputs]
        if (types := [TensorType.of(output)[:2] for output in seen.outputs]) != expected:
            message = f"the outputs' shapes and dtypes are {types}, not {expected}"
            self.found.symptoms.append(
                Symptom(Kind("values", "miscompiled", "types"), Case((program,)), message)
            )
            return None
        return seen if seen.compiled else None

    def _eager(self, program: Program) -> _Run:
        untrained = program.requiring_grad(())
        seen = observe(Target("eager"), untrained, self._target.device, self._seed, Clock())
        reference = Reference(untrained)
        return _Run(seen, reference, decode(untrained, reference, seen.outputs, seen.sources))

    def _reveal(self, seen: Observed, reference: Reference) -> Assignment | None:
        """No known streams give the outputs. Return the draws too, to tell streams from arithmetic."""
        program = seen.program
        revealing = program.returning(dict.fromkeys(program.outputs + program.live_draws))
        shown = seen if revealing == program else self._observe(revealing)
        if shown is None:
            message = (
                "no known streams give the outputs, and the program does not run with its draws returned"
            )
            self.found.symptoms.append(Symptom(Kind("values", "unknown"), Case((program,)), message))
            return None
        streams = read_off(revealing, shown.outputs, shown.sources)
        if not Reference(revealing).gives(numbers_of(streams), shown.outputs):
            errors = Reference(revealing).errors(numbers_of(streams), shown.outputs)
            worst = program.name(revealing.outputs[errors.index(max(errors))])
            message = f"given the draws that it returns, {worst} is off by {max(errors):.2%} of its scale"
            self.found.symptoms.append(_miscompiled("outputs", revealing, message, streams))
            return None
        found = decode(program, reference, seen.outputs, seen.sources, [streams])
        if found is None:
            message = "returning the draws changes the outputs, which no known streams give without them"
            kind = Kind("outputs", "unknown", "marked outputs")
            self.found.symptoms.append(Symptom(kind, Case((program, revealing)), message))
        return found

    def _of_calls(self, run: _Run) -> Iterator[Symptom]:
        seen, case, tolerance = run.seen, Case((run.program,)), run.reference.tolerance
        if max(map(error, seen.outputs, seen.replayed_outputs)) > tolerance:
            yield Symptom(
                Kind("replay", "unknown"), case, "the same seed gives other outputs on a later call"
            )
        if run.program.live_draws and all(map(Tensor.equal, seen.outputs, seen.next_outputs)):
            message = "the next call gives the same outputs"
            yield Symptom(Kind("fresh", "frozen"), case, message, run.program.live_draws)

    def _of_streams(self, run: _Run, streams: Assignment) -> Iterator[Symptom]:
        program, case = run.program, Case((run.program,))
        literal = {draw: stream.numbers.tolist() for draw, stream in streams.items()}
        for pair in causes.twins(streams):
            kind = Kind("independence", "merged", _ops(program, causes.Cause("merged", pair)))
            message = f"{' and '.join(map(program.name, pair))} get the same stream"
            yield Symptom(kind, case, f"{message}\n{self._table([('', run)])}", pair, literal)
        is_numbered = self._target.mode in ("explicit", "pin_philox")
        if unknown := [draw for draw in streams if streams[draw].place is None]:
            if self._executor.record_segments or is_numbered:
                yield Symptom(NOT_INTACT, case, self._table([("", run)]), tuple(unknown), _due(run))
        elif is_numbered and (wrong := [d for d in streams if streams[d].place != program.draws.index(d)]):
            yield Symptom(MISNUMBERED, case, self._table([("", run)]), tuple(wrong), _due(run))

    def _of_gradients(self, run: _Run, streams: Assignment) -> Iterator[Symptom]:
        seen, program = run.seen, run.program
        if not seen.gradients:
            return
        changes = map(error, seen.gradients.values(), seen.replayed_gradients.values())
        if max(changes) > run.reference.tolerance:
            inside = [draw for draw in program.live_draws if program.numbered_steps[draw].checkpointed]
            kind = Kind("backward", "redrawn", "in a checkpoint" * bool(inside))
            message = "other draws between forward and backward change the gradient"
            yield Symptom(kind, Case((program,)), message, tuple(inside) or program.live_draws)
        elif wrong := run.reference.wrong_gradients(numbers_of(streams), seen.gradients):
            worst = max(wrong, key=wrong.__getitem__)
            message = f"the gradient of {program.name(worst)} is off by {wrong[worst]:.2%} of its scale"
            yield _miscompiled("gradients", program, message, streams)

    def _against_eager(self, eager: _Run, run: _Run) -> Iterator[Symptom]:
        program, differences = run.program, list(self._differences(eager, run, ("eager", self._target.name)))
        for cause, message in differences:
            yield Symptom(
                Kind("eager", cause.name, _ops(program, cause)), Case((program,)), message, cause.draws
            )
        if not differences and run.seen.end != eager.seen.end:
            unused = tuple(draw for draw in program.draws if draw not in program.live)
            is_dropped = unused and len(run.seen.sources) < len(eager.seen.sources)
            kind = Kind("eager", "dropped") if is_dropped else Kind("eager", "unknown", "final state")
            yield Symptom(kind, Case((program,)), "the generator does not end where eager leaves it", unused)

    def _differences(self, a: _Run, b: _Run, titles: Sequence[str]) -> Iterator[tuple[causes.Cause, str]]:
        """The verdict is the outputs': draws that play equal parts may swap their streams unseen."""
        if a.streams is None or b.streams is None:
            return
        limits = [
            dict(zip(r.program.outputs, r.reference.limits(numbers_of(s)), strict=True))
            for r, s in ((a, a.streams), (b, b.streams))
        ]
        errors = {
            value: error(a.output(value), b.output(value)) for value in shared_outputs(a.program, b.program)
        }
        differing = [value for value in errors if errors[value] > limits[0][value] + limits[1][value]]
        if differing:
            table = self._table(list(zip(titles, (a, b), strict=True)))
            message = (
                f"{a.program.name(differing[0])} differs by {errors[differing[0]]:.0%} of its scale\n{table}"
            )
            found = causes.causes(a.program, a.streams, b.streams, b.reference.tolerance)
            yield from ((cause, message) for cause in found)

    def _table(self, runs: Sequence[tuple[str, _Run]]) -> str:
        implicit = not self._executor.front_end.takes_any_function and self._target.mode is None
        return side_by_side([(title, run.seen, run.streams) for title, run in runs], in_launch_order=implicit)


def _due(run: _Run) -> dict[int, Any]:
    """The streams of draws that take the call's Philox offsets in program order."""
    program, offsets = (
        run.program,
        [source for source in run.seen.sources if isinstance(source, PhiloxOffset)],
    )
    taking = program.draws if len(offsets) >= len(program.draws) else program.live_draws
    due = {
        draw: next(source.streams(program.numbered_steps[draw], program.types[draw])).numbers.tolist()
        for draw, source in zip(taking, offsets, strict=False)
    }
    return due if due.keys() >= set(program.live_draws) else {}


def _miscompiled(what: str, program: Program, message: str, streams: Assignment) -> Symptom:
    literal = {draw: stream.numbers.tolist() for draw, stream in streams.items()}
    return Symptom(Kind("values", "miscompiled", what), Case((program,)), message, streams=literal)


def _ops(program: Program, cause: causes.Cause) -> str:
    """These causes lie in how an executor treats one op, so each op's fault is another."""
    if cause.name not in ("merged", "layout", "algorithm"):
        return ""
    return " and ".join(sorted({program.numbered_steps[draw].op for draw in cause.draws}))
