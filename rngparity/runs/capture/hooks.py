"""The patches through which the recorder sees a run, made so that no compiler sees them.

Model calls are seen in `nn.Module.__call__`. That patch, like those of Python's and NumPy's `seed`, is taken
out while compiled code runs, so Dynamo traces and guards the very code that it would without it. The price:
inside a compiled function no module can be seen, and the function's own arguments stand for the batch.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial, wraps
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import nn
from torch._dynamo import eval_frame
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rngparity.compat.dynamo import is_compile_wrapper
from rngparity.compat.imports import AfterImport
from rngparity.compat.patches import patched, replaced
from rngparity.core.blame import is_harness
from rngparity.runs.capture.module_calls import set_module_call
from rngparity.runs.capture.recorder import ModelCall, StepRecorder
from rngparity.runs.capture.seeding import WatchedSeeder
from rngparity.runs.capture.states import SEEDERS
from rngparity.runs.format.rows import NUMPY, PYTHON, TORCH

OnCall = Callable[[ModelCall], None]

_TORCH = f"{torch.__path__[0]}/"


def _out_of_dynamos_sight(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(function)  # type: ignore[no-any-return]


def _frames() -> Iterator[FrameType]:
    """The callers, less our own."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not is_harness(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


class Hooks:
    """Tells the recorder what the thread that made it does. `on_call` is told of each model call first."""

    def __init__(self, recorder: StepRecorder, on_call: OnCall | None) -> None:
        self._recorder, self._on_call = recorder, on_call
        self._thread = threading.get_ident()
        self._is_inside = self._is_in_backward = self._is_aside = self._has_compiled = False
        self._original_call: Callable[..., Any] | None = None  # while calls are patched
        self._watched_call = lru_cache(1)(self._watching_calls)
        meet = _out_of_dynamos_sight(self._meet_seeding)
        self._torch_seeder, *self._seeders = (
            WatchedSeeder(SEEDERS[i], partial(meet, i)) for i in (TORCH, PYTHON, NUMPY)
        )
        eval_frame.skip_code(WatchedSeeder.__call__.__code__)

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            self._patch_calls()
            stack.callback(self._hide_from_dynamo)
            stack.enter_context(patched(eval_frame, "_callback_from_stance", self._meet_dynamo))
            stack.enter_context(self._watching_backward())
            stack.enter_context(self._watching_unscaling())
            stack.enter_context(self._watching_skips())
            stack.enter_context(replaced(torch.random, "_manual_seed_impl", self._torch_seeder))
            stack.enter_context(register_optimizer_step_pre_hook(_out_of_dynamos_sight(self._before_update)))
            stack.enter_context(register_optimizer_step_post_hook(_out_of_dynamos_sight(self._after_update)))

            def watch_pins(dispatch: ModuleType) -> None:
                stack.enter_context(patched(dispatch, "run_pin", self._meet_pin))

            def watch_checks(api: ModuleType) -> None:
                stack.enter_context(patched(api, "reference_for", self._meet_check))

            stack.callback(AfterImport("rngparity.pinning.dispatch", watch_pins).cancel)
            stack.callback(AfterImport("rngparity.checking.api", watch_checks).cancel)
            yield

    def _patch_calls(self) -> None:
        if self._original_call is None:
            self._original_call = nn.Module.__call__
            set_module_call(self._watched_call(self._original_call))
            for each in self._seeders:
                each.module.seed = each if each.module.seed is each.original else each.module.seed

    def _hide_from_dynamo(self) -> None:
        if self._original_call is not None:
            set_module_call(self._original_call)
            self._original_call = None
            for each in self._seeders:
                each.module.seed = each.original if each.module.seed is each else each.module.seed

    def _watching_calls(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # Thunder reads this very function
            if torch.compiler.is_compiling() or self._is_inside or not self._is_outermost():
                return original(module, *args, **kwargs)
            with self._calling(ModelCall(module, args, kwargs, False)) as results:
                results.append(original(module, *args, **kwargs))
            return results[0]

        eval_frame.skip_code(call.__code__)
        return call

    def _is_outermost(self) -> bool:
        return not self._is_inside and threading.get_ident() == self._thread and not torch.jit.is_tracing()

    @contextmanager
    def _inside(self) -> Iterator[None]:
        self._is_inside = True
        try:
            yield
        finally:
            self._is_inside = False
            self._patch_calls()

    @contextmanager
    def _calling(self, call: ModelCall) -> Iterator[list[Any]]:
        """The block puts the call's result in the list, if it can be had."""
        recorder, results = self._recorder, list[Any]()
        with self._inside():
            is_model = recorder.writer.is_open and recorder.is_model(call)
            if is_model:
                if self._on_call is not None:
                    with replaced(self, "_is_aside", True):
                        self._on_call(call)
                devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
                recorder.enter_call(call, [torch.get_autocast_dtype(device) for device in devices])
                updates = recorder.writer.rows
            yield results
            if is_model and recorder.writer.rows == updates:  # a compiled function may hold the whole step
                recorder.leave_call(results)

    def _meet_pin(self, run: Callable[..., Any], pin: Any, wrapper: Any, args: Any, kwargs: Any) -> Any:
        if not self._is_outermost():
            self._meet_compiled()
            return run(pin, wrapper, args, kwargs)
        is_function = not isinstance(pin.original, nn.Module) or getattr(pin.original, "is_step", False)
        with self._calling(ModelCall(pin.original, args, kwargs, is_function, lambda: wrapper)) as results:
            self._meet_compiled()
            results.append(run(pin, wrapper, args, kwargs))
        return results[0]

    @contextmanager
    def _meet_check(self, reference_for: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
        """A check reseeds and runs the model many times, all within this block. None of that is training."""
        with ExitStack() as stack:
            if not self._is_inside:
                stack.enter_context(self._inside())
            stack.enter_context(replaced(self, "_is_aside", True))
            self._hide_from_dynamo()
            yield stack.enter_context(reference_for(*args, **kwargs))

    def _meet_dynamo(self, from_stance: Callable[[Any], Any], callback: Any) -> Any:
        """Dynamo's wrapper calls this just before the compiled function, and its `cleanups` just after."""
        if callback and is_compile_wrapper((wrapper := next(_frames())).f_code):
            if self._is_outermost():
                names, leaving = wrapper.f_locals, ExitStack()
                function = names["fn"]
                is_module = getattr(function, "__name__", None) == "_call_impl"  # after `module.compile()`
                callee = function.__self__ if is_module else function
                again = partial(names["self"], function)
                call = ModelCall(callee, names["args"], names["kwargs"], not is_module, again)
                leaving.enter_context(self._calling(call))
                names["cleanups"].append(leaving.close)
            self._meet_compiled()
        return from_stance(callback)

    def _meet_compiled(self) -> None:
        self._has_compiled = True
        self._hide_from_dynamo()
        if not self._is_aside:
            self._recorder.note_compiled()

    def _watching_backward(self) -> Any:
        original = torch.autograd._engine_run_backward
        direct: tuple[Callable[..., None], ...] = self._recorder.note_backward, self._recorder.end_backward
        hidden = tuple(map(_out_of_dynamos_sight, direct))

        @wraps(original)
        def run_backward(losses: Any, *args: Any, **kwargs: Any) -> Any:
            is_ours = threading.get_ident() == self._thread and not self._is_aside
            if not is_ours or self._is_in_backward:
                return original(losses, *args, **kwargs)
            note, end = hidden if self._has_compiled else direct
            if kwargs.get("accumulate_grad"):
                note(losses)
            was_inside, self._is_inside, self._is_in_backward = self._is_inside, True, True
            try:
                if self._has_compiled and not was_inside and torch.cuda.is_initialized():
                    self._hide_from_dynamo()  # a GPU's own thread may recompute a compiled block
                result = original(losses, *args, **kwargs)
                if kwargs.get("accumulate_grad"):
                    end()
                return result
            finally:
                self._is_inside, self._is_in_backward = was_inside, False
                if not was_inside:
                    self._patch_calls()

        eval_frame.skip_code(run_backward.__code__)  # type: ignore[attr-defined]
        return replaced(torch.autograd, "_engine_run_backward", run_backward)

    def _watching_unscaling(self) -> Any:
        original = torch.amp.GradScaler._unscale_grads_
        note = _out_of_dynamos_sight(self._recorder.note_unscaling)

        @wraps(original)
        def unscale(scaler: Any, optimizer: Optimizer, inv_scale: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and not self._is_aside:
                note(optimizer, inv_scale)
            return original(scaler, optimizer, inv_scale, *args, **kwargs)

        eval_frame.skip_code(unscale.__code__)  # type: ignore[attr-defined]
        return replaced(torch.amp.GradScaler, "_unscale_grads_", unscale)

    def _watching_skips(self) -> Any:
        original = torch.amp.GradScaler._maybe_opt_step
        note = _out_of_dynamos_sight(self._recorder.note_skip)

        @wraps(original)
        def step_unless_overflowed(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._is_aside or self._recorder.is_marking:
                return original(*args, **kwargs)
            updates, result = self._recorder.writer.rows, original(*args, **kwargs)
            if self._recorder.writer.rows == updates:
                note()
            return result

        eval_frame.skip_code(step_unless_overflowed.__code__)  # type: ignore[attr-defined]
        return replaced(torch.amp.GradScaler, "_maybe_opt_step", step_unless_overflowed)

    def _meet_seeding(self, column: int, seed: Callable[[], Any]) -> Any:
        if threading.get_ident() != self._thread or self._is_aside or self._is_in_backward:
            return seed()
        self._recorder.begin_seeding(column)
        result = seed()
        caller = next(frame for frame in _frames() if not frame.f_code.co_filename.startswith(_TORCH))
        self._recorder.note_seeding(column, f"{caller.f_code.co_filename}:{caller.f_lineno}")
        return result

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self._is_aside or self._recorder.is_marking:
            return None
        self._recorder.begin_update(optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._recorder.note_gradients()
            return None
        note = _out_of_dynamos_sight(self._recorder.note_gradients)

        def watched(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            note()
            return loss

        eval_frame.skip_code(watched.__code__)
        if len(args) > 1:
            return (args[0], watched, *args[2:]), kwargs
        return args, kwargs | {"closure": watched}

    def _after_update(self, *_: Any) -> None:
        if not self._is_aside and not self._recorder.is_marking:
            self._recorder.end_update()
