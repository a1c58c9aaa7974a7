"""Lower a program to an ordinary Python function."""

from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any

from rngparity.core.codegen import function_from_source, publish

if TYPE_CHECKING:
    from rngparity.programs.form import Program


def imports(program: "Program") -> list[str]:
    if any(step.checkpointed for step in program.steps):
        return ["import torch", "from torch.utils.checkpoint import checkpoint"]
    return ["import torch"]


def module_source(program: "Program") -> str:
    return "\n".join(imports(program)) + "\n\n\n" + definitions(program)


def definitions(program: "Program", name: str = "program") -> str:
    """A function for each checkpoint, and then the one called `name`."""
    # With the types in it, programs that differ only in shape get different file names. Dynamo would
    # otherwise take them for one function, and make the second one's shapes dynamic.
    body = ["# " + ", ".join(f"{program.name(value)}: {given}" for value, given in enumerate(program.inputs))]
    blocks = []
    for run in _runs(program):
        first = program.numbered_steps[run[0]]
        if first.after_break:
            body.append("torch._dynamo.graph_break()")
        if not first.checkpointed:
            body += (_statement(program, value) for value in run)
            continue
        given, results = _crossing(program, run)
        block = f"{name}_block{run[0]}"
        arguments, returned = _listed(program, given), _listed(program, results)
        statements = [_statement(program, value) for value in run]
        blocks.append(define(block, arguments, [*statements, f"return {returned}"]))
        body.append(f"{returned} = checkpoint({block}, {arguments}, use_reentrant=False)")
    inputs = _listed(program, range(len(program.inputs)))
    return "\n\n".join([*blocks, define(name, inputs, [*body, _return(program)])])


def on_streams(program: "Program", name: str) -> str:
    """A function of the inputs and of a stream for each live draw, which rounds no more than they do."""
    streams = [f"s{draw}" for draw in program.live_draws]
    body = [
        f"{program.name(value)} = "
        + step.on_stream([*map(program.name, step.arguments)], f"s{value}", rounding=False)
        for value, step in program.numbered_steps.items()
        if value in program.live
    ]
    inputs = _listed(program, range(len(program.inputs)))
    return define(name, ", ".join([inputs, *streams]), [*body, _return(program)])


def define(name: str, arguments: str, body: Iterable[str]) -> str:
    return f"def {name}({arguments}):\n" + "".join(f"    {line}\n" for line in body)


def lower(program: "Program") -> Callable[..., Any]:
    source, scope = module_source(program), dict[str, Any]()
    function = function_from_source(source, "program", scope)
    for defined in scope.values():
        if isinstance(defined, FunctionType) and defined.__globals__ is scope:
            vars(defined)["_lines"] = _Published(defined, source)
    vars(function)["program"] = program
    return function


class _Published:
    """cloudpickle erases a function's file name. Kept as an attribute, this gives it back on arrival."""

    def __init__(self, function: Callable[..., Any], source: str) -> None:
        self._arguments = function, source
        publish(function, source)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Published, self._arguments


def _runs(program: "Program") -> Iterator[list[int]]:
    """The steps, parted at each graph break and at each edge of a checkpoint."""
    run: list[int] = []
    for value, step in program.numbered_steps.items():
        if run and (step.after_break or step.checkpointed != program.numbered_steps[run[0]].checkpointed):
            yield run
            run = []
        run.append(value)
    yield from filter(None, [run])


def _crossing(program: "Program", run: list[int]) -> tuple[list[int], list[int]]:
    """The values that go into a run of steps, and those that come out."""
    steps = program.numbered_steps
    given = {argument for value in run for argument in steps[value].arguments if argument < run[0]}
    later = {argument for value, step in steps.items() if value > run[-1] for argument in step.arguments}
    return sorted(given), [value for value in run if value in later or value in program.outputs] or run[-1:]


def _statement(program: "Program", value: int) -> str:
    step = program.numbered_steps[value]
    statement = f"{program.name(value)} = {step.expression([*map(program.name, step.arguments)])}"
    return f"{statement}  # the raw fusion is cut here" if value in program.cuts else statement


def _listed(program: "Program", values: Iterable[int]) -> str:
    return ", ".join(map(program.name, values))


def _return(program: "Program") -> str:
    returned = _listed(program, program.outputs)
    return f"return {returned}" if len(program.outputs) > 1 else f"return ({returned},)"
