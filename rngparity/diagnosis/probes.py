"""Small programs that make a program's draws again, spelled the same way, alone and in large numbers."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rngparity.core.codegen import function_from_source
from rngparity.core.portable import uniform_like
from rngparity.running.reference import reference_for
from rngparity.running.trial import Trial
from rngparity.tracing.catalogue import CALLS, canonical, name_of
from rngparity.tracing.kernels import tensors_in
from rngparity.tracing.recording import RecordedKernel

WIDTH = 256
SIZE = WIDTH * WIDTH
"""How many numbers a probe makes of each kind in one call."""
_MOST_PROBABILITIES = 2**22


@dataclass(frozen=True)
class DrawKind:
    """One way to draw, as an expression in `x`, a square of ones, and `dtype`.

    Attributes:
        shows_stream: The expression's value is the stream itself, not a function of it.
        parameter: A tensor that the distribution depends on, element by element.
    """

    expression: str
    dtype: torch.dtype
    constants: dict[str, Any] = field(compare=False, hash=False)
    shows_stream: bool = True
    parameter: Tensor | None = field(default=None, compare=False)
    site: str = ""


def _tiled(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()[:SIZE]
    return flat.repeat(-(-SIZE // tensor.numel()))[:SIZE].view(WIDTH, WIDTH).clone()


def _rows(tensor: Tensor, per_row: int) -> Tensor:
    rows = tensor.detach().reshape(-1, tensor.shape[-1])
    wanted = max(1, min(-(-SIZE // per_row), _MOST_PROBABILITIES // rows.shape[1]))
    return rows.repeat(-(-wanted // len(rows)), 1)[:wanted].clone()


class _CallWriter:
    """Turns a call into source text, and keeps the objects that the text names."""

    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}

    def name(self, value: Any) -> str:
        if value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value)):
            return repr(value)
        if callable(value):
            self.constants[f"$_{name_of(value)}"] = value
            return f"$_{name_of(value)}"
        self.constants[name := f"$_{len(self.constants)}"] = value
        return name

    def call(self, function: Any, args: Sequence[str], kwargs: dict[str, str]) -> str:
        keywords = [f"{key}={text}" for key, text in kwargs.items()]
        if isinstance(function, str):
            return f"{args[0]}.{function}({', '.join([*args[1:], *keywords])})"
        return f"{self.name(function)}({', '.join([*args, *keywords])})"


def draw_kind(recorded: RecordedKernel) -> DrawKind | None:
    """The way to make this draw on its own, or None if it is too well hidden."""
    draw, kernel, name = recorded.draw, recorded.kernel, canonical(recorded.call.name)
    given, writer = recorded.call.given, _CallWriter()
    operand = next(iter(tensors_in((given.args, given.kwargs))), None)
    takes_operand = (
        kernel.kernel.family in ("mask", "slopes") or kernel.kernel.is_fused
    ) and operand is not None
    dtype = (operand.dtype if takes_operand and operand is not None else draw.dtype) or torch.float32

    def kind(expression: str, **details: Any) -> DrawKind:
        return DrawKind(expression, dtype, writer.constants, **details)

    if name in ("scaled_dot_product_attention", "multi_head_attention_forward"):
        p = given(4 if name.startswith("scaled") else 10, "dropout_p")
        # Uniform weights times a diagonal of values give the mask.
        shaped = f".to(dtype).view(1, 1, {WIDTH}, {WIDTH})"
        args = [f"(x * 0){shaped}", f"(x * 0){shaped}", f"((x.tril() - x.tril(-1)) * {WIDTH}){shaped}"]
        call = writer.call(F.scaled_dot_product_attention, args, {"dropout_p": repr(p)})
        return kind(f"{call}[0, 0]", shows_stream=False)
    if kernel.kernel.is_fused:
        return None
    if draw.op == "uniform_like" and kernel.kernel.support:
        bounds = map(repr, kernel.kernel.support(kernel.arguments))
        return kind(writer.call(uniform_like, ["x.to(dtype)", *bounds], {}))

    function, args, kwargs = recorded.call.function, list(given.args), dict(given.kwargs)
    batched = any(map(torch._C._functorch.is_functorch_wrapped_tensor, tensors_in((args, kwargs))))
    if name not in CALLS or CALLS[name].reveal is None or function is None or batched:
        if kernel.kernel.family == "mask" and isinstance(kernel.keep_probability, float):
            rate = repr(round(1 - kernel.keep_probability, 12))
            return kind(writer.call(F.dropout, ["x.to(dtype)", rate], {}), shows_stream=False)
        name, args, kwargs = kernel.name, list(kernel.args), dict(kernel.kwargs)
        function = getattr(Tensor if name_of(kernel.op).endswith("_") else torch, name_of(kernel.op))
    if getattr(Tensor, name_of(function), None) is function:
        function = name_of(function)
    if not args and (first := next((key for key in ("input", "tensor", "self") if key in kwargs), None)):
        args = [kwargs.pop(first)]
    for key in ("out", "generator", "requires_grad", "memory_format", "inplace", "layout", "pin_memory"):
        kwargs.pop(key, None)

    size, parameters = f"({WIDTH}, {WIDTH})", list[Tensor]()
    applies = "dropout" in name or "rrelu" in name
    is_2d = "dropout2d" in name or "feature" in name
    channels = 2 if is_2d else {"dropout1d": 1, "dropout3d": 3}.get(name, 0)
    reads_self = kernel.reads_self or (name == "normal" and not name_of(function).endswith("_"))

    def text(position: int | str, value: Any) -> str:
        if isinstance(value, Tensor) and position == 0 and applies:
            operand = "(-x * 1).to(dtype)" if "rrelu" in name else "(x * 1).to(dtype)"
            return f"{operand}.view({WIDTH}, {WIDTH}{', 1' * channels})" if channels else operand
        if isinstance(value, Tensor) and position == 0 and not reads_self:
            return "torch.empty_like(x, dtype=dtype)" if name_of(function).endswith("_") else "x.to(dtype)"
        if isinstance(value, Tensor) and name in ("multinomial", "_sample_dirichlet"):
            return writer.name(_rows(value, draw.shape[-1]))
        if isinstance(value, Tensor) and value.ndim:
            parameters.append(_tiled(value.broadcast_to(draw.shape)))
            return writer.name(parameters[-1])
        if isinstance(value, Tensor):
            scalar = value.detach()
            return writer.name(scalar.clone().expand(WIDTH, WIDTH) if position == 0 else scalar)
        if isinstance(value, Sequence) and not isinstance(value, str):
            return size
        return "dtype" if value is dtype else "x.device" if position == "device" else writer.name(value)

    texts = [text(*item) for item in enumerate(args)]
    keywords = {key: text(key, value) for key, value in kwargs.items()}
    if name in ("rand", "randn", "randperm"):
        texts = [repr(SIZE) if name == "randperm" else size]
        keywords = {"dtype": "dtype", "device": "x.device"}
    elif operand is None and kernel.device.type != "cpu":  # the program may have relied on a default device
        keywords["device"] = "x.device"
    has_tensors = any(isinstance(value, Tensor) for value in writer.constants.values())
    call = writer.call(function, texts, keywords)
    return kind(
        f"{call}.reshape{size}" if channels else call,
        shows_stream=not applies and name != "randperm",
        parameter=parameters[0] if parameters else None,
        site=f"{draw.file}:{draw.line}" if has_tensors else "",
    )


def probe_function(kinds: Sequence[DrawKind], dtypes: Sequence[torch.dtype]) -> Callable[..., Any]:
    scope: dict[str, Any] = {"torch": torch}
    lines = ["def probe(x):"]
    for n, (kind, dtype) in enumerate(zip(kinds, dtypes, strict=True)):
        scope |= {name.replace("$", f"k{n}"): value for name, value in kind.constants.items()}
        # The product gives fusers something to fuse the draw with, and autodiff something to see.
        lines += [
            f"    dtype = {dtype}",
            f"    drawn = {kind.expression.replace('$', f'k{n}')}",
            f"    out{n} = drawn * (x if drawn.shape == x.shape else x[0, 0]).to(drawn.dtype)",
        ]
    lines.append(f"    return {', '.join(f'out{n}' for n in range(len(kinds)))}")
    return function_from_source("\n".join(lines) + "\n", "probe", scope)


@contextmanager
def probing(
    trial: Trial, kinds: Sequence[DrawKind], device: torch.device, dtypes: Sequence[torch.dtype] | None = None
) -> Iterator[Trial]:
    """A trial of the probe under the same executor. Kind n is its "output n"."""
    fn = probe_function(kinds, dtypes or [kind.dtype for kind in kinds])
    ones = torch.ones(WIDTH, WIDTH, dtype=torch.float32, device=device)
    with reference_for(fn, [((ones,), {})], trial.reference.seed) as reference:
        yield trial.for_probe(reference)
