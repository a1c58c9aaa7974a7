"""What a program does in Python, unseen by torch: other generators, reseeding, and the objects it uses."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from rngparity.compat.patches import patched
from rngparity.generators import NUMPY_GLOBAL
from rngparity.tracing.calls import is_bookkeeping

_NUMPY_FUNCTIONS = [
    name for name in np.random.mtrand.__all__ if name.islower() and not name.endswith("bit_generator")
]
_METHODS_OF_OWNERS = frozenset({"_call_impl", "forward", "step", "zero_grad", "train"})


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
            if not isinstance(owner, random.Random | torch.Generator) or is_bookkeeping(frame):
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
