"""Every random op of torch, at the two levels where draws can be seen.

Eager runs show ATen kernels. Compilers' front ends show the calls that the program wrote, which may
hide a kernel. tests/check/test_catalogue.py holds these tables against torch's op registry.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

Arguments = Mapping[str, Any]
Support = Callable[[Arguments], tuple[float, float]]


def canonical(name: str) -> str:
    """One name for the in-place, functional and portable spellings of an op."""
    name = name.removesuffix("_functional").rstrip("_")
    return "rand" if name == "uniform_like" else name


@dataclass(frozen=True)
class RandomKernel:
    """An ATen kernel that draws.

    Attributes:
        family: What kind of numbers it makes; "hidden" if they never leave the kernel. "attention" is
            a mask that does not leave it either, but can be found out.
        support: The half-open range of its numbers, from its arguments.
        reads_self: Whether the values of `self` matter, or only its shape.
    """

    family: Literal["uniform", "normal", "mask", "slopes", "other", "attention", "hidden"]
    support: Support | None = None
    reads_self: bool = False

    @property
    def is_mask(self) -> bool:
        return self.family in ("mask", "attention")

    @property
    def is_fused(self) -> bool:
        """Whether it uses its numbers up in other work, so that they are none of its results."""
        return self.family in ("attention", "hidden")


def _between(low: str, high: str) -> Support:
    return lambda args: (args.get(low, 0), math.inf if args.get(high) is None else args[high])


def _from(low: float) -> Support:
    return lambda _: (low, math.inf)


_SMALLEST = math.ulp(0.0)
_UNIT = RandomKernel("uniform", lambda _: (0.0, 1.0))
_INTEGER = RandomKernel("other", _between("low", "high"))
_HIDDEN = RandomKernel("hidden", reads_self=True)
_ATTENTION = RandomKernel("attention", reads_self=True)

KERNELS: dict[str, RandomKernel] = {
    "rand": _UNIT,
    "rand_like": _UNIT,
    "uniform": RandomKernel("uniform", _between("from", "to")),
    "randn": RandomKernel("normal"),
    "randn_like": RandomKernel("normal"),
    "normal": RandomKernel("normal"),
    "randint": _INTEGER,
    "randint_like": _INTEGER,
    "random": RandomKernel("other", _between("from", "to")),
    "randperm": RandomKernel("other", _between("low", "n")),
    "bernoulli": RandomKernel("mask", reads_self=True),
    "native_dropout": RandomKernel("mask", reads_self=True),
    "_fused_dropout": RandomKernel("mask", reads_self=True),
    "rrelu_with_noise": RandomKernel("slopes", reads_self=True),
    "exponential": RandomKernel("other", _from(_SMALLEST)),
    "log_normal": RandomKernel("other", _from(0.0)),
    "geometric": RandomKernel("other", _from(1.0)),
    "cauchy": RandomKernel("other"),
    "poisson": RandomKernel("other", _from(0.0), reads_self=True),
    "binomial": RandomKernel("other", _from(0.0), reads_self=True),
    "multinomial": RandomKernel("other", lambda args: (0, args["self"].shape[-1]), reads_self=True),
    "_standard_gamma": RandomKernel("other", _from(0.0), reads_self=True),
    "_sample_dirichlet": RandomKernel("other", _from(0.0), reads_self=True),
    # These draw only when asked for dropout, which shows in their generator.
    "_cudnn_attention_forward": _HIDDEN,
    "_cudnn_attention_forward_no_dropout_inplace": _HIDDEN,
    "_cudnn_init_dropout_state": _HIDDEN,
    "_cudnn_rnn": _HIDDEN,
    "_efficient_attention_forward": _HIDDEN,
    "_flash_attention_forward": _HIDDEN,
    "_flash_attention_forward_no_dropout_inplace": _HIDDEN,
    "_lstm_mps": _HIDDEN,
    "_scaled_dot_product_attention_math_for_mps": _HIDDEN,
    "_scaled_dot_product_cudnn_attention": _ATTENTION,
    "_scaled_dot_product_efficient_attention": _ATTENTION,
    "_scaled_dot_product_flash_attention": _ATTENTION,
    "_scaled_dot_product_flash_attention_for_cpu": _HIDDEN,
    "_scaled_dot_product_fused_attention_overrideable": _HIDDEN,
    "_triton_scaled_dot_attention": _HIDDEN,
    "miopen_rnn": _HIDDEN,
}

NEVER_DRAW = frozenset(
    {
        "_cudnn_attention_backward",
        "_fill_mem_eff_dropout_mask",
        "_fused_sdp_choice",
        "_nested_tensor_softmax_with_shape",
        "_scaled_dot_product_cudnn_attention_backward",
        "_scaled_dot_product_efficient_attention_backward",
    }
)
"""Ops that torch tags as seeded, though they take nothing from a generator."""


class Given:
    """The arguments of a call, read by position or by any of a parameter's names."""

    def __init__(self, args: Sequence[Any], kwargs: Arguments) -> None:
        self.args, self.kwargs = args, kwargs

    def __call__(self, position: int, *names: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)


Reveal = Callable[[Tensor, Given], Tensor]


@dataclass(frozen=True)
class Call:
    """A torch function that draws.

    Attributes:
        active: Whether it draws with these arguments.
        reveal: The kernel's stream, from the call's result and arguments; NaN where the result does not
            tell. None if the draw is hidden deep inside.
        reveal_decomposed: The same from the inner result, for a composite in `DECOMPOSITIONS`.
    """

    active: Callable[[Given], bool] = lambda _: True
    reveal: Reveal | None = lambda result, _: result
    reveal_decomposed: Reveal | None = None


def _is_fraction(p: Any) -> bool:
    return not isinstance(p, int | float) or 0 < p < 1  # a symbolic rate is taken to be a real one


def _dropout_active(training_by_default: bool) -> Callable[[Given], bool]:
    def active(given: Given) -> bool:
        training = given(2, "training", "train", default=training_by_default)
        return bool(training) and _is_fraction(given(1, "p", default=0.5))

    return active


def _native_dropout_active(given: Given) -> bool:
    """Its kernel takes `train=None` for True."""
    return given(2, "train") is not False and _is_fraction(given(1, "p"))


def _kept(result: Tensor, _: Given) -> Tensor:
    return (result != 0).double()


def _dropout_mask(result: Tensor, given: Given) -> Tensor:
    return _kept(result, given).masked_fill((result == 0) & (given(0, "input") == 0), math.nan)


SELU_SATURATION = 1.7580993408473766
"""Minus its limit at minus infinity."""


def _alpha_dropout_mask(result: Tensor, given: Given) -> Tensor:
    p = given(1, "p", default=0.5)
    dropped = SELU_SATURATION * (p - 1) / math.sqrt((SELU_SATURATION**2 * p + 1) * (1 - p))
    return result.double().sub(dropped).abs().gt(8 * torch.finfo(result.dtype).eps).double()


def _rrelu_slopes(result: Tensor, given: Given) -> Tensor:
    x = given(0, "input", "self").double()
    return torch.where(x > 0, 1.0, result.double() / x)


def _attention(position: int, training: int | None = None) -> Call:
    def active(given: Given) -> bool:
        on = training is None or given(training, "training", default=True)
        return bool(on) and _is_fraction(given(position, "dropout_p", default=0.0))

    return Call(active, None, _kept)


def _rnn_active(given: Given) -> bool:
    packed = isinstance(given(1, "hx"), Tensor) and not given(1).is_floating_point()
    layers, p, training = map(given, (5, 6, 7) if packed else (4, 5, 6))
    return bool(layers and layers > 1 and p and training)


_DROPOUT = Call(_dropout_active(True), _dropout_mask)
_ALPHA_DROPOUT = Call(_dropout_active(False), _alpha_dropout_mask)
_POOL = Call(lambda given: given(5, "_random_samples") is None, None, lambda samples, _: samples)

ATTENTIONS = ("scaled_dot_product_attention", "multi_head_attention_forward")
RNNS = ("lstm", "gru", "rnn_tanh", "rnn_relu")

CALLS: dict[str, Call] = {
    **{name: Call() for name, kernel in KERNELS.items() if not kernel.is_fused},
    "native_dropout": Call(_native_dropout_active, None),
    "_fused_dropout": Call(reveal=None),
    "rrelu_with_noise": Call(lambda given: bool(given(4, "training")), _rrelu_slopes),
    "rrelu": Call(lambda given: bool(given(3, "training")), _rrelu_slopes),
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d", "feature_dropout"), _DROPOUT),
    **dict.fromkeys(("alpha_dropout", "feature_alpha_dropout"), _ALPHA_DROPOUT),
    "scaled_dot_product_attention": _attention(4),
    "_scaled_dot_product_attention_math": Call(_attention(4).active, None),
    "multi_head_attention_forward": _attention(10, training=13),
    "gumbel_softmax": Call(reveal=None, reveal_decomposed=lambda noise, _: noise),
    "fractional_max_pool2d": _POOL,
    "fractional_max_pool3d": _POOL,
    "fractional_max_pool2d_with_indices": _POOL,
    "fractional_max_pool3d_with_indices": _POOL,
    **dict.fromkeys(RNNS, Call(_rnn_active, None)),
}


def name_of(target: Any) -> str:
    """The bare name of a torch function, method, ATen overload or Thunder symbol's name."""
    name = target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)
    return str(name).split(".")[0]


def draws_with(target: Any, args: Sequence[Any], kwargs: Arguments) -> bool:
    """Whether this call is in the catalogue, and draws with these arguments."""
    call = CALLS.get(canonical(name_of(target)))
    return call is not None and call.active(Given(args, kwargs))
