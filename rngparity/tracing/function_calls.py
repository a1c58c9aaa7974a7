"""Finding and exposing draws among the torch calls of a running function.

This serves executors with an unknown front end: run or traced, the function makes its calls.
"""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from rngparity.compat.patches import replaced
from rngparity.core.draws import ObservedDraw, Site
from rngparity.tracing.catalogue import canonical, draws_with, name_of
from rngparity.tracing.decompositions import DECOMPOSITIONS
from rngparity.tracing.kernels import tensors_in


class CallExposer(TorchFunctionMode):
    """Notes the random calls of a function as it runs.

    Attributes:
        observed_draws: Each random call with a copy of its result, which a later op may overwrite.
        intermediates: The results of the calls downstream of those.
    """

    def __init__(self, decomposed: bool) -> None:
        super().__init__()
        self.observed_draws: list[ObservedDraw] = []
        self.intermediates: list[Tensor] = []
        self._decomposed = decomposed
        self._outer: Site | None = None
        self._random: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_draw = draws_with(func, args, kwargs)
        decomposition = DECOMPOSITIONS.get(canonical(name_of(func))) if is_draw and self._decomposed else None
        if decomposition is not None:
            with replaced(self, "_outer", self._outer or Site(name_of(func), decomposed=True)), self:
                return decomposition(*args, **kwargs)
        result = func(*args, **kwargs)
        if is_draw:
            copy = result.clone() if isinstance(result, Tensor) else None
            self.observed_draws.append((self._outer or Site(name_of(func)), copy))
        elif not any(id(tensor) in self._random for tensor in tensors_in((args, kwargs))):
            return result
        elif isinstance(result, Tensor):
            self.intermediates.append(result)
        self._random |= {id(tensor): tensor for tensor in tensors_in(result)}
        return result
