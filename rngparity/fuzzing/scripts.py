"""A symptom as a script that fails by itself, and needs only the libraries at fault.

There may be several ways to show one, plainest first. A worker runs them, and the first that fails is kept.
"""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rngparity.backends.executor import Spelling
from rngparity.core.verdicts import Cause
from rngparity.fuzzing.symptoms import Symptom, Wrong, shared_outputs
from rngparity.fuzzing.targets import Target
from rngparity.programs import Program, function, fusion_source
from rngparity.programs.evaluation import coarsest_eps
from rngparity.programs.fusion import shielded
from rngparity.programs.inputs import EXAMPLE_SOURCE, example_sources

_GRADIENTS = """\
def gradients(outputs, inputs):
    roots = {at: output for at, output in enumerate(outputs) if output.requires_grad}
    cotangents = [example(root.shape, at).to(root) for at, root in roots.items()]
    torch.autograd.backward(list(roots.values()), cotangents)
    return [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs if x.requires_grad]
"""


@dataclass(frozen=True)
class _Writer:
    """Writes the parts of one script. Its variants are `program`, or else `first` and `second`."""

    target: Target
    programs: Sequence[Program]
    seed: int

    @property
    def names(self) -> list[str]:
        return ["program"] if len(self.programs) == 1 else ["first", "second"]

    @property
    def is_raw(self) -> bool:
        return not self.target.executor.front_end.takes_any_function

    @property
    def reseed(self) -> str:
        return f"torch.manual_seed({self.seed})"

    @property
    def tolerance(self) -> str:
        share = max(2e-4, 4 * max(map(coarsest_eps, self.programs)))
        return f"rtol={share:.1g}, atol={share:.1g}"

    def call(self, result: str, variant: int = 0, *, compile: bool = True) -> list[str]:
        """Statements that leave a seeded call's inputs in `args` and its outputs in `result`."""
        program, name = self.programs[variant], self.names[variant]
        tensors = example_sources(program.inputs, self.target.executor.device)
        inputs = [f"args = [{', '.join(tensors)}]"]
        if len(inputs[0]) > 100:
            inputs = ["args = [", *(f"    {tensor}," for tensor in tensors), "]"]
        if not compile:
            return [*inputs, self.reseed, f"{result} = {name}(*args)"]
        compiled = f"{name}().execute" if self.is_raw else _spelling(self.target).expression.format(name)
        return [*inputs, f"compiled = {compiled}", self.reseed, f"{result} = {self.again}"]

    @property
    def again(self) -> str:
        if not self.is_raw:
            return "compiled(*args)"
        return (
            f"compiled([*args, {self.seed}, 0])" if self.target.parts.numbers_its_draws else "compiled(args)"
        )

    def close(self, observed: str, expected: str, *, dtypes: bool = True) -> str:
        unchecked = "" if dtypes else ", check_dtype=False"
        return f"torch.testing.assert_close({observed}, {expected}, {self.tolerance}{unchecked})"

    def script(self, body: Sequence[str], *helpers: str) -> str:
        named = list(zip(self.programs, self.names, strict=True))
        if self.is_raw:
            imports = ["import torch", fusion_source.IMPORT]
            explicit = self.target.parts.numbers_its_draws
            named = [(shielded(p) if self.target.parts.pin else p, name) for p, name in named]
            functions = [fusion_source.definition(p, explicit=explicit, name=name) for p, name in named]
        else:
            imports = [*function.imports(self.programs[0]), *_spelling(self.target).imports]
            functions = [function.definitions(program, name) for program, name in named]
        imports.sort(key=lambda line: (line.startswith("from"), line))
        parts = ["\n".join(imports) + "\n", *functions, *helpers, EXAMPLE_SOURCE, "\n".join(body) + "\n"]
        return "\n\n".join(parts)


def _reference_to(target: Target, *, moving: bool = False) -> tuple[str, tuple[str, ...]]:
    """The source of the unpinned executor as rngparity's functions take it, and the imports for that.

    Unless it is `moving`, the script puts its tensors on the device by itself.
    """
    name = replace(target.parts, pin=None, cuda=moving and target.parts.cuda)
    if name.is_users and not name.cuda:
        return name.base.replace(":", "."), (f"import {name.base.partition(':')[0]}",)
    return repr(str(name)), ()


def _spelling(target: Target) -> Spelling:
    executor, imports = _reference_to(target)
    if target.parts.pin:
        return Spelling(
            f"rngparity.pin({{0}}, {executor}, {target.parts.pin!r})", ("import rngparity", *imports)
        )
    if target.parts.is_users:
        return Spelling(f"{executor}.compile({{0}})", imports)
    through_rngparity = Spelling(f"rngparity.executor({executor}).compile({{0}})", ("import rngparity",))
    return target.executor.spelling or through_rngparity


def with_heading(script: str, heading: str) -> str:
    """The script below its heading, which is in comments so that no compiler's message can become code."""
    lines = [re.sub(r"[\x00-\x1f]", " ", line) for line in heading.splitlines()]
    wrapped = [part for line in lines for part in (textwrap.wrap(line, 108) if len(line) > 140 else [line])]
    return "".join(f"# {line}".rstrip() + "\n" for line in wrapped) + script


def scripts(target: Target, symptom: Symptom, seed: int) -> Iterator[str]:
    """The scripts that may show a symptom without `check`, plainest first."""
    kind, program = symptom.kind, symptom.case.first
    w = _Writer(target, symptom.case.programs, seed)
    trains = program.requires_grad and not w.is_raw
    if kind.detail is Wrong.UNSCREENED or (w.is_raw and target.parts.pin == "eager"):
        return  # the second is another fusion, which only rngparity builds
    if kind.cause is Cause.CRASHED:
        yield w.script(w.call("outputs"))
        if trains:
            yield w.script([*w.call("outputs"), "gradients(outputs, args)"], _GRADIENTS)
    elif len(w.programs) == 2:
        yield _between_variants(w)
    elif kind.property == "replay":
        yield w.script([*w.call("outputs"), w.reseed, w.close(w.again, "outputs")])
    elif kind.property == "fresh":
        yield w.script([*w.call("outputs"), f"assert not all(map(torch.equal, outputs, {w.again}))"])
        if symptom.draws:  # other draws may be fresh
            shown = _Writer(target, [program.returning(dict.fromkeys(symptom.draws + program.outputs))], seed)
            yield shown.script([*shown.call("outputs"), f"assert not torch.equal(outputs[0], {w.again}[0])"])
    elif kind.property == "backward" and kind.cause is Cause.REDRAWN:
        yield _redrawn(w)
    elif kind.property == "independence":
        yield from _merged(w, symptom) if len(symptom.draws) > 1 else ()
    elif kind.detail is Wrong.TYPES:
        types = ", ".join(
            f"({t.shape}, torch.{t.dtype})" for t in (program.types[v] for v in program.outputs)
        )
        check = f"assert types == [{types}], types"
        yield w.script([*w.call("outputs"), "types = [(tuple(t.shape), t.dtype) for t in outputs]", check])
    else:
        if not w.is_raw and (target.executor.matches_eager or not program.live_draws) and not symptom.streams:
            yield from _against_eager(w, gradients=kind.detail is Wrong.GRADIENTS)
        if symptom.streams.keys() >= {*program.live_draws}:
            yield _against_reference(w, symptom)


def through_check(target: Target, symptom: Symptom, seed: int) -> str:
    """A script that calls `check`, for a symptom that no plain script shows."""
    program, kind, (executor, imports) = symptom.case.first, symptom.kind, _reference_to(target, moving=True)
    properties = None if kind.cause is Cause.CRASHED else [kind.property]
    options = f"executors=[{executor}], properties={properties}, seed={seed}, pin={target.parts.pin!r}"
    lines = [*imports, "import rngparity"]
    lines += ["from rngparity.programs import Input, Program, Step", ""]
    lines += [f"# {line}".rstrip() for line in function.definitions(program).splitlines()]
    return "\n".join([*lines, f"p = {program!r}", f"rngparity.assert_parity(p.fn, p.args, {options})", ""])


def _between_variants(w: _Writer) -> str:
    first, second = w.programs
    pairs = [
        (first.outputs.index(value), second.outputs.index(value)) for value in shared_outputs(first, second)
    ]
    checks = [w.close(f"two[{b}]", f"one[{a}]") for a, b in pairs]
    return w.script([*w.call("one", 0), "", *w.call("two", 1), "", *checks])


def _redrawn(w: _Writer) -> str:
    body = [
        *w.call("outputs"),
        "expected = gradients(outputs, args)",
        "",
        *w.call("outputs"),
        "torch.rand(100, device=args[0].device)  # other code draws between forward and backward",
        w.close("gradients(outputs, args)", "expected"),
    ]
    return w.script(body, _GRADIENTS)


def _against_eager(w: _Writer, *, gradients: bool) -> Iterator[str]:
    eager, own = w.call("expected", compile=False), w.call("outputs")
    if gradients:
        eager.append("expected = gradients(expected, args)")
        yield w.script([*eager, "", *own, w.close("gradients(outputs, args)", "expected")], _GRADIENTS)
        return
    yield w.script([*eager, "", *own, w.close("outputs", "expected")])
    following = "torch.rand(4, device=args[0].device)"
    check = w.close(following, "following") + "  # what the caller draws next"
    yield w.script([*eager, f"following = {following}", "", *own, check])


def _merged(w: _Writer, symptom: Symptom) -> Iterator[str]:
    program, pair = symptom.case.first, symptom.draws
    if program.shapes[pair[0]] == program.shapes[pair[1]]:
        is_mask = any(program.numbered_steps[draw].definition.role == "mask" for draw in pair)
        a, b = ("outputs[0] != 0", "outputs[1] != 0") if is_mask else ("outputs[0]", "outputs[1]")
        for returned in pair, dict.fromkeys(pair + program.outputs):
            showing = _Writer(w.target, [program.returning(returned)], w.seed)
            check = f'assert not torch.equal({a}, {b}), "two draws got the same numbers"'
            yield showing.script([*showing.call("outputs"), check])
    if not symptom.streams.keys() >= {*program.live_draws}:
        return
    same = f"all(torch.allclose(a.double(), b, {w.tolerance}) for a, b in zip(outputs, expected))"
    message = (
        f"{' and '.join(f's{draw}' for draw in pair)}, made of the same random numbers, give the outputs"
    )
    yield w.script([*_on_streams(w, symptom), f'assert not {same}, "{message}"'], _reference(program))


def _against_reference(w: _Writer, symptom: Symptom) -> str:
    body, reference = _on_streams(w, symptom), _reference(symptom.case.first)
    if symptom.kind.detail is not Wrong.GRADIENTS:
        return w.script([*body, w.close("list(outputs)", "list(expected)", dtypes=False)], reference)
    check = w.close("gradients(outputs, args)", "gradients(expected, wide)", dtypes=False)
    return w.script([*body, check], reference, _GRADIENTS)


def _reference(program: Program) -> str:
    return function.on_streams(program, "reference")


def _on_streams(w: _Writer, symptom: Symptom) -> list[str]:
    """Leaves the executor's results in `outputs`, and those in float64 on the same streams in `expected`."""
    program = symptom.case.first
    lines = [
        *w.call("outputs"),
        "",
        "wide = [x.detach().double().requires_grad_(x.requires_grad) for x in args]",
    ]
    for draw in program.live_draws:
        numbers = re.sub(r"(\.\d{6})\d+", r"\1", repr(symptom.streams[draw]))
        lines += textwrap.wrap(f"s{draw} = wide[0].new_tensor({numbers})", 108, subsequent_indent="    ")
    streams = "".join(f", s{draw}" for draw in program.live_draws)
    return [*lines, f"expected = reference(*wide{streams})"]
