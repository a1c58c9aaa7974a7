"""A draw's numbers in a form that is the same for every distribution.

Each stream is held against the law that its kernel was given in that very call. So honest numbers become
independent coins and uniform cells, even where one draw's parameters come from another draw.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rngparity.core.draws import Draw
from rngparity.core.verdicts import Cause
from rngparity.tracing.catalogue import Arguments
from rngparity.tracing.kernels import KernelCall

FINE_CELLS, COARSE_CELLS = 2**21, 16
"""The most and the fewest equally likely cells of a continuous law. Rounding decides how many it has."""
_TAILS = 2.0 ** -np.arange(2, 21)
QUANTILES = np.unique([*_TAILS, *(1 - _TAILS), *np.arange(1, 16) / 16])
UNKNOWN = -1
_INTEGERS = ("randint", "randint_like", "random", "randperm")


@dataclass(frozen=True)
class Numbers:
    """The stream of one draw in one call. Arrays have the draw's shape, and `UNKNOWN` where it is not known.

    Attributes:
        heads: A coin for each element: a mask's own, or else whether the value lies in its law's lower half.
        chance: Of heads, for all elements or for each.
        slack: How far rounding in the draw's dtype may move any probability.
        cells: For a law with many outcomes, which of `cell_count` equally likely ones each element is.
        below: For a continuous law, how many values lie below each of `QUANTILES`.
        impossible: In words, the values that the law cannot give.
        is_relative: The coins compare each value with an honest one, so equal values may give unlike coins.
    """

    call: int
    draw: Draw
    heads: NDArray[np.int8]
    chance: Any = 0.5
    slack: float = 0.0
    cells: NDArray[np.int32] | None = None
    cell_count: int = 0
    below: NDArray[np.intp] | None = None
    impossible: str | None = None
    is_mask: bool = False
    is_relative: bool = False

    @property
    def is_permutation(self) -> bool:
        return self.draw.op == "randperm"

    @property
    def symbols(self) -> NDArray[Any]:
        return self.heads if self.cells is None else self.cells

    @property
    def known(self) -> NDArray[np.bool_]:
        known: NDArray[np.bool_] = self.heads != UNKNOWN
        return known

    def without(self, forgotten: NDArray[np.bool_]) -> "Numbers":
        """The coins, with some more of them unknown."""
        return replace(self, heads=np.where(forgotten, np.int8(UNKNOWN), self.heads))


@dataclass(frozen=True)
class Flaw:
    """Something that honest numbers do not do.

    Attributes:
        calls_apart: For numbers that are used twice, how many calls lie between the two uses.
        is_systematic: Calls with different numbers all lean one way, which no reuse of numbers explains.
    """

    cause: Cause
    draws: tuple[Draw, ...]
    text: str
    calls_apart: int | None = None
    is_systematic: bool = False

    @property
    def is_within_one_stream(self) -> bool:
        return self.calls_apart == 0 and len(self.draws) == 1


def by_draw(pool: Iterable[Numbers]) -> dict[Draw, list[Numbers]]:
    calls = defaultdict(list)
    for each in pool:
        calls[each.draw].append(each)
    return calls


def _normal(x: Tensor, a: Arguments) -> Tensor:
    return torch.special.ndtr((x - _wide(a.get("mean", 0))) / _wide(a.get("std", 1)))  # type: ignore[no-any-return]


def _uniform(x: Tensor, a: Arguments) -> Tensor:
    return (x - a.get("from", 0)) / (a.get("to", 1) - a.get("from", 0))  # type: ignore[no-any-return]


_DISTRIBUTION_FUNCTIONS: dict[str, Callable[[Tensor, Arguments], Tensor]] = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), _uniform),
    **dict.fromkeys(("randn", "randn_like", "normal"), _normal),
    "log_normal": lambda x, a: _normal(x.log(), a),
    "exponential": lambda x, a: -torch.expm1(-a["lambd"] * x),
    "_standard_gamma": lambda x, a: torch.special.gammainc(_wide(a["self"]), x),
    "cauchy": lambda x, a: 0.5 + torch.atan((x - a["median"]) / a["sigma"]) / math.pi,
}


def has_independent_elements(kernel: KernelCall) -> bool:
    """Near enough, as a permutation's are. A weighted sample's without replacement are not."""
    if kernel.name == "multinomial":
        return bool(kernel.arguments["replacement"]) or kernel.arguments["num_samples"] == 1
    return kernel.kernel.family != "hidden" and kernel.name != "_sample_dirichlet"


def numbers_of(
    call: int, draw: Draw, kernel: KernelCall, stream: Tensor, redraw: Callable[[], Any]
) -> Numbers:
    """Put a stream in the common form.

    Args:
        stream: For a mask or slopes, NaN marks an element that is not known.
        redraw: Gives an honest stream with the same parameters, for a law that has no formula here.
    """
    dtype, family = draw.dtype or stream.dtype, kernel.kernel.family
    values = _real(stream, kernel)
    eps = torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0
    is_unknown = values.isnan() & (family in ("mask", "attention", "slopes"))
    if kernel.kernel.is_mask:
        possible, allowed = (values == 0) | (values == 1), "0 or 1"
    else:
        low, high = _support(kernel, dtype)
        possible, allowed = values.isfinite() & (values >= low) & (values < high), f"in [{low:g}, {high:g})"
    if kernel.name in _DISTRIBUTION_FUNCTIONS and dtype.is_floating_point:
        is_unknown |= _is_beyond_the_dtype(values, kernel, torch.finfo(dtype))
    strays = values[~possible & ~is_unknown]
    impossible = f"has values that are not {allowed}, such as {strays[0]:g}" if len(strays) else None
    if kernel.name == "randperm" and len(values.unique()) < len(values):
        impossible = impossible or "has a permutation with a value that occurs twice"
    numbers = partial(Numbers, call, draw, impossible=impossible)

    if kernel.kernel.is_mask:
        chance = _wide(kernel.keep_probability).numpy()
        return numbers(_coded(values, possible, np.int8), chance, max(eps / 2, 1e-6), is_mask=True)
    if kernel.name in _DISTRIBUTION_FUNCTIONS:
        return _continuous(numbers, kernel, values, possible, eps)
    if kernel.name in _INTEGERS and 2 <= high - low < math.inf and (high - low) * eps <= 1:
        count = min(int(high - low), FINE_CELLS)
        cells = (values - low) * count / (high - low)
        heads, bias = _coded(cells < count // 2, possible, np.int8), min((high - low) / 2**31, 0.07)
        return numbers(heads, count // 2 / count, bias, _coded(cells, possible), count)  # that of a remainder
    if kernel.name == "multinomial":
        return _categories(numbers, kernel.arguments["self"], values, possible)
    # Two draws from one law are exchangeable: unless they tie, either is as likely to be the smaller.
    other = _real(redraw(), kernel)
    is_apart = possible & ~torch.isclose(values, other, rtol=4 * eps, atol=0)
    return numbers(_coded(values < other, is_apart, np.int8), slack=4 * eps, is_relative=True)


def _real(stream: Tensor, kernel: KernelCall) -> Tensor:
    """A complex number is two real ones. Those of a normal one share its variance."""
    if not stream.is_complex():
        return _wide(stream)
    parts, mean = _wide(torch.view_as_real(stream)), kernel.arguments.get("mean", 0)
    if kernel.kernel.family != "normal":
        return parts
    centre = torch.view_as_real(mean.cpu()) if isinstance(mean, Tensor) and mean.is_complex() else _wide(mean)
    return (parts - centre) * math.sqrt(2) + centre


def _is_beyond_the_dtype(values: Tensor, kernel: KernelCall, limits: torch.finfo) -> Tensor:
    """The infinities and zeros of a law that really reaches so far, as Cauchy's does in float16."""

    def rank(x: float) -> Tensor:
        return _DISTRIBUTION_FUNCTIONS[kernel.name](_wide(x), kernel.arguments).nan_to_num()

    overflows = values.isinf() & (1 - rank(limits.max) > 1e-12)
    return overflows | (values == 0) & (limits.tiny > 1e-10)


def _categories(
    numbers: Callable[..., Numbers], weights: Tensor, values: Tensor, possible: Tensor
) -> Numbers:
    """The coin is whether the category is among the first ones, which have about half of the weight."""
    shares = _wide(weights).cumsum(-1) / _wide(weights).sum(-1, keepdim=True)
    last = (shares - 0.5).abs().argmin(-1, keepdim=True)
    chance, slack = shares.gather(-1, last).expand_as(values), max(1e-4, 2 * torch.finfo(weights.dtype).eps)
    return numbers(_coded(values <= last, possible, np.int8), chance.numpy(), slack)


def _continuous(
    numbers: Callable[..., Numbers], kernel: KernelCall, values: Tensor, possible: Tensor, eps: float
) -> Numbers:
    def rank(x: Tensor) -> Tensor:
        return _DISTRIBUTION_FUNCTIONS[kernel.name](x, kernel.arguments)

    ranks = rank(values)
    # How much of the law lies within one rounding of a value. A law with no width has no numbers to judge.
    width = (rank(values * (1 + eps)) - rank(values * (1 - eps))).abs()
    known = possible & (width < 0.1) & ranks.isfinite()
    coarsest = max(eps, float(width[known].max()) if known.any() else 0.0)
    finest = max(COARSE_CELLS, 2 ** int(-math.log2(4 * coarsest)))  # each holds about as many values
    count = FINE_CELLS if coarsest * FINE_CELLS <= 1 else finest
    cells = _coded((ranks.nan_to_num() * count).clamp(0, count - 1), known)
    below = np.searchsorted(np.sort(ranks[known].numpy()), QUANTILES)
    return numbers(_coded(ranks < 0.5, known, np.int8), 0.5, 2 * coarsest, cells, count, below)


def _support(kernel: KernelCall, dtype: torch.dtype) -> tuple[float, float]:
    """Its bounds as the dtype rounds them, where that is outwards."""
    bounds = kernel.kernel.support(kernel.arguments) if kernel.kernel.support else (-math.inf, math.inf)
    if any(isinstance(bound, Tensor) for bound in bounds) or dtype.is_complex or bounds[0] == bounds[1]:
        return -math.inf, math.inf
    low, high = bounds
    if dtype.is_floating_point:
        low = min(low, torch.tensor(low, dtype=dtype, device="cpu").item())
        high = max(high, torch.tensor(high, dtype=dtype, device="cpu").item())
    return low, high


def _wide(value: Any) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()


def _coded(codes: Tensor, known: Tensor, dtype: type = np.int32) -> Any:
    return np.atleast_1d(torch.where(known, codes.double().floor(), UNKNOWN).numpy().astype(dtype))
