"""Whether `torch.compile` may compile during a pinned call.

Torch keeps one stance for the whole process, so calls that overlap in threads must agree on who restores it.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


class _Local(threading.local):
    wants_eager = False


_local = _Local()
_lock, _forcing = threading.Lock(), ExitStack()
_eager_threads = 0


@contextmanager
def stance(eager: bool) -> Iterator[None]:
    """Inside eager Philox, a plain `torch.compile` would draw numbers of its own. A pin may compile."""
    if eager == _local.wants_eager:
        yield
        return
    _want(eager)
    try:
        yield
    finally:
        _want(not eager)


def _want(eager: bool) -> None:
    global _eager_threads
    with _lock:
        if eager and not _eager_threads:
            _forcing.enter_context(torch.compiler.set_stance("force_eager"))
        _local.wants_eager = eager
        _eager_threads += 1 if eager else -1
        if not _eager_threads:
            _forcing.close()
