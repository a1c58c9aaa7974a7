"""Seeing the processes that `torch.multiprocessing.spawn` starts, as Lightning's `ddp_spawn` does too."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rngparity.compat.patches import patched

Target = Callable[..., Any]


@contextmanager
def wrapping_spawned(wrap: Callable[[Target, int], Target]) -> Iterator[None]:
    """`wrap` is given what the processes are to run and their number, and says what they run instead."""

    def start(original: Target, fn: Target, args: Any = (), nprocs: int = 1, *rest: Any, **named: Any) -> Any:
        return original(wrap(fn, nprocs), args, nprocs, *rest, **named)

    with (
        patched(torch.multiprocessing, "start_processes", start),
        patched(sys.modules["torch.multiprocessing.spawn"], "start_processes", start),
    ):
        yield
