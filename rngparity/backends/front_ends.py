"""Front ends: how an executor takes a program in, and so how the program's draws can be got out of it.

To expose a draw is to return it beside the program's own outputs.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from rngparity.core.blame import own_code, under_test
from rngparity.core.draws import Exposure, ObservedDraw, Site, chosen_draws, spread
from rngparity.core.trees import Path, follow
from rngparity.tracing.dynamo import Observation
from rngparity.tracing.function_calls import CallExposer
from rngparity.tracing.recording import Recording
from rngparity.tracing.replay import align

Compile = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class Request:
    """One variant of a program, to be compiled.

    Attributes:
        paths: Where each output lies in the result of `fn`.
        outputs: Those to return, in order. None leaves the result as it is.
        recording: Gives what the program draws in eager.
    """

    fn: Callable[..., Any]
    paths: Mapping[str, Path]
    outputs: tuple[str, ...] | None
    exposure: Exposure | None
    recording: Callable[[], Recording]


class Returned(NamedTuple):
    """A compiled function's result, parted. `extras` counts the outputs that were added."""

    result: Any
    draws: list[ObservedDraw]
    extras: int


@dataclass(frozen=True)
class Compiled:
    """A variant as a front end has compiled it.

    Attributes:
        function: What the executor's `compile` returned.
        outputs: The names of the flat tuple that the program now returns, or None for its own result.
        uses_dynamo: The draws lie in Dynamo's graphs, and are exposed as those compile, or run in eager.
    """

    function: Callable[..., Any]
    outputs: tuple[str, ...] | None
    split: Callable[[Any, Observation], Returned] = lambda result, _: Returned(result, [], 0)
    uses_dynamo: bool = False


@dataclass(frozen=True)
class FrontEnd:
    """The operations of a front end.

    Attributes:
        takes_any_function: Otherwise it takes generated programs only.
        if_opaque: What to expose draws with first, should the executor show neither a graph nor a trace.
    """

    compile: Callable[[Compile, Request], Compiled]
    takes_any_function: bool = True
    if_opaque: "FrontEnd | None" = None


@runtime_checkable
class WrapsThunder(Protocol):
    """A function that adds its own transform to a `thunder.jit` function, if `jitted` is one."""

    jitted: Any

    def wrap_jitted(self, jitted: Any) -> None: ...


def is_jitted(function: Any) -> bool:
    """Whether `thunder.jit` returned the function."""
    return hasattr(function, "_lc_cd")


def _selecting(fn: Callable[..., Any], paths: Sequence[Path] | None) -> Any:
    """A new function, or module, that calls `fn` and returns the outputs at `paths`.

    Its code object is its own, because Dynamo keeps what it compiles on the code object.
    """
    steps = None if paths is None else [tuple(map(tuple, path)) for path in paths]  # plain, for compilers

    def select(result: Any) -> Any:
        return result if steps is None else tuple([follow(result, path) for path in steps])  # type: ignore[arg-type]

    def program(*args: Any, **kwargs: Any) -> Any:
        return select(fn(*args, **kwargs))

    class Selecting(torch.nn.Module):
        def __init__(self, model: torch.nn.Module) -> None:  # no closure: Dynamo keeps classes for good
            super().__init__()
            self.model = model

        def forward(self, /, *args: Any, **kwargs: Any) -> Any:
            return select(self.model(*args, **kwargs))

    entry: Any = Selecting.forward if isinstance(fn, torch.nn.Module) else program
    entry.__code__ = entry.__code__.replace()
    return Selecting(fn) if isinstance(fn, torch.nn.Module) else program


def _checked_compile(compile: Compile, fn: Callable[..., Any]) -> Callable[..., Any]:
    function = compile(fn)
    if not callable(function):
        raise TypeError(f"compile() returned {type(function).__name__}, not a callable")
    return function


def _compile_plain(compile: Compile, request: Request) -> Compiled:
    paths = None if request.outputs is None else [request.paths[name] for name in request.outputs]
    return Compiled(under_test(_checked_compile, compile, _selecting(request.fn, paths)), request.outputs)


def _jitted_in(function: Any) -> Any:
    return function.jitted if isinstance(function, WrapsThunder) else function


def _in_dynamo(plain: Compiled) -> Compiled:
    def split(result: Any, seen: Observation) -> Returned:
        return Returned(result, seen.observed_draws, seen.extras)

    return replace(plain, split=split, uses_dynamo=True)


def _in_thunder(plain: Compiled, exposure: Exposure | None) -> Compiled:
    if exposure is None:
        return plain
    from rngparity.tracing.thunder_traces import exposed

    function, split = exposed(_jitted_in(plain.function), exposure)
    if isinstance(plain.function, WrapsThunder):  # a pin comes last, as it hides the draws
        plain.function.wrap_jitted(function)
        function = plain.function
    return Compiled(function, plain.outputs, lambda result, _: Returned(*split(result)))


def _compile_for_dynamo(compile: Compile, request: Request) -> Compiled:
    return _in_dynamo(_compile_plain(compile, request))


def _compile_for_thunder(compile: Compile, request: Request) -> Compiled:
    return _in_thunder(_compile_plain(compile, request), request.exposure)


def _compile_and_detect(compile: Compile, request: Request) -> Compiled:
    plain = _compile_plain(compile, request)
    return (
        _in_thunder(plain, request.exposure) if is_jitted(_jitted_in(plain.function)) else _in_dynamo(plain)
    )


def _require_values(result: Any, wanted: int, *, exactly: bool = False) -> None:
    if not isinstance(result, Sequence):
        raise TypeError(f"it returned {type(result).__name__}, where the program returns a tuple")
    if len(result) < wanted or (exactly and len(result) > wanted):
        raise ValueError(f"it returned {len(result)} values, where the program returns {wanted}")


def _compile_torch_calls(compile: Compile, request: Request) -> Compiled:
    """The executor is given a function that returns one flat tuple: the outputs, then the extras."""
    exposure, names = request.exposure, request.outputs or tuple(request.paths)
    if exposure is None:
        return _compile_plain(compile, request)
    recording = request.recording()
    sites: list[tuple[Site, int | None]] = []  # noted when the function runs, or is traced

    @own_code()
    def extras_of(exposer: CallExposer, own: tuple[Any, ...]) -> list[Tensor]:
        draw_of = {id(value): index for index, (_, value) in align(recording, exposer.observed_draws).items()}
        values = [value for _, value in exposer.observed_draws if value is not None]
        live = recording.live_returning(request.outputs)
        extras = chosen_draws(exposure, values, [v for v in values if draw_of.get(id(v)) in live])
        places = {id(value): at for at, value in enumerate(extras)}
        sites[:] = [(site, places.get(id(value))) for site, value in exposer.observed_draws]
        if exposure.intermediates:
            extras += spread([value for value in exposer.intermediates if all(value is not o for o in own)])
        return extras

    def extended(fn: Callable[..., Any]) -> Callable[..., Any]:
        def program(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
            with CallExposer(exposure.decomposed) as exposer:
                own = fn(*args, **kwargs)
            return (*own, *extras_of(exposer, own))

        return program

    def split(result: Any, _: Observation) -> Returned:
        _require_values(result, len(names) + len({at for _, at in sites} - {None}))
        extras = result[len(names) :]
        draws = [(site, None if at is None else extras[at].detach()) for site, at in sites]
        return Returned(result[: len(names)], draws, len(extras))

    program = _selecting(request.fn, [request.paths[name] for name in names])
    if isinstance(program, torch.nn.Module):
        program.forward = extended(program.forward)
    else:
        program = extended(program)
    return Compiled(under_test(_checked_compile, compile, program), names, split)


def _compile_generated(compile: Compile, request: Request) -> Compiled:
    """A generated program is simply rewritten to return other values."""
    program, names = request.fn.program, request.outputs or tuple(request.paths)  # type: ignore[attr-defined]
    by_name = dict(zip(request.paths, program.outputs, strict=True))
    own = [by_name[name] for name in names]
    program, wanted = program.returning(own), []
    if request.exposure is not None:
        wanted = chosen_draws(request.exposure, program.draws, program.live_draws)
        if request.exposure.intermediates:
            wanted += spread(program.intermediates)
    returned = list(dict.fromkeys(own + wanted))
    sites = [Site(draw.op) for draw in request.recording().draws]

    def split(result: Any, _: Observation) -> Returned:
        _require_values(result, len(returned), exactly=True)
        values = dict(zip(returned, result, strict=True))
        draws = [(site, values.get(draw)) for site, draw in zip(sites, program.draws, strict=True)]
        return Returned(result[: len(own)], draws, len(wanted))

    return Compiled(under_test(compile, program.returning(returned).fn), names, split)


DYNAMO = FrontEnd(_compile_for_dynamo)
"""The graphs of `torch.compile`. Draws outside them, as all of eager's are, show as ATen kernels."""
THUNDER = FrontEnd(_compile_for_thunder)
"""The trace of `thunder.jit`."""
TORCH_CALLS = FrontEnd(_compile_torch_calls)
"""For an executor that runs or traces the Python function, whose torch calls a function mode then sees."""
GENERATED_PROGRAMS = FrontEnd(_compile_generated, takes_any_function=False)
"""For an executor that lowers the steps of an `rngparity.programs.Program` itself."""
DETECTED = FrontEnd(_compile_and_detect, if_opaque=TORCH_CALLS)
"""For a user's executor: whichever of the first three it turns out to have."""
