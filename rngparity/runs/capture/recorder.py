"""Turning what a training run does into rows: model calls, backward passes, and optimizers' updates."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import SGD, Optimizer

from rngparity.core.trees import tensors_of
from rngparity.runs.capture import optimizers
from rngparity.runs.capture.draft import RowDraft, shapes_of
from rngparity.runs.capture.edits import EditWatcher
from rngparity.runs.capture.evaluations import EvalCall
from rngparity.runs.capture.graphs import GraphSurvey, epsilon_of
from rngparity.runs.capture.seeding import SeedWatcher
from rngparity.runs.capture.sketchers import Sketchers, TensorGroup
from rngparity.runs.capture.states import Seedings, States, TorchStates, key_state, other_states
from rngparity.runs.capture.tensors import all_readable, call_unobserved, readable, stored_parts
from rngparity.runs.format.files import RecordWriter
from rngparity.runs.format.rows import KEY, digest

P = ParamSpec("P")

_DATA = Tensor, Mapping, Sequence
_LARGEST_BUFFER = 2**16  # larger ones are masks and tables, which training does not change
_GRADIENTS = "gradients", "first_gradient", "last_gradients"
_OF_AN_UPDATE = (
    *_GRADIENTS, "weights_before", "weights_after", "weight_checksum", "first_moment", "other_moments",
    "counter", "settings",
)  # fmt: skip


class ModelCall(NamedTuple):
    """A call that no other model call encloses.

    Attributes:
        callee: A module, or a compiled or pinned function, inside which no module can be seen.
        compiled: Gives the callee as it is compiled or pinned, if calling it would not run that.
    """

    callee: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_function: bool
    compiled: Callable[[], Callable[..., Any]] | None = None


def _harmless(
    method: Callable[Concatenate["StepRecorder", P], None],
) -> Callable[Concatenate["StepRecorder", P], None]:
    """The training cannot see the method's ops, and its failure ends only the recording."""

    @wraps(method)
    def guarded(self: "StepRecorder", /, *args: P.args, **kwargs: P.kwargs) -> None:
        if self.writer.is_open:
            try:
                call_unobserved(method, self, *args, **kwargs)
            except Exception as error:
                self.writer.close(error)

    return guarded


def _parameters(module: nn.Module) -> Iterator[nn.Parameter]:
    """Users override `parameters`, or hide it behind an attribute of that name."""
    return (parameter for _, parameter in nn.Module.named_parameters(module))


def _tensors_in(values: list[Any]) -> list[Tensor]:
    """Most often they are all tensors, and need no walk."""
    return values if all(isinstance(each, Tensor) for each in values) else tensors_of(values)


@lru_cache(16)
def _digest_of_name(name: str) -> int:
    return digest(name.encode())


def _is_data(argument: Any) -> bool:
    """A function may also be given its trainer, whose tensors are no batch."""
    return isinstance(argument, _DATA) or dataclasses.is_dataclass(argument)


def _takes_buffers_from_peer(module: nn.Module) -> bool:
    """DDP is about to overwrite them with its first rank's, which are also those that a checkpoint holds."""
    if not isinstance(module, nn.parallel.DistributedDataParallel):
        return False
    return bool(module.broadcast_buffers) and torch.distributed.get_rank(module.process_group) > 0


class _Pass(NamedTuple):
    """A model call: where its random numbers began, and how many backward passes came before it."""

    place: tuple[TorchStates, int]
    backwards: int
    batch: list[weakref.ref[Tensor]]

    def repeats(self, earlier: "_Pass") -> bool:
        """A second pass over the same batch, as sharpness-aware training makes, may well share its masks."""
        is_same_batch = [id(each()) for each in self.batch] == [id(each()) for each in earlier.batch]
        return self.place == earlier.place and self.backwards > earlier.backwards and not is_same_batch


class StepRecorder:
    """Is told what the run does, and writes a row at the end of each update or marked step.

    Attributes:
        is_marking: A block of `mark_step` is open, which takes the place of the optimizers' updates.
    """

    def __init__(self, writer: RecordWriter, private: Sequence[object]) -> None:
        self.writer, self._private = writer, private
        self.counter = optimizers.StepCounter()
        self.is_marking = False
        self._marks = 0
        self._sketchers = Sketchers()
        self._edits = EditWatcher(self._sketchers, writer)
        self._draft: RowDraft | None = None
        self._last_exit: States | None = None
        self._updating: Optimizer | None = None
        self._has_gradients = self._follows_module = False
        self._eval_call: EvalCall | None = None  # the last, while the draft has no other kind
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._given: list[torch.UntypedStorage] = []
        self._graph = GraphSurvey()
        self._backwards = 0
        self._seeds = SeedWatcher(writer)
        self._pass: _Pass | None = None
        self._first_drawing_pass: _Pass | None = None

    @property
    def upcoming_step(self) -> int:
        return self._marks + self.counter.upcoming

    def is_model(self, call: ModelCall) -> bool:
        """Whether the call is a part of the step, unlike a validation pass or an image transform."""
        if not isinstance(call.callee, nn.Module):
            is_update = self._draft and self._draft.row.backwards and not (call.args or call.kwargs)
            return self.is_marking or (torch.is_grad_enabled() and not is_update)
        parameters = _parameters(call.callee)
        if (first := next(parameters, None)) is None:
            return False
        is_trained = torch.is_grad_enabled() and (
            first.requires_grad or any(each.requires_grad for each in parameters)
        )
        if not is_trained:
            self._follows_module = True
            self._seeds.forget_since_call()
        return self.is_marking or is_trained

    @_harmless
    def enter_call(self, call: ModelCall, autocast: Sequence[torch.dtype]) -> None:
        arguments = [*call.args, *(call.kwargs[name] for name in sorted(call.kwargs))]
        given = _tensors_in([each for each in arguments if _is_data(each) or not call.is_function])
        self._drop_validation(call, given)
        now = TorchStates.now()
        draft = self._open(now)
        row, key = draft.row, key_state()
        self._seeds.note_call(now, self.upcoming_step, self._backwards)
        self._pass = _Pass((now, key), row.backwards, list(map(weakref.ref, given)))
        row.calls += 1
        row.through_function |= call.is_function
        row.follows_module |= self._follows_module
        row.entry[KEY] = row.entry[KEY] or key
        draft.note_epsilon(epsilon_of(autocast))
        if isinstance(call.callee, nn.Module):
            inner = getattr(call.callee, "_orig_mod", call.callee)
            row.is_data_parallel |= isinstance(inner, nn.parallel.DistributedDataParallel)
            if not self.writer.rows:  # they can explain a difference, and are too many to read in each step
                frozen = [each for each in _parameters(inner) if not each.requires_grad]
                draft.add_sketch(None, TensorGroup(self._sketchers, frozen), checksum="frozen_checksum")
            if not row.backwards:
                self._add_buffers(inner)
        self._add_batch(given)

    @_harmless
    def leave_call(self, results: list[Any]) -> None:
        draft, now = self._open(), TorchStates.now()
        self._seeds.forget_since_call()
        if not draft.row.backwards:
            draft.note_forward_draws(now)  # now, in case the caller puts the state back
        if (ended := self._pass) is not None and ended.place != (now, key := key_state()):
            draft.row.used_in_forward[KEY] |= key != ended.place[1]
            self._first_drawing_pass = self._first_drawing_pass or ended
            draft.row.repeats_a_pass |= ended.repeats(self._first_drawing_pass)
        returned = _tensors_in(results)
        if self._eval_call is not None:
            self._eval_call.note_outputs(returned)
        outputs = all_readable(each for each in returned if each.requires_grad or self.is_marking)
        if outputs:
            draft.add_outputs(outputs)
        storages = (each.untyped_storage() for each in outputs if not each.is_sparse)
        self._made.update(each for each in storages if not any(each is given for given in self._given))
        self._given = []

    @_harmless
    def note_compiled(self) -> None:
        if self._draft is not None:
            self._draft.row.is_compiled = True

    @_harmless
    def note_backward(self, losses: Sequence[Any]) -> None:
        if self._draft is None:  # no model was seen, so the step began at some time after the last
            self._draft = RowDraft(self._sketchers, self._private, self._last_exit or self._states())
            self._draft.note_seedings(self._seeds.since_exit)
        draft, self._eval_call = self._draft, None
        losses = [each for each in losses if isinstance(each, Tensor)]
        if not draft.row.backwards:
            draft.note_forward_draws()
        draft.row.backwards += 1
        for loss in losses:
            draft.add_number("loss", loss)
        self._backwards += 1
        if self._backwards < 4 or self._backwards % 61 == 0:  # the walk is slow, and graphs seldom change
            self._graph.add(losses)

    @_harmless
    def end_backward(self) -> None:
        self._edits.sample_after_backward()

    @_harmless
    def note_unscaling(self, optimizer: Optimizer, factor: Tensor) -> None:
        self._edits.note_unscaling(optimizer, factor)

    @_harmless
    def note_skip(self) -> None:
        self.writer.write_event("skip", update=self.writer.rows)

    @_harmless
    def note_end(self) -> None:
        if self._draft is not None and self._eval_call is None:
            self.writer.write_event("unfinished", calls=self._draft.row.calls)

    @_harmless
    def begin_seeding(self, column: int) -> None:
        self._seeds.note_coming(column)

    @_harmless
    def note_seeding(self, column: int, place: str) -> None:
        seeded = Seedings.just_made(column)
        self._seeds.note(seeded)
        if self._draft is not None:
            self._draft.note_seedings(seeded)
        if self._draft or self.writer.rows:
            self._seeds.note_place(column, place, self.upcoming_step)

    @_harmless
    def begin_update(self, optimizer: Optimizer) -> None:
        """An optimizer that wraps another calls this twice: the inner one counts."""
        self._updating, self._has_gradients, self._eval_call = optimizer, False, None
        draft = self._open()
        if draft.row.parameter_shapes:
            draft.forget(*_OF_AN_UPDATE)
        parameters = optimizers.parameters_of(optimizer)
        self._add_weights_before(parameters)
        first, others, most = optimizers.moments_of(optimizer, parameters)
        moments = TensorGroup(self._sketchers, first + others)
        draft.add_sketch("first_moment", moments, slice(len(first)), most=most)
        draft.add_sketch("other_moments", moments, slice(len(first), None), most=most)
        draft.add_number("counter", optimizers.counter_of(optimizer, parameters))
        for column, value in optimizers.settings_of(optimizer):
            draft.add_number("settings", value, column)
        draft.row.optimizer_class = _digest_of_name(type(optimizer).__name__)
        draft.row.is_adaptive = not isinstance(optimizer, SGD)

    @_harmless
    def note_gradients(self) -> None:
        """Before the update, which may write to them."""
        if self._updating is not None and not self._has_gradients:
            self._has_gradients = True
            self._add_gradients(optimizers.parameters_of(self._updating), self._updating)

    @_harmless
    def end_update(self) -> None:
        optimizer, self._updating = self._updating, None
        if optimizer is not None and (parameters := optimizers.parameters_of(optimizer)):
            draft = self._add_weights_after(parameters)
            # A `GradScaler` leaves it to a fused optimizer to skip the step.
            if isinstance(found := getattr(optimizer, "found_inf", None), Tensor) and draft.fetch_with(found):
                draft.forget(*_OF_AN_UPDATE)
                self.note_skip()
                return
            draft.row.optimizer = self.counter.count(optimizer, draft.row.parameter_shapes)
            self._write(self._marks + self.counter.step)

    @_harmless
    def begin_mark(self, weights: Sequence[Tensor], batch: Any) -> None:
        self._draft = self._eval_call = None
        self._open().row.is_marked = True
        self._add_weights_before(weights)
        self._add_batch(tensors_of(batch))

    @_harmless
    def add_outputs(self, outputs: Any) -> None:
        self._open().add_outputs(all_readable(tensors_of(outputs)))

    @_harmless
    def end_mark(self, weights: Sequence[Tensor]) -> None:
        if any(each.is_leaf and each.grad is not None for each in weights):
            self._add_gradients([each for each in weights if each.is_leaf])
        self._add_weights_after(weights).row.is_adaptive = True  # for all that is known
        self._write(self.upcoming_step)
        self._marks += 1

    def _states(self, now: TorchStates | None = None) -> States:
        return now or TorchStates.now(), other_states(self._private)

    def _open(self, now: TorchStates | None = None) -> RowDraft:
        if self._draft is None:
            self._draft = RowDraft(self._sketchers, self._private, entry := self._states(now))
            seeded = self._seeds.that_lasted(self._last_exit, entry)
            if self._last_exit is not None:
                self._draft.note_draws_since(seeded.over(self._last_exit))
        return self._draft

    def _drop_validation(self, call: ModelCall, given: Sequence[Tensor]) -> None:
        """One that left gradients on looks like the step's beginning, until a call in train mode follows."""
        earlier, self._eval_call = self._eval_call, None
        if isinstance(call.callee, nn.Module) and not call.callee.training:
            if self._draft is None or earlier:
                self._eval_call = EvalCall(call.callee)
        elif (
            earlier and not self.is_marking and earlier.was_validation() and not any(t.grad_fn for t in given)
        ):
            self._draft = None

    def _add_batch(self, tensors: Sequence[Tensor]) -> None:
        """What a model has made, such as a GAN's fakes or a hidden state, is a result and no batch."""
        given = all_readable(
            each for each in tensors if each.grad_fn is None and not isinstance(each, nn.Parameter)
        )
        parts = [part for each in given for part in stored_parts(each)]
        batch = [each for each in parts if each.untyped_storage() not in self._made]
        self._given = [each.untyped_storage() for each in batch]
        self._open().add_batch(batch)

    def _add_buffers(self, module: nn.Module) -> None:
        """Such as running statistics, which no result of a training step shows."""
        parts = list(nn.Module.modules(module))
        overwritten = {id(each) for ddp in filter(_takes_buffers_from_peer, parts) for each in ddp.modules()}
        buffers = [
            buffer
            for part in parts
            if part._buffers and id(part) not in overwritten
            for name, buffer in part._buffers.items()
            if name not in part._non_persistent_buffers_set and buffer is not None and not is_lazy(buffer)
            if buffer.is_floating_point() and buffer.numel() <= _LARGEST_BUFFER
        ]
        if buffers:
            self._open().add_buffers(all_readable(buffers))

    def _add_weights_before(self, weights: Sequence[Tensor]) -> None:
        draft, group = self._open(), TensorGroup(self._sketchers, weights)
        draft.row.parameter_shapes = shapes_of(0, *group.lengths)
        draft.row.weight_epsilon = epsilon = group.epsilon
        draft.note_epsilon(epsilon)
        draft.add_sketch("weights_before", group)

    def _add_gradients(self, parameters: Sequence[Tensor], optimizer: Optimizer | None = None) -> None:
        found = [each.grad for each in parameters]
        present = gradients = TensorGroup(self._sketchers, [each for each in found if each is not None])
        if len(present.tensors) < len(found):
            filled = [
                _zeros_for(p) if grad is None else grad for p, grad in zip(parameters, found, strict=True)
            ]
            gradients = TensorGroup(self._sketchers, filled)
        draft = self._open()
        draft.add_sketch("gradients", gradients)
        if optimizer is not None:
            draft.set_samples(self._edits.samples_to_compare(optimizer, present))
        if parameters and not self._graph.is_smooth:  # where a jump lies can show that it is no tie
            draft.add_sketch("first_gradient", gradients, slice(1))
            draft.add_sketch("last_gradients", gradients, slice(-2, None))
            draft.row.first_sees_ties = self._graph.is_behind_all_kinks(parameters[0])
            draft.row.last_see_no_tie = all(map(self._graph.is_behind_no_kink, parameters[-2:]))
        # A `GradScaler` leaves it to a fused optimizer to unscale them.
        if isinstance(scale := getattr(optimizer, "grad_scale", None), Tensor):
            for field in _GRADIENTS:
                draft.divide(field, scale)

    def _add_weights_after(self, weights: Sequence[Tensor]) -> RowDraft:
        draft = self._open()
        draft.add_sketch("weights_after", TensorGroup(self._sketchers, weights), checksum="weight_checksum")
        return draft

    def _write(self, step: int) -> None:
        draft = self._open()
        draft.row.step, draft.row.is_smooth = step, self._graph.is_smooth
        draft.note_epsilon(self._graph.epsilon)
        self._draft, self._eval_call, self._follows_module = None, None, False
        if not self.writer.rows and torch.distributed.is_available() and torch.distributed.is_initialized():
            self.writer.write_event("world", ranks=torch.distributed.get_world_size())
        row = draft.finished()
        self._edits.note_update(draft.samples)
        self.writer.write_row(row)
        self._last_exit, self._seeds.since_exit, self._first_drawing_pass = draft.exit, Seedings(), None


def _zeros_for(parameter: Tensor) -> Tensor:
    """A missing gradient is the same as one of zeros. These take no memory."""
    if (plain := readable(parameter)) is None:
        return parameter
    return torch.zeros_like(plain) if plain.is_sparse else plain.new_zeros(()).expand(plain.numel())
