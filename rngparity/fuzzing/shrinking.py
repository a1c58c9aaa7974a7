"""Shrink a case by editing the program itself.

Hypothesis's shrinker works on the choices behind a program, and needs hundreds of trials, of which each
is a compile here. Edits of the steps need a few dozen. Every edit makes `size` smaller, so the search ends.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from rngparity.core.errors import UsageError
from rngparity.fuzzing.symptoms import FuzzCase, Symptom, are_comparable
from rngparity.programs import Input, Program, Step
from rngparity.programs.inputs import LAYOUTS
from rngparity.programs.ops import DTYPES, OPS
from rngparity.programs.tameness import is_tame

Edit = Callable[[Program], Program]

_PLAIN_OPS = ("uniform", "mul", "add", "sub", "neg", "scale")
_PLAIN: dict[str, Any] = {"dtype": "float32", "layout": "contiguous"}
_SMALL = (4, 8)


def size(case: FuzzCase) -> tuple[int, ...]:
    steps, inputs = case.first.steps, [given for program in case.programs for given in program.inputs]
    return (
        len(steps),
        sum(len(program.outputs) + len(program.cuts) for program in case.programs),
        sum(step.checkpointed + step.after_break + list(OPS).index(step.op) for step in steps),
        len(inputs),
        sum(x.requires_grad + DTYPES.index(x.dtype) + list(LAYOUTS).index(x.layout) for x in inputs),
        sum(len(given.shape) * 1000 + given.type.size for given in inputs),
    )


def simpler(symptom: Symptom, start: int = 0) -> Iterator[tuple[int, FuzzCase]]:
    """Valid and tame cases one edit away, each with its edit's number. The boldest edits come first.

    They begin at number `start` and wrap around, since those that have just failed will mostly fail again.
    """
    case, edits = symptom.case, list(enumerate(_edits(symptom.case, symptom.draws)))
    for number, edit in edits[start:] + edits[:start]:
        edited = _applied(case, edit)
        if edited and size(edited) < size(case) and all(map(is_tame, edited.programs)):
            yield number, edited


def features(case: FuzzCase) -> frozenset[str]:
    """What sets a program apart from the plainest."""
    inputs = {word for given in case.first.inputs for word in (given.dtype, given.layout)}
    return frozenset(inputs.union(*map(_features_of, case.first.steps)) - {"float32", "contiguous"})


def without(case: FuzzCase, unwanted: Collection[str]) -> FuzzCase | None:
    """The case with one of these features taken out wholly, or None if none of them can be."""
    for feature in sorted(unwanted):
        rest = _applied(case, partial(_without_feature, feature))
        if rest and feature not in features(rest) and all(map(is_tame, rest.programs)):
            return rest
    return None


def _features_of(step: Step) -> set[str]:
    role = step.definition.role
    op = role if role in ("write", "alias", "reduction") else step.op
    present = {op: op not in _PLAIN_OPS, "checkpoint": step.checkpointed, "graph break": step.after_break}
    return {feature for feature in present if present[feature]}


def _without_feature(feature: str, program: Program) -> Program:
    if feature in DTYPES or feature in LAYOUTS:
        field = "dtype" if feature in DTYPES else "layout"
        return _with_inputs(program, None, **{field: _PLAIN[field]})
    if feature in ("checkpoint", "graph break"):
        return _with_steps(program, program.numbered_steps, checkpointed=False, after_break=False)
    for value, step in reversed(program.numbered_steps.items()):
        if feature in _features_of(step):
            program = _bypassing(program, value, step.arguments[0])
    return program


def _applied(case: FuzzCase, edit: Edit) -> FuzzCase | None:
    """The edited case, if it is valid, and its variants still differ and have an output in common."""
    try:
        edited = case.edited(edit)
        mentioned = {v for program in edited.programs for v in program.outputs}
        mentioned.update(v for program in edited.programs for step in program.steps for v in step.arguments)
        edited = edited.edited(lambda program: program.keeping({*mentioned, *program.numbered_steps}))
    except UsageError:
        return None
    first, last = edited.first, edited.programs[-1]
    are_variants = len(edited.programs) == 1 or (first.steps == last.steps and are_comparable(first, last))
    returns_results = all(min(program.outputs) >= len(program.inputs) for program in edited.programs)
    return edited if are_variants and returns_results else None


def _edits(case: FuzzCase, suspects: Collection[int]) -> Iterator[Edit]:
    program = case.first
    steps = program.numbered_steps
    outputs = list(dict.fromkeys(value for each in case.programs for value in each.outputs))

    def only(kept: Collection[int], spared: Collection[int]) -> Edit:
        needed = _needed(program, [*program.returning(kept).live, *spared])
        return lambda each: each.returning(v for v in each.outputs if v in kept).keeping(needed)

    if suspects:
        yield partial(_just_drawing, suspects)
    telling = [value for value in outputs if not program.returning([value]).live.isdisjoint(suspects)]
    selections = [[v] for v in telling or outputs] + [telling or outputs, outputs]
    selections += [[v for v in outputs if v != dropped] for dropped in outputs if len(outputs) > 1]
    for kept in selections:
        yield only(kept, suspects)
    yield lambda each: _with_inputs(_with_steps(each, steps, checkpointed=False, after_break=False), **_PLAIN)
    for value, step in reversed(steps.items()):
        for stand_in in dict.fromkeys([*reversed(step.arguments), 0]):
            yield partial(_cutting_out, value=value, stand_in=stand_in, spared=suspects)
    for value, step in reversed(steps.items()):
        yield partial(_bypassing, value=value, stand_in=step.arguments[0])
    for dropped in outputs:
        yield partial(_not_returning, dropped)
    for mark in "checkpointed", "after_break":
        for chosen in [steps, *([value] for value in steps)]:
            yield partial(_with_steps, values=chosen, **dict[str, Any]({mark: False}))
    for value, step in steps.items():
        alike = [name for name in _PLAIN_OPS if OPS[name].arity == step.definition.arity]
        plain = "uniform" if step.definition.is_draw else next(n for n in alike if not OPS[n].is_draw)
        for name in [plain, "add_"] if step.definition.role == "write" else [plain]:
            yield partial(_with_steps, values=[value], op=name, parameter=None)
    for value in range(1, len(program.inputs)):
        yield partial(_bypassing, value=value, stand_in=0)
    plain_input: dict[str, Any] = {**_PLAIN, "requires_grad": False}
    for field, plainest in plain_input.items():
        for position in [None, *range(len(program.inputs))]:
            yield partial(_with_inputs, position=position, **{field: plainest})
    yield lambda each: each.cut_after(())
    yield _on_small_matrices


def _needed(program: Program, values: Iterable[int]) -> set[int]:
    """The values and all that they refer to, if only for its shape."""
    needed = set(values)
    for value, step in reversed(program.numbered_steps.items()):
        if value in needed:
            needed.update(step.arguments)
    return needed


def _just_drawing(draws: Collection[int], program: Program) -> Program:
    """Only these draws, of the first input. Each output gives way to the draws that it depends on."""
    kept = sorted(draws)
    cones = [program.returning([output]).live for output in program.outputs]
    outputs = dict.fromkeys(1 + kept.index(draw) for cone in cones for draw in kept if draw in cone)
    return Program(
        program.inputs[:1], (replace(program.numbered_steps[d], arguments=(0,)) for d in kept), outputs
    )


def _not_returning(dropped: int, program: Program) -> Program:
    return program.returning(value for value in program.outputs if value != dropped)


def _bypassing(program: Program, value: int, stand_in: int) -> Program:
    """The program without a value. Whatever referred to it refers to an earlier one instead."""

    def renumbered(values: Iterable[int]) -> tuple[int, ...]:
        return tuple(stand_in if old == value else old - (old > value) for old in values)

    return Program(
        (given for at, given in enumerate(program.inputs) if at != value),
        (
            replace(step, arguments=renumbered(step.arguments))
            for at, step in program.numbered_steps.items()
            if at != value
        ),
        dict.fromkeys(renumbered(program.outputs)),
        dict.fromkeys(renumbered(program.cuts)),
    )


def _cutting_out(program: Program, value: int, stand_in: int, spared: Collection[int]) -> Program:
    """Bypass a step, and take along the steps that served only it."""
    users = {
        v: {u for u, step in program.numbered_steps.items() if v in step.arguments}
        for v in program.numbered_steps
    }
    gone = {value}
    for earlier in reversed(range(len(program.inputs), value)):
        is_wanted = earlier == stand_in or earlier in spared or earlier in program.outputs
        if users[earlier] and users[earlier] <= gone and not is_wanted:
            gone.add(earlier)
    for each in sorted(gone, reverse=True):
        program = _bypassing(program, each, stand_in if each == value else 0)
    return program


def _with_steps(program: Program, values: Collection[int], **changes: Any) -> Program:
    steps = (
        replace(step, **changes) if at in values else step for at, step in program.numbered_steps.items()
    )
    return replace(program, steps=tuple(steps))


def _with_inputs(program: Program, position: int | None = None, **changes: Any) -> Program:
    inputs = (replace(x, **changes) if position in (None, at) else x for at, x in enumerate(program.inputs))
    return replace(program, inputs=tuple(inputs))


def _on_small_matrices(program: Program) -> Program:
    def small(given: Input) -> Input:
        rank = max(len(each.shape) for each in program.inputs)
        shape = (_SMALL[0], 1) if given.shape[-1] == 1 else _SMALL if len(given.shape) == rank else _SMALL[1:]
        layout = "transposed" if given.layout == "channels_last" else given.layout
        return replace(given, shape=shape, layout=layout)

    return replace(program, inputs=tuple(map(small, program.inputs)))
