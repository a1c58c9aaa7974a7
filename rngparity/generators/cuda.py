"""Snapshot, seed and restore every CUDA device's generator without starting CUDA.

Until CUDA starts there are no generators, only calls that wait for them: first those in `_queued_calls`,
then the latest seeding calls, which `_lazy_seed_tracker` holds apart. So a block waits in the same queue:

    earlier calls, [earlier seeding + snapshot], [seed], calls made in the block, seeding in the block

If CUDA starts inside the block, that runs and leaves a snapshot to restore. If it does not, the
block takes its entries back.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.cuda as cuda

_ORIGIN = ["  rngparity.guard()\n"]  # torch prints this as the traceback of a queued call that fails


def default_generators() -> tuple[torch.Generator, ...]:
    """One generator for each device, or none until CUDA has started."""
    return cuda.default_generators if cuda.is_initialized() else ()


def quiet_alias(generator: torch.Generator) -> torch.Generator:
    """Another handle on a generator's state.

    cuDNN's RNNs keep a dropout state of their own, which they seed anew once the default generator has been
    set. They do not notice a change that is made through this handle.
    """
    return generator.graphsafe_get_state() if generator.device.type == "cuda" else generator


class _Snapshot:
    def __init__(self) -> None:
        self._states: list[torch.Tensor] = []
        self._seeds: list[int] = []

    def take(self) -> None:
        self._states = [generator.get_state() for generator in cuda.default_generators]
        self._seeds = [generator.initial_seed() for generator in cuda.default_generators]

    def restore(self) -> None:
        for generator, state in zip(cuda.default_generators, self._states, strict=True):
            generator.set_state(state)

    def restore_quietly(self) -> None:
        """cuDNN's RNNs go on undisturbed, unless their generator has been given another seed."""
        for generator, state, seed in zip(cuda.default_generators, self._states, self._seeds, strict=True):
            (quiet_alias(generator) if generator.initial_seed() == seed else generator).set_state(state)


class CudaBlock:
    """The CUDA part of one guarded block. Creating it takes the snapshot, now or when CUDA starts.

    Each method holds torch's lock, so another thread cannot start CUDA between the test and the act.
    """

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self._snapshot = _Snapshot()
        self._queued_snapshot: tuple[Callable[[], None], list[str]] | None = None
        with cuda._initialization_lock:
            if cuda.is_initialized():
                self._snapshot.take()
            else:
                self._earlier_seeding = _detach_seeding()
                self._queued_snapshot = (self._take_late_snapshot, _ORIGIN)
                cuda._queued_calls.append(self._queued_snapshot)

    def rewind(self) -> None:
        """Go to the block's starting state: the seed, or without one the snapshot."""
        with cuda._initialization_lock:
            if cuda.is_initialized():
                self._reset()
                return
            # The reset overwrites what these calls set. A snapshot ends the run, so none loses its input.
            _detach_seeding()
            queue = cuda._queued_calls
            while queue and _only_sets_state(queue[-1][0]):
                queue.pop()
            queue.append((self._reset, _ORIGIN))

    def restore(self) -> None:
        with cuda._initialization_lock:
            if cuda.is_initialized():
                (self._snapshot.restore_quietly if self._seed is None else self._snapshot.restore)()
            elif self._queued_snapshot is not None:  # else this is a forked child, which cannot use CUDA
                self._withdraw(cuda._queued_calls.index(self._queued_snapshot))
        self._queued_snapshot = None  # it refers to self

    def _take_late_snapshot(self) -> None:
        for call, _ in filter(None, self._earlier_seeding.get_calls()):
            call()
        self._snapshot.take()

    def _reset(self) -> None:
        if self._seed is None:
            self._snapshot.restore()
        else:
            for generator in cuda.default_generators:
                generator.manual_seed(self._seed)

    def _withdraw(self, start: int) -> None:
        queue = cuda._queued_calls
        kept = [entry for entry in queue[start + 1 :] if not _only_sets_state(entry[0])]
        if kept:
            # Another library's calls must still run, and may set generators too: fence them in.
            fence = _Snapshot()
            kept = [(fence.take, _ORIGIN), *kept, (fence.restore, _ORIGIN)]
        queue[start:] = kept
        cuda._lazy_seed_tracker = self._earlier_seeding


def cuda_states() -> list[torch.Tensor]:
    """Each device's state. CUDA is started for them, unless all that waits for it is one seed for all."""
    with cuda._initialization_lock:
        seed = None if cuda.is_initialized() else _waiting_seed()
    if seed is not None:
        state = torch.tensor([seed % 2**64, 0], dtype=torch.uint64, device="cpu").view(torch.uint8)
        return [state.clone() for _ in range(cuda.device_count())]
    return cuda.get_rng_state_all() if cuda.device_count() else []


def _waiting_seed() -> int | None:
    tracker = cuda._lazy_seed_tracker
    if tracker.manual_seed_all_cb is None or tracker.get_calls()[-1] is not tracker.manual_seed_all_cb:
        return None
    seed: int | None = inspect.getclosurevars(tracker.manual_seed_all_cb[0]).nonlocals.get("seed")
    return seed


def set_cuda_states(states: Sequence[torch.Tensor]) -> None:
    """Set the first devices' generators, now or when CUDA starts."""
    with cuda._initialization_lock:
        if states and not cuda.is_initialized():  # torch would run earlier seeding after these calls
            cuda._queued_calls.extend(filter(None, _detach_seeding().get_calls()))
    for index, state in enumerate(states):
        cuda.set_rng_state(state, index)


def _detach_seeding() -> Any:
    tracker = cuda._lazy_seed_tracker
    cuda._lazy_seed_tracker = type(tracker)()
    return tracker


def _only_sets_state(call: Callable[[], None]) -> bool:
    is_our_reset = getattr(call, "__func__", None) is CudaBlock._reset
    return is_our_reset or getattr(call, "__module__", None) == "torch.cuda.random"
