"""Examining the variants of one program: the screen for each, and `check`'s properties for its suspicions."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

from rngparity.backends.stream_models import NVFUSER
from rngparity.checking.examination import device_name
from rngparity.core.errors import HarnessError, ProgramError
from rngparity.core.evidence import is_recut
from rngparity.core.verdicts import Cause, Status
from rngparity.core.wording import table
from rngparity.diagnosis.causes import LabelledVariant
from rngparity.diagnosis.schedules import Schedule
from rngparity.diagnosis.stream_recovery import exposed_streams, recover_streams, schedule_of, suggest
from rngparity.fuzzing.clock import PARTS, Clock
from rngparity.fuzzing.screening import Screened, are_close, has_declared_types, screen
from rngparity.fuzzing.symptoms import (
    Change,
    Culprit,
    FaultKey,
    FuzzCase,
    Symptom,
    Wrong,
    are_comparable,
    change,
    crash,
    is_the_simulators,
    message_of,
    shared_outputs,
)
from rngparity.fuzzing.targets import Target
from rngparity.judging.contrasts import contrast, judge
from rngparity.judging.result import PropertyResult, Topic
from rngparity.programs import Program
from rngparity.programs.evaluation import Streams
from rngparity.programs.inputs import example_inputs
from rngparity.properties import PROPERTIES
from rngparity.report.findings import Finding
from rngparity.report.results import Outcome
from rngparity.running.reference import reference_for
from rngparity.running.subject import Run
from rngparity.running.trial import Crash, Trial
from rngparity.running.variants import Grad, Variant

NOT_INTACT = FaultKey("segmentation", Cause.UNKNOWN, "no intact Philox stream")
MISNUMBERED = FaultKey("segmentation", Cause.UNKNOWN, "not the offset that was asked for")
VAGUE_CAUSES = (Cause.MISCOMPILED, Cause.UNKNOWN, Cause.UNDECIDED)
"""Many faults share these, so they are told apart by what their shrunk programs still hold."""

_WILD = 1e3


@dataclass
class Examination:
    """What the variants of one program showed.

    Attributes:
        judged: How many variants were compiled, run and judged.
        contrasts, recut: The changes between the variants that were compared, and those that moved a cut.
        decoded: How many streams were traced to their place in the generator.
        judged_in_full: On how many variants the `values` property reached a verdict.
        is_in_doubt: A suspicion was neither confirmed nor cleared.
    """

    symptoms: list[Symptom] = field(default_factory=list)
    judged: int = 0
    contrasts: list[Change] = field(default_factory=list)
    recut: list[Change] = field(default_factory=list)
    decoded: int = 0
    judged_in_full: int = 0
    is_in_doubt: bool = False
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))

    def has_verdict(self, variants_wanted: int) -> bool:
        return not self.is_in_doubt and bool(self.contrasts if variants_wanted > 1 else self.judged)


@dataclass(frozen=True)
class _Examined:
    """One variant. `is_sound` says that it repeats and that known streams give its outputs."""

    program: Program
    trial: Trial
    screened: Screened
    schedule: Schedule | None
    is_sound: bool

    @property
    def run(self) -> Run:
        return self.trial.run(self.trial.baseline, self.trial.reference.seed)

    def outputs(self, values: Iterable[int]) -> list[Any]:
        return list(map(dict(zip(self.program.outputs, self.run.values.values(), strict=True)).get, values))


def examine(
    target: Target,
    variants: Sequence[Program],
    enough: int,
    seed: int,
    *,
    until_recut: bool = False,
    in_full: bool = False,
    on_step: Callable[[Program], None] = lambda _: None,
) -> Examination:
    """Run `enough` of the variants. Go on while there is no verdict or, if asked, all were cut alike.

    Args:
        in_full: Judge each variant's `values` whatever the screen says, and contrast none with another.
        on_step: Told of the variant before each compile and each property.
    """
    examined: list[_Examined] = []
    with ExitStack() as stack:
        examiner = _Examiner(target, seed, in_full, on_step, stack)
        found = examiner.found
        for tried, variant in enumerate(variants, start=1):
            if (one := examiner.alone(variant)) and not in_full:
                if earlier := next((e for e in examined if are_comparable(e.program, variant)), None):
                    examiner.together(earlier, one)
                examined.append(one)
            is_settled = found.has_verdict(enough) or found.is_in_doubt
            if tried >= enough and is_settled and (found.recut or not until_recut):
                break
    found.seconds = examiner.clock.seconds()
    return found


def _decided(outcome: Outcome) -> bool:
    """Whether a property has reached a verdict. A bug of ours in it is raised."""
    if outcome.harness_bugs:
        raise HarnessError(outcome.harness_bugs[0])
    return outcome.status not in (Status.ERROR, Status.INCONCLUSIVE)


@dataclass
class _Examiner:
    """The work of one `examine`. Trials stay open on `stack`, so that a contrast need not compile."""

    target: Target
    seed: int
    in_full: bool
    on_step: Callable[[Program], None]
    stack: ExitStack
    clock: Clock = field(default_factory=Clock)
    found: Examination = field(default_factory=Examination)

    def alone(self, program: Program) -> _Examined | None:
        """Judge one variant by itself. None if there is nothing to compare."""
        try:
            trial = self._trial(program, [self._grad(program)])
            screened = screen(trial, program, self.clock)
        except Crash as failure:
            culprit = Culprit.SIMULATOR if is_the_simulators(failure.original) else Culprit.EXECUTOR
            self.found.symptoms.append(crash(program, message_of(failure.original), culprit))
            return None
        except ProgramError as failure:  # a generated program runs in eager, unless the device lacks an op
            culprit = Culprit.SIMULATOR if is_the_simulators(failure) else Culprit.FUZZER
            self.found.symptoms.append(crash(program, message_of(failure), culprit))
            return None
        if trial.uncompiled or (not screened.is_decoded and _is_wild(trial)):
            return None
        _suggest(trial, trial.baseline, screened)
        findings, is_decided = self._findings(trial, program, screened)
        schedule, has_streams = screened.nearest, True
        if not screened.is_decoded:
            hypothesis = recover_streams(trial, trial.baseline)
            has_streams = hypothesis is not None
            schedule = schedule_of(hypothesis, self.seed) if hypothesis else None
        is_sound = has_streams and all(each.property != "replay" for each in findings)
        one = _Examined(program, trial, screened, schedule, is_sound)
        symptoms = [self._symptom(one, finding) for finding in findings]
        if is_sound:
            symptoms += self._misnumbered(one)
        elif not symptoms:
            symptoms = self._unexplained(one)
        self.found.symptoms += symptoms
        self.found.is_in_doubt |= not is_decided and not symptoms
        self.found.judged += 1
        if schedule is not None:
            self.found.decoded += len(program.live_draws)
        return one

    def together(self, first: _Examined, second: _Examined) -> None:
        """Judge two variants that must have the same streams."""
        changed = change(first.program, second.program)
        recut = is_recut(first.run.evidence.cuts or (), second.run.evidence.cuts or ())
        self.found.contrasts.append(changed)
        if recut:
            self.found.recut.append(changed)
        shared = shared_outputs(first.program, second.program)
        if not first.is_sound or not second.is_sound:  # that has been reported
            return
        if are_close(first.program, first.outputs(shared), second.outputs(shared)):
            return
        promise = "requires_grad" if changed == "requires_grad" else "segmentation" if recut else "outputs"
        case = FuzzCase((first.program, second.program))
        outcome = self._contrast(case, promise, [first, second])
        self.found.is_in_doubt |= not _decided(outcome)
        for finding in outcome.findings:
            symptom = _as_symptom(finding, case, self._table([first, second]))
            if finding.cause is Cause.REORDERED and changed == "output order":
                symptom = replace(symptom, kind=symptom.kind._replace(detail=changed))
            self.found.symptoms.append(symptom)

    def _grad(self, program: Program) -> Grad:
        return Grad.ON if program.requires_grad and self.target.executor.has_autograd else Grad.OFF

    def _trial(self, program: Program, modes: list[Grad]) -> Trial:
        """A trial in just these grad modes, in which just the inputs that the program says require grad."""
        executor = self.target.executor
        inputs = [(example_inputs(program.inputs, executor.device), dict[str, Any]())]
        reference = self.stack.enter_context(
            reference_for(replace(program).fn, inputs, self.seed, first_mode_only=True)
        )
        reference.modes, reference.subject.all_inputs_grad = modes, False
        # Shrinking shows where a miscompile begins.
        return Trial(
            reference, executor, every_cause=True, localizes=False, on_compile=lambda _: self.on_step(program)
        )

    def _findings(self, trial: Trial, program: Program, screened: Screened) -> tuple[list[Finding], bool]:
        """What the suspected properties find, and whether each of them reached a verdict."""
        suspects = screened.suspects | {"values"} if self.in_full else screened.suspects
        earlier, is_decided = list[tuple[Topic, Finding]](), True
        for name, promise in PROPERTIES.items():
            if name not in suspects:
                continue
            self.on_step(program)
            result = PropertyResult(trial, name, promise.topic, device_name(trial.reference), tuple(earlier))
            promise.judge(trial, result)
            is_decided &= _decided(outcome := result.outcome())
            if promise.topic is Topic.ARITHMETIC and outcome.status in (Status.PASS, Status.FAIL):
                self.found.judged_in_full += 1
            earlier += [(promise.topic, finding) for finding in outcome.findings]
        findings = [finding for _, finding in earlier]
        if miscompiles := [finding for topic, finding in earlier if topic is Topic.ARITHMETIC]:
            # Wrong arithmetic explains what other properties could not.
            findings = [*(each for each in findings if each.cause not in VAGUE_CAUSES), miscompiles[0]]
        return findings, is_decided

    def _contrast(self, case: FuzzCase, promise: str, examined: Sequence[_Examined]) -> Outcome:
        """Hold two programs against each other, as variants of one that returns the outputs of both."""
        values = list(dict.fromkeys(value for program in case.programs for value in program.outputs))
        modes = [grad for grad in Grad if grad in map(self._grad, case.programs)]
        trained = range(len(case.first.inputs)) if Grad.ON in modes else ()
        trial = self._trial(case.first.returning(values).requiring_grad(trained), modes)
        names = dict(zip(values, trial.reference.paths, strict=True))
        variants = [
            Variant(self._grad(each), tuple(names[value] for value in each.outputs), program=each)
            for each in case.programs
        ]
        for variant, one in zip(variants, examined, strict=False):
            trial.adopt(variant, one.trial)
            _suggest(trial, variant, one.screened)
        result = PropertyResult(trial, promise, PROPERTIES[promise].topic, device_name(trial.reference))
        with result.attempt():
            first, second = map(LabelledVariant, ("first", "second"), variants)
            headline = f"two variants get other random numbers ({change(*case.programs)})"
            judge(trial, result, contrast(trial, first, second), headline)
        return result.outcome()

    def _symptom(self, one: _Examined, finding: Finding) -> Symptom:
        program, topic = one.program, PROPERTIES[finding.property].topic
        symptom = _as_symptom(finding, FuzzCase((program,)), "")
        detail = symptom.kind.detail
        if topic is Topic.RECOMPUTATION and finding.cause is Cause.REDRAWN:
            inside = tuple(draw for draw in program.live_draws if program.numbered_steps[draw].checkpointed)
            symptom = replace(symptom, draws=inside or symptom.draws)
            detail = "in a checkpoint" if inside else ""
        elif finding.property not in one.screened.suspects:
            detail = Wrong.UNSCREENED
        elif topic is Topic.ARITHMETIC and not has_declared_types(program, one.run):
            detail = Wrong.TYPES
        elif topic in (Topic.ARITHMETIC, Topic.RECOMPUTATION):
            detail = Wrong.GRADIENTS if one.schedule and Grad.ON in one.trial.modes else Wrong.OUTPUTS
        is_like_eager = topic is Topic.EAGERS_STREAMS and one.trial.held_to_eager
        needs_streams = finding.cause in (*VAGUE_CAUSES, Cause.MERGED) and not is_like_eager
        streams = self._streams(one, topic) if needs_streams else {}
        return replace(symptom, kind=symptom.kind._replace(detail=detail), streams=_literal(streams))

    def _streams(self, one: _Examined, topic: Topic) -> Streams:
        """The streams that the draws got or, where a pin promises certain ones, should have got."""
        trial, program, screened = one.trial, one.program, one.screened
        schedule = screened.nearest if topic is Topic.EAGERS_STREAMS else one.schedule
        if schedule is not None:
            return screened.decoder.streams(schedule)
        exposed = exposed_streams(trial, trial.baseline)
        streams = exposed.replayed(self.seed)[1] if exposed else {}
        return {draw: streams[at].nan_to_num(1.0) for at, draw in enumerate(program.draws) if at in streams}

    def _unexplained(self, one: _Examined) -> list[Symptom]:
        """No streams that could be found give the outputs. Returning the draws may be what changes them."""
        program = one.program
        case = FuzzCase((program, program.returning(dict.fromkeys(program.outputs + program.live_draws))))
        if are_comparable(*case.programs):
            _decided(outcome := self._contrast(case, "outputs", [one]))
            if outcome.findings:
                return [_as_symptom(finding, case, "") for finding in outcome.findings]
        kind = FaultKey("values", Cause.UNDECIDED, Wrong.OUTPUTS)
        message = "no streams that could be established give the outputs"
        streams = _literal(self._streams(one, Topic.ARITHMETIC))
        return [Symptom(kind, FuzzCase((program,)), message, streams=streams)]

    def _misnumbered(self, one: _Examined) -> list[Symptom]:
        """What only the fuzzer asks of nvFuser: intact streams, and draw k at explicit offset k."""
        program, name, due = one.program, self.target.parts, one.screened.nearest
        if not self.target.executor.record_segments or name.pin is not None or due is None:
            return []
        if name.explicit:
            due = Schedule(tuple((at, NVFUSER) for at in range(len(program.draws))))
        kind, draws = NOT_INTACT, program.live_draws
        if one.schedule is not None:
            places = one.schedule.places
            moved = [draw for at, draw in enumerate(program.draws) if draw in draws and places[at] != at]
            kind, draws = MISNUMBERED, tuple(moved) if name.explicit else ()
        if not draws:
            return []
        streams = _literal(one.screened.decoder.streams(due))
        return [Symptom(kind, FuzzCase((program,)), self._table([one]), draws, streams)]

    def _table(self, examined: Sequence[_Examined]) -> str:
        """A column for each variant, with its segments and the stream that each draw got."""
        program, executor = examined[0].program, self.target.executor
        # Where nvFuser numbers the draws as it launches them, an offset tells a draw's segment.
        is_raw = not executor.front_end.takes_any_function
        in_launch_order = is_raw and not self.target.parts.numbers_its_draws
        rows = [["", *(_described(one.program) for one in examined)]]
        columns = [_segments(one, in_launch_order) for one in examined]
        for number, segments in enumerate(zip_longest(*columns, fillvalue=""), start=1):
            rows.append([f"segment {number}", *segments])
        unit = "offset" if executor.record_segments else "stream"
        places = [one.schedule.places if one.schedule else None for one in examined]
        for at, draw in enumerate(program.draws):
            cells = [_place(each, at, unit) for each in places]
            rows.append([f"{program.name(draw)} {program.numbered_steps[draw].op}", *cells])
        return "\n".join(table(rows, gap="   "))


def _place(places: dict[int, int] | None, draw: int, unit: str) -> str:
    return "not decoded" if places is None else f"{unit} {places[draw]}" if draw in places else "unused"


def _suggest(trial: Trial, variant: Variant, screened: Screened) -> None:
    if screened.nearest is not None:
        suggest(trial, variant, screened.nearest, fits=screened.is_decoded)


def _is_wild(trial: Trial) -> bool:
    """Whether even eager's outputs are too large at this seed for a comparison to mean anything."""
    outputs = trial.reference.run(Grad.OFF, trial.reference.seed).values.values()
    return not all(output.abs().max() < _WILD for output in outputs)


def _as_symptom(finding: Finding, case: FuzzCase, comparison: str) -> Symptom:
    program = case.first
    draws = tuple(program.draws[draw.index] for draw in finding.draws)
    # These causes lie in how an executor treats one op, so each op's fault is another.
    is_of_an_op = finding.cause in (Cause.MERGED, Cause.LAYOUT, Cause.ALGORITHM)
    ops = sorted({program.numbered_steps[draw].op for draw in draws}) if is_of_an_op else []
    kind = FaultKey(finding.property, finding.cause, " and ".join(ops))
    return Symptom(kind, case, f"{replace(finding, segments={})}\n{comparison}".rstrip(), draws)


def _literal(streams: Streams) -> dict[int, Any]:
    return {draw: stream.double().tolist() for draw, stream in streams.items()}


def _described(program: Program) -> str:
    parts = [f"returning {', '.join(map(program.name, program.outputs))}"]
    if trained := [program.name(value) for value, given in enumerate(program.inputs) if given.requires_grad]:
        parts.append(f"{', '.join(trained)} with grad")
    if program.cuts:
        parts.append(f"cut after {', '.join(map(program.name, program.cuts))}")
    return "; ".join(parts)


def _segments(one: _Examined, in_launch_order: bool) -> list[str]:
    slots = one.schedule.slots if one.schedule and in_launch_order else ()
    names, cells = [one.program.name(one.program.draws[at]) for at, _ in slots], []
    for segment in (segment for fusion in one.run.evidence.cuts or () for segment in fusion):
        own, names = names[: segment.draws], names[segment.draws :]
        cells.append(f"{segment}: {', '.join(own)}" if own else str(segment))
    return cells
