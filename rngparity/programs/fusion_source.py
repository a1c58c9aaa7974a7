"""Lower a program to the source of a raw nvFuser `FusionDefinition`.

The text is both what runs and what a report shows, so the two cannot differ.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rngparity.programs.form import Program
from rngparity.programs.function import define
from rngparity.programs.ops import Parameter, Shape
from rngparity.programs.steps import TensorType

IMPORT = "from nvfuser_direct import DataType, FusionDefinition"

_DATA_TYPES = {"float32": "Float", "float64": "Double", "float16": "Half", "bfloat16": "BFloat16"}
# These take their arguments as they are. The other roles compute in 32 or 64 bits, as PyTorch does.
_UNCONVERTED = ("noise", "cast", "joining", "alias", "padding", "boundary")


def definition(program: Program, *, explicit: bool, name: str = "fusion") -> str:
    """A function of no arguments that returns the definition.

    With explicit offsets, a seed and a first offset are the last two inputs, so new ones need no new kernel.
    """
    lines = [f"    {line}" for line in _Lowering(program, explicit).lines]
    return define(name, "", ["with FusionDefinition() as fd:", *lines, "return fd"])


@dataclass(frozen=True)
class _Code:
    """An expression. `dtype` is known for a tensor that may need a cast."""

    text: str
    dtype: str | None = None

    def __repr__(self) -> str:
        return self.text


class _Ops:
    """Like `fd.ops`, but writes each call down."""

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines

    def __getattr__(self, op: str) -> Callable[..., _Code]:
        return partial(self._call, op)

    def _call(self, op: str, *args: Any, **kwargs: Any) -> _Code:
        arguments = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
        result = _Code(f"t{len(self._lines)}")
        self._lines.append(f"{result} = fd.ops.{op}({', '.join(arguments)})")
        return result


@dataclass(frozen=True)
class Emitter:
    """What a row of `OPS` needs to write one step. `offset` is a draw's, if they are explicit."""

    ops: Any
    arguments: tuple[TensorType, ...]
    result: TensorType
    parameter: Parameter
    offset: int | None

    @property
    def rank(self) -> int:
        return len(self.arguments[0].shape)

    @property
    def arithmetic(self) -> str:
        return "float64" if "float64" in (t.dtype for t in (self.result, *self.arguments)) else "float32"

    def scalar(self, number: float) -> _Code:
        return _Code(f"fd.define_scalar({float(number)!r})")

    def cast(self, tensor: _Code, dtype: str) -> _Code:
        if tensor.dtype == dtype:
            return tensor
        return _Code(self.ops.cast(tensor, _data_type(dtype)).text, dtype)

    def draw(self, distribution: str, dtype: str) -> _Code:
        """Standard noise in the result's shape."""
        stream = {}
        if self.offset is not None:
            offset = _Code(f"fd.ops.add(offset, fd.define_scalar({self.offset}))")
            stream = {"rng_seed": _Code("seed"), "rng_offset": offset}
        arguments = self.scalar(0), self.scalar(1), list(self.result.shape)
        drawn = getattr(self.ops, distribution)(*arguments, dtype=_data_type(dtype), **stream)
        return _Code(drawn.text, dtype)

    def along(self, reduction: str, tensor: _Code, axis: int) -> Any:
        return getattr(self.ops, reduction)(tensor, [axis % self.rank], keepdim=True)

    def narrow(self, tensor: _Code, axis: int, start: int, stop: int) -> Any:
        starts, stops = [0] * self.rank, list(self.arguments[0].shape)
        starts[axis], stops[axis] = start, stop
        return self.ops.slice(tensor, starts, stops, [1] * self.rank)

    def broadcast(self, tensor: _Code, shape: Shape) -> Any:
        target = self.result.shape
        if shape == target:
            return tensor
        trailing = [*range(len(target) - len(shape), len(target))]
        return self.ops.broadcast_in_dim(tensor, list(target), trailing)


class _Lowering:
    """A fusion has no memory to write to. A write makes a new base, of which views are then taken anew."""

    def __init__(self, program: Program, explicit: bool) -> None:
        self.lines: list[str] = []
        self._program, self._explicit, self._ops = program, explicit, _Ops(self.lines)
        self._tensors = {value: self._input(value) for value in range(len(program.inputs))}
        if explicit:
            self.lines.append("seed, offset = (fd.define_scalar(None, DataType.Int) for _ in range(2))")
        for value, step in program.numbered_steps.items():
            result = self._compute(value)
            if step.definition.role == "write":
                self._write(step.arguments[0], result)
            else:
                self._tensors[value] = result
        outputs = [self._read(value) for value in program.outputs]
        self.lines += [f"fd.add_output({output})" for output in outputs]

    def _input(self, value: int) -> _Code:
        name, (shape, dtype, strides, _) = self._program.name(value), self._program.types[value]
        described = f"sizes={list(shape)}, strides={list(strides)}, dtype={_data_type(dtype)}"
        self.lines.append(f"{name} = fd.define_tensor({described}, static_sizes=True)")
        return _Code(name, dtype)

    def _emitter(self, value: int) -> Emitter:
        program, step = self._program, self._program.numbered_steps[value]
        offset = program.draws.index(value) if self._explicit and step.definition.is_draw else None
        arguments = tuple(program.types[argument] for argument in step.arguments)
        return Emitter(self._ops, arguments, program.types[value], step.parameter, offset)

    def _compute(self, value: int) -> _Code:
        step, nv = self._program.numbered_steps[value], self._emitter(value)
        op, arguments = step.definition, [self._read(argument) for argument in step.arguments]
        dtype = nv.result.dtype
        if op.role not in _UNCONVERTED:
            dtype, arguments = nv.arithmetic, [nv.cast(argument, nv.arithmetic) for argument in arguments]
        if op.role in ("binary", "write"):
            arguments = [nv.broadcast(a, t.shape) for a, t in zip(arguments, nv.arguments, strict=True)]
        result = op.fusion(nv, *arguments)
        result = nv.cast(_Code(result.text, result.dtype or dtype), nv.result.dtype)
        is_cut = value in self._program.cuts
        return _Code(self._ops.segment_set(result).text, result.dtype) if is_cut else result

    def _read(self, value: int) -> _Code:
        if value in self._program.writes:
            return self._read(self._program.numbered_steps[value].arguments[0])
        if value not in self._tensors:
            self._tensors[value] = self._compute(value)
        return self._tensors[value]

    def _write(self, value: int, numbers: _Code) -> None:
        bases, step = self._program.bases, self._program.numbered_steps[value]
        if bases[value] == value:
            self._tensors = {v: tensor for v, tensor in self._tensors.items() if bases[v] != value}
            self._tensors[value] = numbers
            return
        if undo := step.definition.undo:
            whole = undo(self._emitter(value), self._read(step.arguments[0]), numbers)
            numbers = _Code(whole.text, numbers.dtype)
        self._write(step.arguments[0], numbers)


def _data_type(dtype: str) -> _Code:
    return _Code(f"DataType.{_DATA_TYPES[dtype]}")
