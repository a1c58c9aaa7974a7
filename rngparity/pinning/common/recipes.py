"""How each of torch's random kernels is made from the Philox stream. Published: no recipe may change.

Recipes use only tensors' operators and methods, so that they run on Thunder's proxies too. Whatever must
be bit-equal everywhere takes steps that round the same with and without fused multiply-adds.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rngparity.pinning.common.philox_stream import philox, philox_at, uniforms_in_pieces, working_dtype
from rngparity.pinning.common.refusals import Unpinnable
from rngparity.pinning.common.rows.batch_part import WHOLE, in_whole_batch
from rngparity.pinning.common.shards import Parts, positions, whole_shape
from rngparity.tracing.catalogue import Arguments
from rngparity.tracing.kernels import KernelCall

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class PhiloxSource:
    """The stream of one draw, and what the draw is to be. With `parts`, `shape` is that of a shard of it.

    Attributes:
        state: The key and the offset of draw 0. For a part of a batch, the span of each draw follows.
    """

    state: Any
    draw: int
    shape: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    parts: Parts = field(default_factory=dict)

    def numbers(self, dtype: torch.dtype, normal: bool = False) -> Any:
        state = self.state.to(self.device)
        has_rows = len(state) > 2
        if not (self.parts or has_rows):
            return philox(state, self.draw, self.shape, dtype, normal)
        at = positions(self.shape, self.parts, self.device)
        if has_rows:
            state, span = state[:2], state[2:].view(-1, len(WHOLE))[self.draw]
            at = in_whole_batch(at, math.prod(whole_shape(self.shape, self.parts)), span)
        return philox_at(state, self.draw, at, dtype, normal)

    def checked(self, result: Any, conditions: Any, message: str) -> Any:
        torch._assert_async(conditions.all(), message)
        return result

    @property
    def working(self) -> torch.dtype:
        if self.dtype not in _FLOATS:
            raise Unpinnable(f"the Philox stream has no such numbers in {self.dtype}")
        return working_dtype(self.dtype)


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def nearest(number: float, dtype: torch.dtype) -> float:
    """`number` rounded to a float dtype. In plain Python, since a tensor made here would be traced."""
    info = torch.finfo(dtype)
    spacing = _spacing(number, dtype)
    return float(number) if info.bits == 64 else round(number / spacing) * spacing


def _spacing(number: float, dtype: torch.dtype) -> float:
    info = torch.finfo(dtype)
    return math.ldexp(info.eps, math.frexp(max(abs(number), info.tiny))[1] - 1)


def dropout_scale(p: float, dtype: torch.dtype, device: torch.device) -> float:
    """What eager's dropout multiplies the kept elements by, to the last bit."""
    if p == 1:
        return 0.0
    if dtype == torch.float64 or not dtype.is_floating_point:
        return 1 / (1 - p)
    scale = float(np.float32(1) / np.float32(1 - p))
    return nearest(scale, dtype) if device.type == "cpu" else scale


def _between(low: float, high: float, source: PhiloxSource) -> Any:
    low, high, dtype, working = float(low), float(high), source.dtype, source.working
    _require(low <= high, f"uniform_ expects to return a [from, to) range, but found from={low} > to={high}")
    if (low, high) == (0, 1):
        return source.numbers(dtype)
    _require(high - low <= torch.finfo(dtype).max, f"uniform_ expects to - from to be finite in {dtype}")
    low, high = nearest(low, dtype), nearest(high, dtype)
    width = nearest(high - low, working)
    # The clamp never acts. It keeps a compiler from fusing the product with the sum.
    value = (source.numbers(working) * width).clamp(max=width) + low
    rounds_to_high = high if dtype == working else high - _spacing(np.nextafter(high, -math.inf), dtype) / 2
    return value.masked_fill(value >= rounds_to_high, low)


def _uniform(a: Arguments, source: PhiloxSource) -> Any:
    return _between(a.get("from", 0), a.get("to", 1), source)


def _normal(a: Arguments, source: PhiloxSource) -> Any:
    mean, std = a.get("mean", 0), a.get("std", 1)
    value = source.numbers(source.working, normal=True)
    if hasattr(std, "shape"):
        return source.checked(value * std + mean, std >= 0, "normal expects all elements of std >= 0.0")
    _require(std >= 0, f"normal expects std >= 0.0, but found std {std}")
    return value if not hasattr(mean, "shape") and (mean, std) == (0, 1) else value * std + mean


def _open_unit(source: PhiloxSource, dtype: torch.dtype) -> Any:
    """Uniforms on (0, 1): a 0 of the stream stands for a number that was rounded up to 1."""
    unit = source.numbers(dtype)
    return unit.masked_fill(unit == 0, 1 - torch.finfo(dtype).eps / 2)


def _exponential(a: Arguments, source: PhiloxSource) -> Any:
    _require(a["lambd"] > 0, f"exponential_ expects lambda > 0.0, but found lambda={a['lambd']}")
    value = _open_unit(source, source.working).log() * (-1 / a["lambd"])
    return value.clamp(min=2.0**-24) if source.dtype == torch.float16 else value


def _geometric(a: Arguments, source: PhiloxSource) -> Any:
    _require(0 < a["p"] < 1, f"geometric_ expects p to be in (0, 1), but got p={a['p']}")
    return (_open_unit(source, torch.float64).log() / math.log1p(-a["p"])).ceil()


def _cauchy(a: Arguments, source: PhiloxSource) -> Any:
    _require(a["sigma"] > 0, f"cauchy_ expects sigma > 0.0, but found sigma={a['sigma']}")
    return ((source.numbers(torch.float64) - 0.5) * math.pi).tan() * a["sigma"] + a["median"]


def _mask(p: Any, source: PhiloxSource) -> Any:
    unit = source.numbers(torch.float32)
    if hasattr(p, "shape"):
        p = p.to(source.device)
        return source.checked(unit < p, (p >= 0) & (p <= 1), "bernoulli expects all p to be in [0, 1]")
    return unit < _threshold(p)


def _threshold(p: float) -> float:
    _require(0 <= p <= 1, f"bernoulli_ expects p to be in [0, 1], but got p={p}")
    return nearest(float(p), torch.float32)


def write_mask(out: Tensor, p: float, source: PhiloxSource) -> Tensor:
    """The recipe of `bernoulli_` for the whole of a real, contiguous CPU tensor, with no large temporary."""
    assert not source.parts and len(source.state) == 2, "a shard or a part of a batch has other positions"
    threshold, flat = _threshold(p), out.view(-1)
    for where, units in uniforms_in_pieces(source.state, source.draw, len(flat)):
        torch.lt(units, threshold, out=flat[where])
    return out


def _bernoulli(a: Arguments, source: PhiloxSource) -> Any:
    return _mask(a.get("p", a["self"]), source)


def _integers(a: Arguments, source: PhiloxSource) -> Any:
    dtype = source.dtype
    low, high = a.get("low", a.get("from", 0)), a.get("high", a.get("to"))
    if dtype in _FLOATS:
        least, most = -math.inf, int(2 / torch.finfo(dtype).eps)
    else:
        least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if hasattr(high, "shape"):
        raise Unpinnable("its bound is a tensor")
    high = most + 1 if high is None else high
    _require(low < high, f"random_ expects 'from' to be less than 'to', but got from={low} >= to={high}")
    _require(dtype in _FLOATS or (least <= low and high <= most + 1), f"the range is too wide for {dtype}")
    if high - low <= 2**32:
        return (source.numbers(torch.float64) * (high - low)).to(torch.int64) + low
    # One uniform has too few bits, so each element takes two.
    pairs = replace(source, shape=(*source.shape, 2)).numbers(torch.float64)
    halves = (pairs * 2.0**32).to(torch.int64)
    if high - low == 2**64:
        return (halves[..., 0] - 2**31) * 2**32 + halves[..., 1]
    if high - low > 2**63:
        raise Unpinnable("its range holds more than 2**63 integers")
    value = (pairs[..., 0] * 2.0**31).to(torch.int64) * 2**32 + halves[..., 1]
    return (value if high - low == 2**63 else value % (high - low)) + low


def _permutation(_: Arguments, source: PhiloxSource) -> Any:
    return source.numbers(torch.float64).sort(dim=0, stable=True)[1]


def _multinomial(a: Arguments, source: PhiloxSource) -> Any:
    weights, count = a["self"].to(torch.float64), a["num_samples"]
    _require(len(weights.shape) in (1, 2), "prob_dist must be 1 or 2 dim")
    _require(count > 0, "cannot sample n_sample <= 0 samples")
    if a["replacement"]:
        ends = weights.cumsum(-1)
        points = source.numbers(torch.float64) * ends[..., -1:]
        chosen = torch.searchsorted(ends.contiguous(), points, right=True).clamp(max=weights.shape[-1] - 1)
    else:
        _require(count <= weights.shape[-1], "cannot sample more samples than categories without replacement")
        times = -_open_unit(replace(source, shape=weights.shape), torch.float64).log()
        chosen = (weights / times).sort(dim=-1, descending=True, stable=True)[1][..., :count]
    valid = (weights >= 0) & (weights < math.inf) & (weights.sum(-1, keepdim=True) > 0)
    return source.checked(chosen, valid, "invalid multinomial distribution: negative, not finite or all zero")


_GAMMA_ROUNDS = 10
"""A round accepts at least 95% of its candidates, so all fail once in 10**13 elements."""


def _log_gamma(alpha: Any, source: PhiloxSource) -> Any:
    """Marsaglia and Tsang's method, in logarithms, since a small shape's values underflow."""
    alpha = alpha.to(torch.float64)
    unit = _open_unit(replace(source, shape=(*source.shape, 3 * _GAMMA_ROUNDS + 2)), torch.float64)
    radius, angle, test = (unit[..., first : 3 * _GAMMA_ROUNDS : 3] for first in range(3))
    d = (alpha + (alpha < 1) - 1 / 3).unsqueeze(-1)
    z = (radius.log() * -2).sqrt() * (angle * (2 * math.pi)).cos()
    root = 1 + z / (9 * d).sqrt()
    log_cube = 3 * root.masked_fill(root <= 0, 1).log()
    accepted = (root > 0) & (test.log() < z * z / 2 + d * (1 - log_cube.exp() + log_cube))
    first = log_cube.masked_fill(~accepted | (accepted.cumsum(-1) > 1), 0).sum(-1)
    boost = (unit[..., 3 * _GAMMA_ROUNDS].log() / alpha).masked_fill(alpha >= 1, 0)
    return d.squeeze(-1).log() + first + boost


def _gamma(a: Arguments, source: PhiloxSource) -> Any:
    return _log_gamma(a["self"], source).exp().clamp(min=torch.finfo(source.dtype).tiny)


def _dirichlet(a: Arguments, source: PhiloxSource) -> Any:
    info = torch.finfo(source.dtype)
    return _log_gamma(a["self"], source).softmax(-1).clamp(info.tiny, 1 - info.eps / 2)


def _slopes(a: Arguments, source: PhiloxSource) -> Any:
    return _between(a["lower"], a["upper"], source).masked_fill(a["self"] > 0, 1)


RECIPES: dict[str, Callable[[Arguments, PhiloxSource], Any]] = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), _uniform),
    **dict.fromkeys(("randn", "randn_like", "normal"), _normal),
    **dict.fromkeys(("randint", "randint_like", "random"), _integers),
    "bernoulli": _bernoulli,
    "native_dropout": lambda a, source: _mask(1 - a["p"], source),
    "exponential": _exponential,
    "log_normal": lambda a, source: _normal(a, source).exp(),
    "geometric": _geometric,
    "cauchy": _cauchy,
    "randperm": _permutation,
    "multinomial": _multinomial,
    "rrelu_with_noise": _slopes,
    "_standard_gamma": _gamma,
    "_sample_dirichlet": _dirichlet,
}


def form_of(call: KernelCall) -> tuple[Sequence[int], torch.dtype]:
    """The shape and dtype of the call's stream."""
    a = call.arguments
    tensors = [a[name] for name in ("self", "input", "mean", "std") if isinstance(a.get(name), Tensor)]
    if call.name == "multinomial":
        return (*a["self"].shape[:-1], a["num_samples"]), torch.int64
    if call.name == "native_dropout":
        return a["input"].shape, torch.bool
    if tensors:
        shape = tensors[0].shape if len(tensors) == 1 else torch.broadcast_shapes(*(t.shape for t in tensors))
        return shape, a.get("dtype") or tensors[0].dtype
    default = torch.int64 if call.name in ("randint", "randperm") else torch.get_default_dtype()
    dtype = a["out"].dtype if "out" in a else call.kwargs.get("dtype") or default
    return (a["n"],) if call.name == "randperm" else a["size"], dtype


def stream_of(kernel: str, arguments: Arguments, source: PhiloxSource) -> Any:
    if kernel not in RECIPES:
        raise Unpinnable(f"the Philox stream does not define {kernel}; streams='eager' can pin it")
    return RECIPES[kernel](arguments, source).to(source.dtype)
