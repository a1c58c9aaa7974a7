"""Which torch function, on which line and in which module, is running now."""

import inspect
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rngparity import simulator
from rngparity.core.blame import is_harness, under_test
from rngparity.core.draws import Line
from rngparity.core.portable import uniform_like
from rngparity.tracing.catalogue import Given, name_of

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

    _READS_VALUES = frozenset({"tolist", "numpy", "__array__", "__dlpack__"})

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
        self.current = TorchCall(self._count, name_of(func), func, Given(args, kwargs))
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


def _frames() -> Iterator[FrameType]:
    """From here out to the call of the program under test."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not under_test.__code__:
        yield frame
        frame = frame.f_back


def is_standard_library(file: str) -> bool:
    return file.startswith((_STANDARD, "<frozen")) and "site-packages" not in file


def is_bookkeeping(frame: FrameType) -> bool:
    """The recorder and the simulated device set generators too, which is not the program's doing."""
    return str(frame.f_globals.get("__name__")).startswith((str(__package__), simulator.__name__))


def current_place() -> Place:
    everything = list(_frames())
    frames = [f for f in everything if not is_harness(f.f_code.co_filename)]
    own = [
        f
        for f in frames
        if not f.f_code.co_filename.startswith(_TORCH) and not is_standard_library(f.f_code.co_filename)
    ]
    shown = (own or [f for f in frames if f.f_code.co_name == "forward"] or frames or everything)[0]
    call_impl = torch.nn.Module._call_impl.__code__
    return Place(
        Line(shown.f_code.co_filename, shown.f_lineno),
        tuple(Line(f.f_code.co_filename, f.f_lineno) for f in frames),
        tuple(f.f_locals["self"] for f in frames if f.f_code is call_impl),
        any(f.f_code is uniform_like.__code__ for f in everything),
    )
