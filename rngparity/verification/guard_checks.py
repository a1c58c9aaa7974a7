"""The guard's CUDA checks, against torch's own generator objects on a real or simulated device.

CUDA starts once in a process, and most checks are about the time before that. So one new process
imports torch, and forks a child for each check.
"""

import multiprocessing
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection

import torch

from rngparity import simulator
from rngparity.core.errors import RngParityError
from rngparity.generators import fingerprints, guard
from rngparity.verification.fresh_process import call_in_new_process

_SECONDS_PER_CHECK = 120
_CHECKS: dict[str, Callable[[], None]] = {}


def run_cuda_guard_checks(simulated_devices: int = 0) -> dict[str, str | None]:
    """Each check's name, and why it failed or None. By default the devices are like the caller's."""
    devices = simulated_devices or (torch.cuda.device_count() if simulator.is_installed() else 0)
    try:
        return dict(call_in_new_process(f"{__name__}:run_in_forks", simulated_devices=devices))
    except RngParityError as error:
        return dict.fromkeys(_CHECKS, f"not run: {error}")


def run_in_forks(names: Iterable[str] = _CHECKS) -> dict[str, str | None]:
    """Run checks from a process that has not touched CUDA, not even with `is_available()`."""
    return {name: _run_in_fork(name) for name in names}


def _run_in_fork(name: str) -> str | None:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_report, args=(name, sender))
    child.start()
    sender.close()
    try:
        if not receiver.poll(_SECONDS_PER_CHECK):
            return f"no answer in {_SECONDS_PER_CHECK} s"
        failure: str | None = receiver.recv()
        return failure
    except EOFError:
        child.join()
        return f"the process died with exit status {child.exitcode}"
    finally:
        child.kill()
        child.join()


def _report(name: str, sender: Connection) -> None:
    try:
        _expect("CUDA started before the check", torch.cuda.is_initialized(), False)
        _CHECKS[name]()
    except Exception:
        sender.send(traceback.format_exc())
    else:
        sender.send(None)


def _check(fn: Callable[[], None]) -> Callable[[], None]:
    _CHECKS[fn.__name__] = fn
    return fn


def _expect(what: str, got: object, expected: object) -> None:
    if got != expected:  # not `assert`, which -O would remove
        raise AssertionError(f"{what}: expected {expected}, got {got}")


def _draw() -> list[list[float]]:
    """Numbers from every device. The first draw is itself what starts CUDA."""
    first = torch.rand(3, device="cuda:0").tolist()
    return [first, *(torch.rand(3, device=f"cuda:{i}").tolist() for i in range(1, torch.cuda.device_count()))]


def _draw_after(seed: int) -> list[list[float]]:
    torch.manual_seed(seed)
    return _draw()


def _states() -> list[tuple[int, int]]:
    torch.cuda.init()
    return [(generator.initial_seed(), generator.get_offset()) for generator in torch.cuda.default_generators]


def _expect_at_start(what: str, seed: int) -> None:
    _expect(f"seed and offset {what}", _states(), [(seed, 0)] * torch.cuda.device_count())


def _state_tensor(seed: int, offset: int) -> torch.Tensor:
    return torch.tensor([seed, offset], dtype=torch.int64, device="cpu").view(torch.uint8)


@_check
def never_starts_cuda() -> None:
    for seed in (1, None):
        with guard(seed) as entered:
            entered.rewind()
            _expect("fingerprints", sorted(fingerprints()), ["numpy", "python", "torch"])
    _expect("CUDA started", torch.cuda.is_initialized(), False)


@_check
def restores_seed_and_offset() -> None:
    _draw_after(7)
    before = _states()
    _expect("a draw moved the offset", all(offset > 0 for _, offset in before), True)
    with guard(1):
        _expect_at_start("in the block", 1)
        inside = _draw()
    _expect("seed and offset after the block", _states(), before)
    _expect("numbers in the block", inside, _draw_after(1))


@_check
def rewinds() -> None:
    _draw_after(7)
    for seed in (1, -1, 2**63 + 5, None):
        with guard(seed) as entered:
            first = _draw()
            _draw_after(9)
            entered.rewind()
            _expect(f"numbers after rewind with seed {seed}", _draw(), first)


@_check
def fingerprints_follow_the_offset() -> None:
    torch.cuda.init()
    with guard(1) as entered:
        start = fingerprints()
        _draw()
        moved = [name for name, value in fingerprints().items() if value != start[name]]
        _expect("changed fingerprints", moved, [f"cuda:{i}" for i in range(torch.cuda.device_count())])
        entered.rewind()
        _expect("fingerprints are back after rewind", fingerprints() == start, True)


@_check
def covers_private_generators() -> None:
    torch.cuda.init()
    private = torch.Generator("cuda").manual_seed(5)
    private.set_offset(8)
    with guard(1, [private, torch.cuda.default_generators[0]]) as entered:
        _expect_at_start("of a default generator that was passed in", 1)
        _expect("a private seed of its own", private.initial_seed() not in (1, 5), True)
        first = torch.rand(3, device="cuda", generator=private).tolist()
        entered.rewind()
        _expect("numbers after rewind", torch.rand(3, device="cuda", generator=private).tolist(), first)
    _expect("seed and offset after the block", (private.initial_seed(), private.get_offset()), (5, 8))


@_check
def late_start_is_seeded() -> None:
    with guard(1):
        inside = _draw()
    after = _states()
    _expect("untouched afterwards", all(seed != 1 and offset == 0 for seed, offset in after), True)
    _expect("numbers in the block", inside, _draw_after(1))


@_check
def late_start_overrides_and_restores_an_earlier_seed() -> None:
    torch.manual_seed(7)
    with guard(1):
        inside = _draw()
    _expect_at_start("after the block", 7)
    _expect("numbers in the block", inside, _draw_after(1))


@_check
def late_start_restores_an_earlier_state() -> None:
    torch.cuda.set_rng_state(_state_tensor(7, 12), 0)
    with guard(1):
        _expect_at_start("in the block", 1)
    _expect("seed and offset after the block", _states()[0], (7, 12))


@_check
def late_start_obeys_seeding_in_the_block() -> None:
    torch.manual_seed(7)
    with guard(1) as entered:
        torch.manual_seed(9)
        _expect_at_start("after manual_seed", 9)
        entered.rewind()
        _expect_at_start("after rewind", 1)
    _expect_at_start("after the block", 7)


@_check
def late_start_after_a_rewind() -> None:
    with guard(1) as entered:
        torch.manual_seed(9)
        torch.cuda.set_rng_state(_state_tensor(8, 12), 0)
        entered.rewind()
        _expect_at_start("after rewind", 1)


@_check
def late_start_without_a_seed() -> None:
    torch.manual_seed(7)
    with guard(None) as entered:
        torch.manual_seed(9)
        entered.rewind()
        first = _draw()
        entered.rewind()
        _expect("numbers after rewind", _draw(), first)
    _expect_at_start("after the block", 7)
    _expect("numbers in the block", first, _draw_after(7))


@_check
def late_start_in_nested_blocks() -> None:
    torch.manual_seed(7)
    with guard(1):
        with guard(2):
            torch.manual_seed(9)
            with guard(3):
                _expect_at_start("in the innermost block", 3)
                _draw()
            _expect_at_start("in the middle block", 9)
        _expect_at_start("in the outermost block", 1)
    _expect_at_start("after the blocks", 7)


@_check
def late_start_then_an_exception() -> None:
    torch.manual_seed(7)
    with suppress(KeyboardInterrupt), guard(1):
        _draw()
        raise KeyboardInterrupt
    _expect_at_start("after the block", 7)


@_check
def start_after_the_block_keeps_an_earlier_seed() -> None:
    torch.manual_seed(7)
    with suppress(KeyboardInterrupt), guard(1):
        torch.manual_seed(9)
        raise KeyboardInterrupt
    _expect_at_start("after the block", 7)


@_check
def start_after_the_block_forgets_its_state() -> None:
    torch.cuda.set_rng_state(_state_tensor(7, 12), 0)
    with guard(1):
        torch.cuda.set_rng_state(_state_tensor(8, 16), 0)
        torch.cuda.seed_all()
    _expect("seed and offset after the block", _states()[0], (7, 12))
