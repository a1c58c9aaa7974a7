"""`check`, `assert_parity` and `draws`."""

import inspect
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from rngparity import simulator
from rngparity.backends import registry
from rngparity.backends.executor import Executor
from rngparity.backends.front_ends import is_jitted
from rngparity.compat.patches import replaced
from rngparity.core.draws import Draw
from rngparity.core.errors import ParityError, UsageError
from rngparity.core.wording import describe, unknown
from rngparity.generators import checked_seed, guard
from rngparity.judging.eager_failures import refusal_of
from rngparity.pinning.common import keyed_blocks
from rngparity.pinning.executors import as_executor, pinned
from rngparity.properties import ACROSS_RANKS, ALL_PROPERTIES, PROPERTIES
from rngparity.report.accepted import read_accepted
from rngparity.report.report import Report
from rngparity.report.results import ExecutorReport
from rngparity.running.inputs import Inputs, copy_tensors, inputs_by_call
from rngparity.running.ranks import Parallelism, RankFailure, gather, is_collective, world_size
from rngparity.running.reference import Reference, failure_in_eager, reference_for
from rngparity.workers.process import Worker

with guard(None):  # these load Rich, which draws from Python's generator as it is imported
    from rngparity.checking import collective
    from rngparity.checking.examination import CheckOptions, examine, obstacle, unexamined
    from rngparity.checking.mends import with_mends
    from rngparity.checking.remote import examine_remotely, is_remote
    from rngparity.report.progress import Progress, progress_bar

Executors = Iterable[str | Executor] | str | Executor


_lock = threading.RLock()


@contextmanager
def _one_at_a_time() -> Iterator[None]:
    """All threads share the generators, so checks that overlapped would raise false alarms for each other."""
    with _lock:
        yield


@_one_at_a_time()
def check(
    fn: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    executors: Executors | None = None,
    properties: Iterable[str] | None = None,
    seed: int = 0,
    require_eager: bool = False,
    pin: str | None = None,
    timeout: float | None = None,
    widen: torch.dtype | None = None,
    accepted: str | PathLike[str] | None = None,
    try_mends: bool = True,
) -> Report:
    """Check that executors keep their promises about the random numbers of `fn`.

    Arguments, parameters, gradients, buffers, captured variables, generators and compile caches are left as
    they were. If `fn` holds DDP, FSDP2 or DTensors on several ranks, or "ranks" is among the properties,
    every rank must call it, and all get the same verdict.

    Args:
        fn: A function or an `nn.Module`. It may take and return any pytree. What is compiled or pinned in
            it already is checked by the executor "as_compiled", and bypassed under the others.
        args: A tuple, one tensor, or a function from the number of the call (0, 1, 2) to a fresh tuple.
        kwargs: Keyword arguments for `fn`.
        executors: `Executor` objects, or names as `rngparity.executor` takes them. None means every
            available one that runs by default.
        properties: The names of the properties to check. None means all.
        seed: The first of the seeds that are tried.
        require_eager: Hold every executor to eager's numbers, those with numbers of their own too.
        pin: Check the pinned form of each executor: "eager" or "philox".
        timeout: Seconds for each executor. It then runs in a worker process, so that a hang or a
            segfault is only that executor's `error`.
        widen: Check with the narrower float arguments, parameters and buffers in this dtype, and without
            the caller's autocast. `values` then sees errors that 16-bit rounding would hide.
        accepted: A TOML file of findings that do not count against `report.ok`.
        try_mends: Check what failed again under each mend, and advise the first that works. False spares
            those compiles, and advises none.
    """
    _require_plain_callable(fn)
    parallelism = Parallelism.of(fn, args, kwargs)
    names = _properties(properties, parallelism)
    on_all = parallelism.has_several_ranks or (world_size() > 1 and any(n in ACROSS_RANKS for n in names))
    with collective.refused_together() if on_all else nullcontext():
        options = CheckOptions(names, checked_seed(seed), bool(require_eager), _timeout(timeout))
        if on_all and timeout is not None:
            raise UsageError(
                "timeout needs a worker process, which would be in no process group: leave it out"
            )
        acceptances = () if accepted is None else tuple(read_accepted(accepted, list(ALL_PROPERTIES)))
        with guard(None):  # a compiler may draw as it is imported
            chosen, unavailable = _executors(executors, fn)
        if _is_compiled(fn) and not any(executor.keeps_parts for executor in chosen):
            raise UsageError(
                "fn is compiled already: check it as it is with executors=['as_compiled'], or pass the "
                "original and name the compiler in executors="
            )
        if pin is not None:
            chosen = [pinned(executor, pin) for executor in chosen]
    others = tuple(name for name in ALL_PROPERTIES if name not in names)
    report = Report(_name(fn), options.seed, names, {}, (), (), unavailable, acceptances, others)

    def examine_all() -> None:
        nonlocal report
        inputs = inputs_by_call(args, kwargs)
        report = _examined(report, fn, inputs, chosen, options, widen, try_mends)

    if on_all:
        collective.require_one_question(chosen, options, try_mends)
    with parallelism.on_this_rank(is_collective=on_all):
        try:
            gather(examine_all) if on_all else examine_all()
        except RankFailure as failure:
            if failure.is_everywhere and failure.__cause__ is not None:
                raise failure.__cause__ from failure.__cause__.__cause__
            return replace(
                report, executors={each.name: collective.failed(each, options, failure) for each in chosen}
            )
    return replace(report, notes=(*report.notes, collective.NOTE)) if on_all else report


def _examined(
    empty: Report,
    fn: Callable[..., Any],
    inputs: Sequence[Inputs],
    chosen: Sequence[Executor],
    options: CheckOptions,
    widen: torch.dtype | None,
    try_mends: bool,
) -> Report:
    names, reports = options.properties, dict[str, ExecutorReport]()
    with ExitStack() as stack:
        stack.enter_context(guard(None))
        stack.enter_context(replaced(keyed_blocks.local, "block", None))  # variants need keys of their own
        progress_of = stack.enter_context(progress_bar(len(chosen) * len(names)))
        inputs = stack.enter_context(_widened(fn, inputs, widen))
        may_fail = any(ALL_PROPERTIES[name].if_eager_fails for name in names) and not is_collective()
        reference = stack.enter_context(reference_for(fn, inputs, options.seed, may_fail=may_fail))
        misuse = _misuse(reference)
        worker = stack.enter_context(closing(Worker(simulated=simulator.is_installed())))

        def on_this_rank(progress: Progress, executor: Executor, asked: CheckOptions) -> ExecutorReport:
            if outcome := obstacle(reference, executor, asked):
                return unexamined(executor, asked, outcome)
            if not is_remote(reference, executor, asked):
                return examine(reference, executor, asked, progress)
            if is_collective():
                raise UsageError(
                    f"{executor.name} would copy the program to CUDA: in a process group, put it there"
                )
            return examine_remotely(reference, executor, asked, progress, worker)

        def examined(progress: Progress, executor: Executor, properties: Sequence[str]) -> ExecutorReport:
            asked = replace(options, properties=properties)
            own = partial(on_this_rank, progress, executor, asked)
            return collective.on_all_ranks(executor, asked, own) if is_collective() else own()

        for executor in chosen:
            reports[executor.name] = examined(progress_of(executor.name), executor, names)
            if try_mends and reference.failure is None:
                trying = replace(progress_of(f"{executor.name}, mended"), finished=lambda *_: None)
                reports[executor.name] = with_mends(
                    executor, reports[executor.name], partial(examined, trying)
                )
        found = () if reference.failure else tuple(reference.recording(reference.base).draws)
    notes = [*_notes(reference), *_bypass_notes(reference, chosen)]
    if widen is not None:
        notes.append(f"It was checked in {widen}, not in its own dtypes.")
    report = replace(empty, executors=reports, draws=found, notes=tuple(notes))
    if misuse is not None and not report.findings:
        raise failure_in_eager(misuse) from misuse
    return report


def assert_parity(
    fn: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    executors: Executors,
    properties: Iterable[str] | None = None,
    seed: int = 0,
    require_eager: bool = False,
    pin: str | None = None,
    timeout: float | None = None,
    widen: torch.dtype | None = None,
    accepted: str | PathLike[str] | None = None,
    try_mends: bool = True,
) -> Report:
    """`check`, raising `ParityError` unless the report is ok.

    The executors must be named, so that a test cannot pass by the absence of one.
    """
    __tracebackhide__ = True
    if executors is None:
        raise UsageError("assert_parity needs its executors named, as in executors=['inductor']")
    report = check(
        fn,
        args,
        kwargs,
        executors=executors,
        properties=properties,
        seed=seed,
        require_eager=require_eager,
        pin=pin,
        timeout=timeout,
        widen=widen,
        accepted=accepted,
        try_mends=try_mends,
    )
    if not report.ok:
        raise ParityError(report)
    return report


@_one_at_a_time()
def draws(fn: Callable[..., Any], args: Any, kwargs: Mapping[str, Any] | None = None) -> list[Draw]:
    """The draws of one eager call of `fn`, in program order. Nothing is left changed."""
    _require_plain_callable(fn)
    with (
        Parallelism.of(fn, args, kwargs).on_this_rank(is_collective=False),
        reference_for(fn, inputs_by_call(args, kwargs, calls=1), seed=0, first_mode_only=True) as reference,
    ):
        return list(reference.recording(reference.base).draws)


def _misuse(reference: Reference) -> BaseException | None:
    """A failure in eager that the data did not cause. It is the caller's, unless an executor hides it."""
    failure = reference.failure
    if isinstance(failure, TypeError | NameError | AttributeError | ImportError):  # not worth a compile
        raise failure_in_eager(failure) from failure
    return None if failure is None or refusal_of(reference).about_values else failure


def _require_plain_callable(fn: Any) -> None:
    if not callable(fn) or inspect.isclass(fn):
        kind = "the class " if inspect.isclass(fn) else ""
        raise UsageError(f"fn must be a function or an nn.Module, not {kind}{fn!r:.80}")
    if inspect.isgeneratorfunction(fn) or inspect.iscoroutinefunction(fn):
        raise UsageError(f"{_name(fn)} is a generator or coroutine function: calling it runs nothing")


def _is_compiled(fn: Any) -> bool:
    by_dynamo = hasattr(fn, "_torchdynamo_orig_callable") and hasattr(fn, "get_compiler_config")
    return by_dynamo or is_jitted(fn)


def _name(fn: Any) -> str:
    return str(getattr(fn, "__name__", type(fn).__name__))


def _listed(given: Any, what: str) -> list[Any]:
    items = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not items:
        raise UsageError(f"{what} is empty, so nothing would be checked; None means all")
    return items


def _properties(given: Iterable[str] | None, parallelism: Parallelism) -> tuple[str, ...]:
    by_default = ALL_PROPERTIES if parallelism.has_several_ranks else PROPERTIES
    names = list(by_default) if given is None else _listed(given, "properties")
    for name in names:
        if not isinstance(name, str) or name not in ALL_PROPERTIES:
            raise UsageError(unknown("property", name, ALL_PROPERTIES, "The properties"))
    return tuple(name for name in ALL_PROPERTIES if name in names)


def _timeout(given: Any) -> float | None:
    if given is not None and (
        isinstance(given, bool) or not isinstance(given, int | float) or not 0 < given < math.inf
    ):
        raise UsageError(f"timeout must be a positive number of seconds, or None, not {given!r}")
    return None if given is None else float(given)


def _executors(given: Executors | None, fn: Any) -> tuple[list[Executor], dict[str, str]]:
    if given is None:
        reasons = {name: registry.unavailable_reason(name) for name in registry.default_names()}
        available = [as_executor(name) for name, reason in reasons.items() if reason is None]
        fitting = [each for each in available if not each.refuses(fn)]
        return fitting, {name: reason for name, reason in reasons.items() if reason}
    chosen = [as_executor(each) for each in _listed(given, "executors")]
    names = [each.name for each in chosen]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"two executors are called {twice[0]!r}: give one another name, or a label=")
    return chosen, {}


def _notes(reference: Reference) -> Iterator[str]:
    if reference.failure is not None:
        yield f"The function fails in eager PyTorch: {describe(reference.failure)}"
        return
    found = reference.recording(reference.base).draws
    if not found:
        is_eval = getattr(reference.subject.fn, "training", True) is False
        yield "The function makes no random draws." + (" The module is in eval mode." if is_eval else "")
    for draw in found:
        if not draw.was_seen:
            yield f"The {draw.generator} generator moved with no draw to account for it (draw {draw.index})."


def _bypass_notes(reference: Reference, executors: Sequence[Executor]) -> Iterator[str]:
    bypassing = [executor.name for executor in executors if not executor.keeps_parts]
    if reference.parts and bypassing:
        compilers = "; ".join(dict.fromkeys(part.compiler for part in reference.parts))
        note = f"The program's own compilation ({compilers}) was bypassed under {', '.join(bypassing)}."
        is_unchecked = len(bypassing) == len(executors)
        yield f"{note} The executor as_compiled checks it." if is_unchecked else note


@contextmanager
def _widened(fn: Callable[..., Any], inputs: Sequence[Inputs], dtype: Any) -> Iterator[Sequence[Inputs]]:
    """Yields the inputs in `dtype`. In the block, so are the floats that `fn` holds, and autocast is off.

    A cast or an autocast block that is written in the program stays as it is.
    """
    if dtype is None:
        yield inputs
        return
    if dtype not in (torch.float32, torch.float64):
        raise UsageError(f"widen must be torch.float32, torch.float64 or None, not {dtype!r}")

    def wide(tensor: Tensor) -> Tensor:
        is_narrow = tensor.is_floating_point() and tensor.itemsize < dtype.itemsize
        return tensor.detach().to(dtype) if is_narrow else tensor.detach()

    with reference_for(fn, inputs, 0, first_mode_only=True) as reference:
        held = [saved.tensor for saved in reference.subject.captured.tensors.values()]
    with ExitStack() as stack:
        for tensor in held:
            if tensor.is_leaf:  # a gradient must have its tensor's dtype
                stack.callback(setattr, tensor, "grad", tensor.grad)
                gradient, tensor.grad = tensor.grad, None
            stack.callback(setattr, tensor, "data", tensor.data)
            tensor.data = wide(tensor)
            if tensor.is_leaf:
                stack.callback(setattr, tensor, "grad", None)
                tensor.grad = None if gradient is None else wide(gradient)
        for device in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, False)
        yield copy_tensors(list(inputs), lambda given, copy: wide(copy).requires_grad_(given.requires_grad))
