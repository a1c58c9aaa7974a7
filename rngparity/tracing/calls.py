"""What a program is doing in Python: which torch call, on which line, and with which other generators."""

import random
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from rngparity import simulator
from rngparity.compat.patches import patched
from rngparity.core.blame import is_harness, under_test
from rngparity.core.draws import Line
from rngparity.core.portable import uniform_like
from rngparity.generators import NUMPY_GLOBAL
from rngparity.tracing.catalogue import Given, name_of
from rngparity.tracing.flow import local_of
from rngparity.tracing.kernels import wraps_local_tensors

_NUMPY_FUNCTIONS = [n for n in np.random.mtrand.__all__ if n.islower() and not n.endswith("bit_generator")]
_METHODS_OF_OWNERS = frozenset({"_call_impl", "forward", "step", "zero_grad", "train"})
_TORCH = str(Path(torch.__file__).parent) + "/"
_STANDARD = sysconfig.get_path("stdlib") + "/"


@dataclass(frozen=True)
class TorchCall:
    """An outermost torch call. `number` tells two calls of one function apart."""

    number: int
    name: str
    function: Any
    given: Given


class CallTracker(TorchFunctionMode):
    """Knows the outermost torch call in progress."""

    # Whoever asks for a tensor's address, as a Triton kernel's launcher does, can read it unseen.
    _READS_VALUES = frozenset({"tolist", "numpy", "__array__", "__dlpack__", "data_ptr"})

    def __init__(self) -> None:
        super().__init__()
        self.current: TorchCall | None = None
        self.read_by_python: list[torch.Tensor] = []
        self._count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.current is not None:
            return func(*args, **kwargs)
        self._count += 1
        has_wrappers = wraps_local_tensors(map(type, (*args, *kwargs.values())))
        given = Given(*tree_map(local_of, (args, kwargs))) if has_wrappers else Given(args, kwargs)
        self.current = TorchCall(self._count, name_of(func), func, given)
        if self.current.name in self._READS_VALUES:
            self.read_by_python.append(args[0])
        try:
            return func(*args, **kwargs)
        finally:
            self.current = None


@dataclass(frozen=True)
class Place:
    """Where the program is.

    Attributes:
        stack: Every line of the program's own frames and of torch's, innermost first.
        modules: The modules being called, innermost first.
        portable: The call came through `rngparity.uniform_like`.
    """

    line: Line
    stack: tuple[Line, ...]
    modules: tuple[torch.nn.Module, ...]
    portable: bool


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames from this one out to the call of the program under test."""
    while frame is not None and frame.f_code is not under_test.__code__:
        yield frame
        frame = frame.f_back


def is_standard_library(file: str) -> bool:
    return file.startswith((_STANDARD, "<frozen")) and "site-packages" not in file


def is_programs_own(file: str) -> bool:
    """For a file of a place's stack: whether it is neither torch's nor the standard library's."""
    return not (file.startswith(_TORCH) or is_standard_library(file))


def _is_bookkeeping(frame: FrameType) -> bool:
    """Whether the frame is the recorder's or the simulated device's, which set generators too."""
    return str(frame.f_globals.get("__name__")).startswith((str(__package__), simulator.__name__))


def _of_program(frames: Iterable[FrameType]) -> Iterator[FrameType]:
    """The program's own frames and torch's."""
    return (frame for frame in frames if not is_harness(frame.f_code.co_filename))


def _line_of(frame: FrameType) -> Line:
    return Line(frame.f_code.co_filename, frame.f_lineno)


def _shown_line(frames: Iterable[FrameType], innermost: FrameType) -> Line:
    """The program's first line outside torch and the standard library, or the nearest thing to one."""
    passed = []
    for frame in frames:
        if is_programs_own(frame.f_code.co_filename):
            return _line_of(frame)
        passed.append(frame)
    return _line_of(([f for f in passed if f.f_code.co_name == "forward"] or passed or [innermost])[0])


def current_stack() -> Iterator[Line]:
    """The `stack` of the current place, read only as far as it is asked for."""
    return map(_line_of, _of_program(_frames(sys._getframe(1))))


def current_line() -> Line:
    """The `line` of the current place, without a walk through the frames beyond it."""
    caller = sys._getframe(1)
    return _shown_line(_of_program(_frames(caller)), caller)


def current_place() -> Place:
    # A frame that held itself would keep its callers' tensors until the garbage collector runs.
    everything = list(_frames(sys._getframe(1)))
    frames = list(_of_program(everything))
    call_impl = torch.nn.Module._call_impl.__code__
    return Place(
        _shown_line(frames, everything[0]),
        tuple(map(_line_of, frames)),
        tuple(f.f_locals["self"] for f in frames if f.f_code is call_impl),
        any(f.f_code is uniform_like.__code__ for f in everything),
    )


@dataclass(frozen=True)
class Listener:
    """The callbacks of `listening`. All but `drew` are called before the object has changed."""

    runs: Callable[[CodeType], None]
    uses: Callable[[object], None]
    reseeds: Callable[[object], None]
    drew: Callable[[str, object, tuple[int, ...]], None]


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    last_draw: list[FrameType | None] = [None]

    def on_python_draw(frame: FrameType, method: Any) -> None:
        # One call of `random.gauss` or `random.shuffle` is one draw, however many words it takes.
        outermost = None
        caller: FrameType | None = frame
        while caller is not None and caller.f_code.co_filename == random.__file__:
            outermost, caller = caller, caller.f_back
        if outermost is None or outermost is not last_draw[0]:
            name = method.__name__ if outermost is None else outermost.f_code.co_name
            listener.drew(f"random.{name}", method.__self__, ())
        last_draw[0] = outermost

    def profile(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            listener.runs(frame.f_code)
            if frame.f_code.co_name in _METHODS_OF_OWNERS:
                listener.uses(frame.f_locals.get("self"))
        elif event == "c_call":
            owner = getattr(argument, "__self__", None)
            if not isinstance(owner, random.Random | torch.Generator) or _is_bookkeeping(frame):
                return
            if argument.__name__ in ("random", "getrandbits"):
                listener.uses(owner)
                on_python_draw(frame, argument)
            elif argument.__name__ in ("seed", "setstate", "manual_seed", "set_state", "set_offset"):
                listener.uses(owner)
                listener.reseeds(owner)

    # NumPy's functions are compiled by Cython, and raise no profiling event.
    def spy(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if name in ("seed", "set_state"):
            listener.reseeds(NUMPY_GLOBAL)
        elif name != "get_state":
            listener.drew(f"numpy.random.{name}", NUMPY_GLOBAL, np.shape(result))
        return result

    with ExitStack() as stack:
        for name in _NUMPY_FUNCTIONS:
            stack.enter_context(patched(np.random, name, partial(spy, name)))
        stack.callback(sys.setprofile, sys.getprofile())
        sys.setprofile(profile)
        yield
