"""The program in eager PyTorch: what it draws, what it touches, and what it gives for any streams."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any, TypeVar
from weakref import WeakMethod

import torch

from rngparity.backends.parts import Bypass, CompiledPart, PartFinder
from rngparity.core.blame import Raised, own_code, under_test
from rngparity.core.errors import HarnessError, ProgramError
from rngparity.core.evidence import Evidence
from rngparity.core.trees import Path, hidden_tensors, output_paths, outputs_of, tensors_of
from rngparity.core.wording import describe
from rngparity.running.inputs import Inputs, require_covered_device
from rngparity.running.isolation import functions_running
from rngparity.running.subject import Conditions, Invoke, Run, Start, Subject
from rngparity.running.variants import Grad
from rngparity.tracing.calls import Listener, listening
from rngparity.tracing.control_flow import plain_control_flow
from rngparity.tracing.recording import Recorder, Recording
from rngparity.tracing.replay import OnReplayedDraw, Replay, StreamSource

T = TypeVar("T")


class Memo:
    """Shares a costly result between the properties that need it."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}

    def __call__(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._results:
            self._results[key] = compute()
        result: T = self._results[key]
        return result

    def clear(self) -> None:
        self._results.clear()


Context = Callable[[], AbstractContextManager[Any]]

# Another stream shows at once in a large draw. A single coin needs many seeds.
_ELEMENTS_TO_COMPARE, _FEWEST_SEEDS, _MOST_SEEDS = 128, 3, 48


class Reference:
    """The runs of a program in eager, made by `reference_for`. A run raises `Raised` if the program does.

    Attributes:
        modes: The grad modes in which eager can run the program; `refusals` has the others.
        paths: Where each output lies in the result.
        failure: What eager raises, if it runs in no grad mode. There is then nothing to record.
        parts: What the user has compiled or pinned in the program. These runs bypass it.
    """

    def __init__(self, subject: Subject, seed: int, first_mode_only: bool) -> None:
        self.subject, self.seed = subject, seed
        self.paths: dict[str, Path] = {}
        self.modes: list[Grad] = []
        self.refusals: dict[Grad, str] = {}
        self.failure: BaseException | None = None
        self.memo = Memo()
        self.parts: list[CompiledPart] = []
        self._finder, self._bypass = PartFinder(), Bypass(())
        self._codes: set[CodeType] = set()
        self._recordings: dict[tuple[Grad, int, int], Recording] = {}
        self._runs: dict[tuple[Grad, int, int], list[Run]] = {}
        self._on_close: list[WeakMethod[Callable[[], None]]] = []
        self._discover(first_mode_only)
        self.parts = self._finder.parts()
        self._bypass = Bypass(self.parts)

    @property
    def base(self) -> Grad:
        """The grad mode that variants are compared with."""
        return self.modes[0]

    @cached_property
    def functions(self) -> list[FunctionType]:
        wrappers = {wrapper for part in self.parts for wrapper in part.wrappers}
        return [f for f in functions_running(self._codes, self.subject.fn) if f not in wrappers]

    @cached_property
    def seeds(self) -> list[int]:
        sizes = [torch.Size(draw.shape).numel() for draw in self.recording(self.base).draws]
        needed = -(-_ELEMENTS_TO_COMPARE // min(filter(None, sizes), default=_ELEMENTS_TO_COMPARE))
        return [self.nth_seed(n) for n in range(min(max(needed, _FEWEST_SEEDS), _MOST_SEEDS))]

    def nth_seed(self, n: int) -> int:
        return self.seed + n if self.seed + n < 2**64 else self.seed + n - 2**64

    def recording(self, grad: Grad, call: int = 0, seed: int | None = None) -> Recording:
        key = (grad, call, self.seed)
        if seed is not None and self.recording(grad, call).steered:
            key = (grad, call, seed)
        if key not in self._recordings:
            self._recordings[key] = self._record(*key)
        return self._recordings[key]

    def when_closed(self, method: Callable[[], None]) -> None:
        """Call this bound method then, if its object is still there."""
        self._on_close.append(WeakMethod(method))

    def close(self) -> None:
        """Drop the kept tensors. Of the recordings, the lists of draws may still be read.

        They lie in cycles, and the collector, which does not know of their file, may not run for long.
        """
        for each in self._on_close:
            if (method := each()) is not None:
                method()
        self.memo.clear()
        self._runs.clear()
        for recording in self._recordings.values():
            recording.kernels.clear()

    def run(self, grad: Grad, seed: int, call: int = 0) -> Run:
        return self.in_a_row(grad, seed, 1, call)[0]

    def in_a_row(self, grad: Grad, seed: int, count: int, call: int = 0) -> list[Run]:
        """Successive calls after one seeding."""
        if len(self._runs.get((grad, seed, call), ())) < count:
            with self._starting(seed):
                runs = [self.subject.observe(self._invoke(), Conditions(grad, call)) for _ in range(count)]
            self._runs[grad, seed, call] = runs
        return self._runs[grad, seed, call][:count]

    def run_under(self, start: Start, conditions: Conditions, forward: Context = nullcontext) -> Run:
        with self._starting(start):
            return self.subject.observe(self._invoke(forward), conditions)

    def replay(
        self,
        start: Start,
        conditions: Conditions,
        recording: Recording,
        sources: Mapping[int, StreamSource],
        fill: float = 1.0,
        on_stream: OnReplayedDraw | None = None,
    ) -> tuple[Run, Replay]:
        replay = Replay(recording, sources, fill, on_stream)
        if conditions.backward is not None:
            conditions = replace(conditions, backward=replay.backward)
        return self.run_under(start, conditions, replay.forward), replay

    @contextmanager
    def _starting(self, start: Start) -> Iterator[None]:
        """The bypass outlasts the call, since the backward pass may call a part too."""
        with self.subject.starting(start), self._bypass.active(), self._finder.running_eagerly():
            yield

    def _invoke(self, forward: Context = nullcontext, *, vets: bool = False) -> Invoke:
        def invoke(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], Evidence]:
            with plain_control_flow(), forward():
                result = under_test(self.subject.fn, *args, **kwargs)
            if vets:
                self._vet(result, (args, kwargs))
            self.paths = self.paths or output_paths(result)
            return outputs_of(result), Evidence()

        return invoke

    def _vet(self, result: Any, inputs: Inputs) -> None:
        """Refuse a result that could not be compared in full."""
        for tensor in tensors_of(result):
            require_covered_device(tensor.device, "the function returns a tensor")
        known = {*self.subject.captured.tensors, *map(id, tensors_of(inputs))}
        for holder, tensor in hidden_tensors(result):
            if id(tensor) not in known:
                raise ProgramError(
                    f"the function returns a tensor inside a {type(holder).__name__}, where it cannot be "
                    "reached: return it in a tuple, a list, a dict or an attribute"
                )

    def _record(self, grad: Grad, call: int, seed: int) -> Recording:
        captured = self.subject.captured
        recorder = Recorder(self.subject.fn, captured.generators, captured.notice)

        def invoke(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], Evidence]:
            recorder.flow.adopt(tensors_of((args, kwargs)))
            outputs, evidence = self._invoke(recorder.running, vets=True)(args, kwargs)
            recorder.finish(outputs, self.subject.side_effects((args, kwargs)))
            return outputs, evidence

        try:
            with self._starting(seed):
                self.subject.observe(invoke, Conditions(grad, call))
        finally:
            self._codes |= recorder.recording.codes
        for recorded in recorder.recording.kernels.values():
            require_covered_device(recorded.kernel.device, f"{recorded.draw} is made")
        return recorder.recording

    def _discover(self, first_mode_only: bool) -> None:
        """Find the grad modes that work, and all that the program touches, before any executor runs."""
        errors: dict[Grad, BaseException] = {}
        for grad in Grad:
            for all_inputs_grad in (True, False) if grad is Grad.ON else (self.subject.all_inputs_grad,):
                self.subject.all_inputs_grad = all_inputs_grad
                try:
                    self._explore(grad)
                except Raised as raised:
                    if isinstance(raised.error, ProgramError):
                        raise raised.error from None
                    errors[grad] = raised.error
                else:
                    self.modes.append(grad)
                    break
            if first_mode_only and self.modes:
                break
        if Grad.ON in self.modes and not first_mode_only:
            self._explore_backward()
        if not self.modes:
            self.failure, self.modes = errors[Grad.OFF], [Grad.OFF]
        self.refusals = {grad: describe(why) for grad, why in errors.items() if grad not in self.modes}
        self._recordings = {key: found for key, found in self._recordings.items() if key[0] in self.modes}

    def _explore(self, grad: Grad) -> None:
        for call in range(len(self.subject.inputs)):
            # A first run meets parameters and generators before they can be set up for it.
            for _ in range(2):
                known = self._extent()
                self._recordings[grad, call, self.seed] = self._record_or_blame(grad, call)
                self._note_writes(grad, call)
                if self._extent() == known:
                    break

    def _explore_backward(self) -> None:
        """Meet the compiled parts, the modules and the code that only the backward pass uses."""

        def ignore(*_: object) -> None:
            pass

        listener = Listener(self._codes.add, self.subject.captured.notice, ignore, ignore)
        for call in range(len(self.subject.inputs)):
            with suppress(Raised):  # the properties that need a gradient say so
                self.run_under(self.seed, Conditions(Grad.ON, call, backward=lambda: listening(listener)))

    def _record_or_blame(self, grad: Grad, call: int) -> Recording:
        """A recording. Only what the program raises when nothing watches it counts as its own failure."""
        try:
            return self._record(grad, call, self.seed)
        except Raised as raised:
            if isinstance(raised.error, ProgramError):
                raise
        self.run_under(self.seed, Conditions(grad, call))
        try:
            return self._record(grad, call, self.seed)
        except Raised as raised:
            raise HarnessError.of(raised.error) from raised.error

    def _extent(self) -> tuple[int, ...]:
        """How much is known of what the program touches."""
        subject = self.subject
        written = (subject.written_inputs, subject.written_tensors, subject.written_grads)
        return (*map(len, written), len(subject.captured.generators), len(subject.differentiable(0)))

    def _note_writes(self, grad: Grad, call: int) -> None:
        subject, captured = self.subject, self.subject.captured

        @contextmanager
        def noting(inputs: dict[str, torch.Tensor]) -> Iterator[None]:
            versions = {name: tensor._version for name, tensor in inputs.items()}
            yield
            subject.written_inputs |= {name for name, t in inputs.items() if t._version != versions[name]}

        def invoke(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], Evidence]:
            return self._invoke(lambda: noting(subject.named_inputs((args, kwargs))))(args, kwargs)

        with self._starting(self.seed):
            subject.observe(invoke, Conditions(grad, call))
        subject.written_tensors |= {captured.name(saved): saved for saved in captured.written()}
        for saved in captured.tensors.values():
            now = saved.tensor.grad if saved.tensor.is_leaf else None
            if now is not None and (saved.grad is None or not torch.equal(now, saved.grad)):
                subject.written_grads[captured.name(saved)] = saved


@contextmanager
def reference_for(
    fn: Callable[..., Any],
    inputs: Sequence[Inputs],
    seed: int,
    *,
    default_device: str | None = None,
    first_mode_only: bool = False,
    may_fail: bool = False,
) -> Iterator[Reference]:
    """A `Reference`, for a block after which the caller's state is what it was."""
    subject = Subject(fn, inputs, default_device)
    with subject.preserved():
        with own_code():
            reference = Reference(subject, seed, first_mode_only)
        if reference.failure is not None and not may_fail:
            raise failure_in_eager(reference.failure) from reference.failure
        try:
            yield reference
        except Raised as raised:  # it ran when it was recorded, but not every time
            raise failure_in_eager(raised.error) from raised.error
        finally:
            reference.close()


def failure_in_eager(cause: BaseException) -> ProgramError:
    return ProgramError(f"the function fails in eager PyTorch: {describe(cause)}")
