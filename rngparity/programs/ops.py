"""The ops of generated programs. One row gives an op both lowerings and its place in the strategy.

No row has a shape rule: a step's type is what PyTorch itself returns.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

Shape = tuple[int, ...]
Parameter = float | str | None
Role = Literal[
    "noise", "mask", "unary", "cast", "binary", "joining", "write",
    "reduction", "normalisation", "alias", "padding", "boundary",
]  # fmt: skip

DTYPES = ("float32", "float64", "float16", "bfloat16")


@dataclass(frozen=True)
class Op:
    """One kind of step.

    Attributes:
        role: Where the strategy may put it. Noise takes only its type from its argument; a mask reads it too.
            A write changes its first argument in place.
        source: A Python expression. `{0}` and `{1}` are the arguments and `{p}` is the parameter.
        fusion: The same in nvFuser, from a `fusion_source.Emitter` and the arguments.
        saves: What autograd keeps for backward, which a later write must leave alone.
        fits: Given the arguments' types, rules out what PyTorch allows and a lowering cannot express.
        parameters: Those that the strategy tries, simplest first.
        min_elements: The strategy applies it to no smaller tensor.
        on_inputs_only: It has a pole or grows fast, so the strategy takes its last argument from the inputs.
        stream: What kind of numbers a draw receives.
        given: A draw as an expression of its stream `{s}`.
        undo: For a view, the fusion of its argument with new numbers in the part that is viewed.
    """

    role: Role
    source: str
    fusion: Callable[..., Any]
    saves: Literal["nothing", "arguments", "result"] = "nothing"
    fits: Callable[..., bool] = lambda *_: True
    parameters: tuple[Parameter, ...] = (None,)
    min_elements: int = 1
    on_inputs_only: bool = False
    stream: Literal["uniform", "normal", "coins"] | None = None
    given: str = "{s}"
    undo: Callable[..., Any] | None = None

    @property
    def is_draw(self) -> bool:
        return self.stream is not None

    @property
    def arity(self) -> int:
        return 2 if self.role in ("binary", "joining", "write") else 1


def _noise(stream: Literal["uniform", "normal"], source: str) -> Op:
    return Op("noise", source, lambda nv, a: nv.draw(stream, nv.result.dtype), stream=stream)


def _coins(nv: Any, _: Any) -> Any:
    """As for dropout, the parameter is the chance of a zero."""
    return nv.cast(nv.ops.lt(nv.draw("uniform", "float32"), nv.scalar(1 - nv.parameter)), nv.arithmetic)


def _dropout(nv: Any, a: Any) -> Any:
    return nv.ops.mul(nv.ops.mul(a, _coins(nv, a)), nv.scalar(1 / (1 - nv.parameter)))


def _same_name(name: str) -> Callable[..., Any]:
    return lambda nv, *arguments: getattr(nv.ops, name)(*arguments)


def _sum(axis: int, keepdim: bool = False) -> Op:
    return Op(
        "reduction",
        f"{{0}}.sum({axis}{', keepdim=True' if keepdim else ''})",
        lambda nv, a: nv.ops.sum(a, [axis % nv.rank], keepdim=keepdim),
        fits=lambda a: len(a.shape) > 1 and a.shape[axis] > 1,
    )


def _softmax(nv: Any, a: Any) -> Any:
    powers = nv.ops.exp(nv.ops.sub(a, nv.along("max", a, nv.parameter)))
    return nv.ops.div(powers, nv.along("sum", powers, nv.parameter))


def _log_softmax(nv: Any, a: Any) -> Any:
    shifted = nv.ops.sub(a, nv.along("max", a, nv.parameter))
    return nv.ops.sub(shifted, nv.ops.log(nv.along("sum", nv.ops.exp(shifted), nv.parameter)))


def _layer_norm(nv: Any, a: Any) -> Any:
    share = nv.scalar(1 / nv.result.shape[-1])
    centred = nv.ops.sub(a, nv.ops.mul(nv.along("sum", a, -1), share))
    variance = nv.ops.mul(nv.along("sum", nv.ops.mul(centred, centred), -1), share)
    return nv.ops.mul(centred, nv.ops.rsqrt(nv.ops.add(variance, nv.scalar(1e-5))))


def _reshaping(source: str, fits: Callable[..., bool], parameters: tuple[Parameter, ...] = (None,)) -> Op:
    return Op(
        "alias",
        source,
        lambda nv, a: nv.ops.reshape(a, list(nv.result.shape)),
        fits=fits,
        parameters=parameters,
        undo=lambda nv, _, part: nv.ops.reshape(part, list(nv.arguments[0].shape)),
    )


def _transpose(nv: Any, a: Any) -> Any:
    return nv.ops.permute(a, [nv.rank - 1, *range(1, nv.rank - 1), 0])


def _slice(source: str, axis: int) -> Op:
    """It leaves out the first two along the axis."""
    return Op(
        "alias",
        source,
        lambda nv, a: nv.narrow(a, axis, 2, nv.arguments[0].shape[axis]),
        fits=lambda a: a.shape[axis] > 3,
        undo=lambda nv, whole, part: nv.ops.cat([nv.narrow(whole, axis, 0, 2), part], axis % nv.rank),
    )


def _matmul(nv: Any, a: Any, b: Any) -> Any:
    return nv.ops.matmul(a, nv.ops.permute(b, [*range(nv.rank - 2), nv.rank - 1, nv.rank - 2]))


def _are_matrices(a: Any, b: Any) -> bool:
    return a.shape[:-2] == b.shape[:-2] and all(len(t.shape) > 1 and min(t.shape[-2:]) > 1 for t in (a, b))


_BINARY = {
    "mul": Op("binary", "{0} * {1}", _same_name("mul"), "arguments"),
    "add": Op("binary", "{0} + {1}", _same_name("add")),
    "sub": Op("binary", "{0} - {1}", _same_name("sub")),
    "div": Op("binary", "{0} / {1}", _same_name("div"), "arguments", on_inputs_only=True),
}

# Programs shrink toward the earlier rows. `tameness` looks only at a sample and would miss a rare pole, so
# an op is finite and smooth for all real arguments, or else `on_inputs_only`.
OPS: dict[str, Op] = {
    "uniform": _noise("uniform", "torch.rand_like({0})"),
    "normal": _noise("normal", "torch.randn_like({0})"),
    # Two streams too often give the same coins on a few elements.
    "dropout": Op(
        "mask",
        "torch.nn.functional.dropout({0}, {p})",
        _dropout,
        parameters=(0.5, 0.25),
        min_elements=64,
        stream="coins",
        given="{0} * {s} / (1 - {p})",
    ),
    "bernoulli": Op(
        "noise",
        "torch.bernoulli(torch.full_like({0}, 1 - {p}))",
        _coins,
        parameters=(0.5, 0.25),
        min_elements=64,
        stream="coins",
    ),
    "rand": _noise("uniform", "torch.rand({0}.shape, dtype={0}.dtype, device={0}.device)"),
    "randn": _noise("normal", "torch.randn({0}.shape, dtype={0}.dtype, device={0}.device)"),
    **_BINARY,
    "neg": Op("unary", "-{0}", _same_name("neg")),
    "scale": Op(
        "unary", "{0} * {p}", lambda nv, a: nv.ops.mul(a, nv.scalar(nv.parameter)), parameters=(2.0, 0.75)
    ),
    "tanh": Op("unary", "torch.tanh({0})", _same_name("tanh"), "result"),
    "sigmoid": Op("unary", "torch.sigmoid({0})", _same_name("sigmoid"), "result"),
    "exp": Op("unary", "torch.exp({0})", _same_name("exp"), "result", on_inputs_only=True),
    "cast": Op("cast", "{0}.to(torch.{p})", lambda nv, a: nv.cast(a, nv.parameter), parameters=DTYPES),
    "inner_sum": _sum(-1),
    "outer_sum": _sum(0),
    "inner_sum_keepdim": _sum(-1, keepdim=True),
    # PyTorch has no way to ask for a cut, so only the raw fusion is cut here.
    "boundary": Op("boundary", "{0}.clone()  # segment boundary", _same_name("segment_set")),
    "softmax": Op("normalisation", "{0}.softmax({p})", _softmax, "result", parameters=(-1, 0)),
    "log_softmax": Op("normalisation", "{0}.log_softmax({p})", _log_softmax, "result", parameters=(-1, 0)),
    "layer_norm": Op(
        "normalisation",
        "torch.nn.functional.layer_norm({0}, {0}.shape[-1:])",
        _layer_norm,
        "arguments",
        fits=lambda a: a.shape[-1] >= 8,  # a few numbers are too often nearly equal
    ),
    "view": _reshaping("{0}.view(-1)", lambda a: len(a.shape) > 1 and a.is_contiguous),
    "flatten": _reshaping("{0}.flatten()", lambda a: len(a.shape) > 1),
    "reshape": _reshaping("{0}.reshape({p}, -1)", lambda a: True, (2, 3, 4)),
    "transpose": Op(
        "alias",
        "{0}.transpose(0, -1)",
        _transpose,
        fits=lambda a: len(a.shape) > 1,
        undo=lambda nv, _, part: _transpose(nv, part),
    ),
    "inner_slice": _slice("{0}[..., 2:]", -1),
    "outer_slice": _slice("{0}[2:]", 0),
    "pad": Op("padding", "torch.nn.functional.pad({0}, (1, 2))", lambda nv, a: nv.ops.pad(a, [1, 2])),
    "cat": Op(
        "joining",
        "torch.cat([{0}, {1}], {p})",
        lambda nv, a, b: nv.ops.cat([a, b], nv.parameter % nv.rank),
        fits=lambda a, b: a.dtype == b.dtype,
        parameters=(-1, 0),
    ),
    "matmul": Op("joining", "{0} @ {1}.transpose(-1, -2)", _matmul, "arguments", _are_matrices),
    **{
        f"{name}_": replace(_BINARY[name], role="write", source=f"{{0}}.{name}_({{1}})")
        for name in ("add", "mul", "div")
    },
}
