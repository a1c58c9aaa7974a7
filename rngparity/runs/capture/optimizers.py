"""Reading an optimizer, and counting steps where there are several."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rngparity.runs.format.rows import SETTINGS

_MOST_READ_WHOLE, _SAMPLED, _SAMPLE_LENGTH = 2**15, 3, 1024


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def moments_of(
    optimizer: Optimizer, parameters: list[Tensor]
) -> tuple[list[Tensor], list[Tensor], int | None]:
    """Each parameter's first tensor of state, and the others, which may be of quite another size.

    Of a large model it is a sample, which only explains a difference that the update itself shows.
    The last result is then how many elements to read of each.
    """
    first: list[Tensor] = []
    others: list[Tensor] = []
    is_large = sum(map(Tensor.numel, parameters)) > _MOST_READ_WHOLE
    for parameter in parameters[:: -(len(parameters) // _SAMPLED + 1)] if is_large else parameters:
        state = optimizer.state.get(parameter, {})
        found = [state[name] for name in sorted(state, key=str) if name != "step"]
        found = [each for each in found if isinstance(each, Tensor) and each.is_floating_point()]
        first += found[:1]
        others += found[1:]
    return first, others, _SAMPLE_LENGTH if is_large else None


def counter_of(optimizer: Optimizer, parameters: list[Tensor]) -> Any:
    """How often the optimizer says that it has stepped: a number or a tensor."""
    for parameter in parameters:
        if "step" in (state := optimizer.state.get(parameter, {})):
            return state["step"]
    return 0


def settings_of(optimizer: Optimizer) -> Iterator[tuple[int, Any]]:
    """Terms to add to each column of settings. Later groups weigh less, so that a swap of two shows."""
    for position, group in enumerate(optimizer.param_groups, start=1):
        values = group | dict(zip(("beta1", "beta2"), group.get("betas") or (), strict=False))
        if group.get("decoupled_weight_decay") is False:  # this alone tells Adam from AdamW
            values["coupled_weight_decay"] = group.get("weight_decay")
        for column, name in enumerate(SETTINGS):
            if (value := values.get(name)) is not None and isinstance(value, (int, float, Tensor)):
                yield column, value / position


@dataclass
class _KnownOptimizer:
    optimizer: weakref.ref[Optimizer]
    shapes: int
    first_parameter: int
    last_step: int = -1
    updates: int = 0


class StepCounter:
    """A step is a round in which each optimizer updates at most once."""

    def __init__(self) -> None:
        self.step = 0
        self._known: list[_KnownOptimizer] = []
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    @property
    def upcoming(self) -> int:
        """The step to which the next update will belong, if the optimizers keep to their turns."""
        is_waiting = any(each.last_step == self.step - 1 for each in self._known)
        return self.step + (bool(self._known) and not is_waiting)

    def count(self, optimizer: Optimizer, shapes: int) -> int:
        """Enter an update. Returns the optimizer's number."""
        number = self._number_of(optimizer, shapes)
        if self._known[number].last_step == self.step:
            self.step += 1
        self._known[number].last_step = self.step
        self._known[number].updates += 1
        self._seen.add(optimizer)
        return number

    def _number_of(self, optimizer: Optimizer, shapes: int) -> int:
        for number, known in enumerate(self._known):
            if known.optimizer() is optimizer:
                return number
        new = _KnownOptimizer(weakref.ref(optimizer), shapes, id(parameters_of(optimizer)[0]))
        for number, known in enumerate(() if optimizer in self._seen else self._known):
            # A resume makes a new optimizer in an old one's place. Twins, as of two critics, start together.
            is_stale = known.updates > 1 or known.last_step < self.step or known.optimizer() is None
            if known.shapes == shapes and (is_stale or known.first_parameter == new.first_parameter):
                new.last_step, self._known[number] = known.last_step, new
                return number
        own = set(map(id, parameters_of(optimizer)))  # one that takes over more layers begins a step too
        taken_over = [each for each in self._known if each.first_parameter in own and each.updates > 1]
        new.last_step = max((each.last_step for each in taken_over), default=-1)
        self._known.append(new)
        return len(self._known) - 1
