"""What honest rounding can do to the values of a run. All properties share this notion of rounding."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import cache, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rngparity.compare.distance import Distance, distance, last_place, size
from rngparity.core.blame import Raised
from rngparity.tracing.catalogue import KERNELS, canonical, name_of
from rngparity.tracing.kernels import wraps_local_tensors

_SUMMING_PARTS = (
    "mm", "mv", "dot", "matmul", "linear", "conv", "norm", "attention", "transformer", "avg_pool", "upsample",
    "rnn", "loss", "sum", "mean", "var", "std", "prod", "fft", "linalg", "dist", "cross", "trace", "sampler",
    "embedding_bag", "embedding_dense",
)  # fmt: skip
_ROUNDING_PARTS = ("softmax", "gelu", "silu", "glu", "sigmoid", "swish", "_add", "_foreach", "_fused")
_EXACT = frozenset(
    {
        "abs", "ceil", "clamp", "clamp_max", "clamp_min", "clone", "copysign", "floor", "hardtanh",
        "masked_fill", "maximum", "minimum", "fmax", "fmin", "nan_to_num", "neg", "relu", "round", "sgn",
        "sign", "threshold", "threshold_backward", "trunc", "where", "cummax", "cummin",
    }
)  # fmt: skip
_TF32_ULPS = 2.0**12
"""Half a unit in the last of TF32's 10 bits, in units of the last of float32's 23."""
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_LOW_BITS = {torch.bfloat16: 0xF, torch.float16: 0x1F, torch.float32: 0x3FF, torch.float64: 0x3FF}


class _Rounding(Enum):
    EXACT = auto()
    CASTS = auto()
    DRAWS = auto()
    ROUNDS = auto()
    SUMS = auto()


@cache
def _rounding_of(op: Any) -> _Rounding:
    """How the op rounds. One that only moves or chooses values stays exact, or `x == x.max()` would break."""
    name = canonical(name_of(op))
    if name in _EXACT or getattr(op, "is_view", True):
        return _Rounding.EXACT
    if name == "_to_copy":
        return _Rounding.CASTS
    if name in KERNELS and not KERNELS[name].is_fused:
        return _Rounding.DRAWS
    if torch.Tag.pointwise in op.tags or any(part in name for part in _ROUNDING_PARTS):
        return _Rounding.ROUNDS
    return _Rounding.SUMS if any(part in name for part in _SUMMING_PARTS) else _Rounding.EXACT


def _may_use_tf32(op: Any, operand: Tensor) -> bool:
    """Whether the user's settings let this op round its float32 factors to TF32."""
    if not operand.is_cuda or operand.dtype != torch.float32:
        return False
    name, backends = name_of(op), torch.backends
    if "conv" in name or "rnn" in name:
        return bool((backends.cudnn.conv if "conv" in name else backends.cudnn.rnn).fp32_precision == "tf32")  # type: ignore[attr-defined]
    return "mm" in name and backends.cuda.matmul.fp32_precision == "tf32"


@cache
def _bias_position(op: Any) -> int | None:
    """Among the arguments, that of what the op adds to a product or a normalized value."""
    names = [argument.name for argument in op._schema.arguments]
    return 0 if name_of(op).startswith(("add", "badd")) else names.index("bias") if "bias" in names else None


def _floats(things: Sequence[Any]) -> list[Tensor]:
    """The dense float tensors among an op's arguments or results. This runs for every op, so no pytree."""
    found = []
    for thing in things:
        if isinstance(thing, list | tuple):
            found += _floats(thing)
        elif isinstance(thing, Tensor) and thing.layout == torch.strided and not thing.is_nested:
            real = torch.view_as_real(thing) if thing.is_complex() and not thing.is_conj() else thing
            if real.dtype in _LOW_BITS and not real.is_neg() and not real._is_zerotensor():
                found.append(real)
    return found


def _has_dtype(args: Sequence[Any], position: int, dtypes: Sequence[torch.dtype]) -> bool:
    operand = args[position] if position < len(args) else None
    return isinstance(operand, Tensor) and operand.dtype in dtypes and bool(_floats([operand]))


def _low_bits(tensor: Tensor) -> Tensor:
    return tensor.view(_BITS[tensor.itemsize]) & _LOW_BITS[tensor.dtype]


def _are_short(args: Sequence[Any]) -> bool:
    """Whether all the operands are numbers like 3 or 0.25, on which arithmetic is exact."""
    scalars = all(arg * 1024 % 1 == 0 for arg in args if isinstance(arg, float))
    return scalars and not any(_low_bits(tensor).any() for tensor in _floats(args))


class Jitter(TorchDispatchMode):
    """Moves each inexact result by about `ulps` units in its last place; by two at most in 16-bit types.

    The direction is a hash of the value and `salt`, so equal values stay equal. The terms of a sum are moved
    too, each its own way: where they cancel, the error is of their size and not of the result's.

    Attributes:
        met_16_bits: Something was computed in a 16-bit type.
    """

    supports_higher_order_operators = True

    def __init__(self, salt: int, ulps: float = 1.0) -> None:
        super().__init__()
        self.met_16_bits = False
        self._ulps = ulps
        # Twice an odd number: the top bit of the product depends on every bit but the sign.
        self._multipliers = {size: random.Random(salt).getrandbits(8 * size - 3) * 4 + 2 for size in _BITS}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if wraps_local_tensors(types):
            return NotImplemented
        kind, kwargs = _rounding_of(op), kwargs or {}
        if kind is _Rounding.EXACT:
            return op(*args, **kwargs)
        # A round result of odd operands, as in 0.3 * 10, is luck. Only coarse jitter takes it away.
        spare_short = self._ulps == 1 or kind is _Rounding.DRAWS or _are_short(args)
        terms = 1
        if kind is _Rounding.SUMS:
            terms = max((tensor.numel() for tensor in _floats(args)), default=1)
            args = args if op._schema.is_mutable else self._with_terms_moved(op, list(args))
        result = op(*args, **kwargs)
        for tensor in _floats([args[0] if result is None else result]):
            if kind is not _Rounding.CASTS or tensor.itemsize < args[0].itemsize:
                # The order of a long sum costs more than one ulp.
                self._move(tensor, max(1.0, terms / max(1, tensor.numel())) ** 0.25, spare_short)
        return result

    def _with_terms_moved(self, op: Any, args: list[Any]) -> list[Any]:
        """The arguments, with one factor jittered, or in a 16-bit type the bias.

        Kernels sum 16-bit terms in float32. But a compiler may round the sum before it adds the bias.
        """
        bias = _bias_position(op)
        factor = 1 if bias == 0 else 0
        if _has_dtype(args, factor, (torch.float32, torch.float64)):
            args[factor] = moved = args[factor].clone()
            places = torch.arange(moved.numel(), dtype=_BITS[moved.itemsize], device=moved.device)
            is_tf32 = _may_use_tf32(op, moved)
            self._move(moved, _TF32_ULPS if is_tf32 else 1.0, not is_tf32, places.view(moved.shape))
        elif bias is not None and _has_dtype(args, bias, (torch.bfloat16, torch.float16)):
            args[bias] = args[bias].clone()
            self._move(args[bias], 1.0, spare_short=False)
        return args

    def _move(self, tensor: Tensor, scale: float, spare_short: bool, places: Tensor | None = None) -> None:
        if 0 in tensor.stride() and tensor.numel() > 1:
            return  # an expanded view of what was moved already
        self.met_16_bits |= tensor.itemsize == 2
        ulps = min(self._ulps, 2) if tensor.itemsize == 2 else self._ulps * scale
        bits = tensor.view(_BITS[tensor.itemsize])
        hashes = (bits if places is None else bits + places * places) * self._multipliers[tensor.itemsize]
        directions = (hashes >> 8 * tensor.itemsize - 1 | 1).to(tensor.dtype)
        limits = torch.finfo(tensor.dtype)
        spared = tensor.abs() == limits.max  # an attention mask must not overflow
        directions.masked_fill_(spared | (_low_bits(tensor) == 0) if spare_short else spared, 0)
        tensor.mul_(directions.mul_(ulps * limits.eps).add_(1))


HONEST = 8
"""Rounding stays within this many times the noise, unless it flips a tie."""
HONEST_IN_16_BITS = 2
"""The same for a value that 16-bit ops dominate. Fusing such ops rounds less often, never more."""
TIE_RUNS = 12
"""A tie falls either way in each run, so that all of them overlook it once in 4,096 times."""

Measured = Mapping[str, Tensor]


class Noise:
    """How far rounding can move the values of a run. Jittered runs are made as they are needed.

    `run` repeats the run that gave `plain` under a jitter. Noises with different salts jitter differently.
    """

    def __init__(self, plain: Measured, run: Callable[[Jitter], Measured], salt: int = 0) -> None:
        self._plain, self._run, self._salt = plain, run, salt
        self._distances: dict[tuple[int, float], dict[str, Distance]] = {}
        self._floors: dict[str, Distance] = {}
        self._met_16_bits = False

    def level(self, name: str, runs: int = 1) -> Distance:
        """How far jitter of one ulp moves the value, and no less than one ulp of the value itself."""
        if name not in self._floors:
            self._floors[name] = last_place(self._plain[name]) if name in self._plain else Distance()
        return reduce(or_, (self._distance(name, run, 1) for run in range(runs)), self._floors[name])

    def honest(self, name: str) -> float:
        level = self.level(name)
        is_coarse = self._met_16_bits and level.rms > 1e-4 * size(self._plain[name]).rms
        return HONEST_IN_16_BITS if is_coarse else HONEST

    def could_be_a_tie(self, name: str, error: Distance) -> bool:
        """Whether the coarsest rounding that is still honest, with the ties that it flips, does as much."""
        reach = Distance()
        for run in range(TIE_RUNS):
            reach |= self._distance(name, run, HONEST)
            if error.within(2, reach):
                return True
        return False

    def others(self, runs: int, ulps: float) -> Iterator[Measured]:
        """Further honest results, for a caller who needs more than their distances."""
        return (self._jittered(TIE_RUNS + run, ulps) for run in range(runs))

    def _distance(self, name: str, run: int, ulps: float) -> Distance:
        if (run, ulps) not in self._distances:
            moved = self._jittered(run, ulps)
            self._distances[run, ulps] = {
                key: distance(value, moved.get(key), finite_only=True) for key, value in self._plain.items()
            }
        return self._distances[run, ulps].get(name, Distance())

    def _jittered(self, run: int, ulps: float) -> Measured:
        jitter = Jitter(self._salt * 1000 + run, ulps)
        try:
            return self._run(jitter)
        except Raised:  # a probability of 1 has become more than 1, say: this run tells nothing
            return {}
        finally:
            self._met_16_bits |= jitter.met_16_bits
