"""Lower a program to a raw nvFuser `FusionDefinition`. Importing this module imports nvFuser."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from nvfuser_direct import DataType, FusionDefinition

from rngparity.errors import UsageError
from rngparity.programs.form import Program
from rngparity.programs.ops import OPS, Shape

# The generator's offset counts 32-bit words; nvFuser's counts Philox blocks.
_WORDS_PER_BLOCK = 4
# nvFuser passes an explicit offset through its 32-bit index type.
_OFFSET_LIMIT = 2**31


@dataclass(frozen=True)
class Emitter:
    """What a row of `OPS` needs to write one step into the fusion."""

    definition: Any
    shape: Shape
    parameter: float | None
    stream: dict[str, Any]
    """The seed and offset of an explicit draw, and otherwise empty."""

    @property
    def ops(self) -> Any:
        return self.definition.ops

    @property
    def dtype(self) -> Any:
        return DataType.Float

    def scalar(self, number: float) -> Any:
        return self.definition.define_scalar(float(number))

    def draw(self, op: Callable[..., Any]) -> Any:
        """Standard noise in the step's shape, from `ops.uniform` or `ops.normal`."""
        return op(self.scalar(0), self.scalar(1), list(self.shape), dtype=self.dtype, **self.stream)


@dataclass(frozen=True, eq=False)
class LoweredProgram:
    """Called like `program.fn`, with CUDA tensors."""

    program: Program
    explicit: bool
    definition: Any

    def __call__(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        self._check(tensors)
        key = _take_streams(tensors[0].device, len(self.program.draws)) if self.explicit else ()
        return tuple(self.definition.execute([*(tensor.contiguous() for tensor in tensors), *key]))

    def _check(self, tensors: tuple[torch.Tensor, ...]) -> None:
        given = [(tensor.device.type, tensor.dtype, tuple(tensor.shape)) for tensor in tensors]
        if given != [("cuda", torch.float32, shape) for shape in self.program.inputs]:
            raise UsageError(
                f"the fusion takes float32 CUDA tensors of shapes {list(self.program.inputs)}, not {given}"
            )


def lower(program: Program, *, offsets: Literal["implicit", "explicit"]) -> LoweredProgram:
    """Define the fusion. nvFuser segments and compiles it at the first call.

    With implicit offsets, nvFuser numbers the draws itself. With explicit ones, draw k of `program.draws`
    gets the k-th offset after the CUDA generator's, whether or not the draws before it are used.
    """
    if offsets not in ("implicit", "explicit"):
        raise UsageError(f"offsets must be 'implicit' or 'explicit', not {offsets!r}")
    explicit = offsets == "explicit"
    with FusionDefinition() as definition:
        values = [_define_input(definition, shape) for shape in program.inputs]
        streams = _define_streams(definition, program) if explicit else {}
        for value, step in program.numbered_steps.items():
            op, shape = OPS[step.op], program.shapes[value]
            arguments = [values[argument] for argument in step.arguments]
            if op.role == "binary":
                arguments = [
                    _broadcast(definition, values[argument], program.shapes[argument], shape)
                    for argument in step.arguments
                ]
            emitter = Emitter(definition, shape, step.parameter, streams.get(value, {}))
            values.append(op.fusion(emitter, *arguments))
        for value in program.outputs:
            definition.add_output(values[value])
    return LoweredProgram(program, explicit, definition)


def _define_input(definition: Any, shape: Shape) -> Any:
    # To nvFuser an axis of size one is a broadcast, which has no contiguity.
    return definition.define_tensor(list(shape), [size > 1 or None for size in shape], DataType.Float)


def _define_streams(definition: Any, program: Program) -> dict[int, dict[str, Any]]:
    """Seed and base offset are the fusion's last two inputs, so new ones need no new kernel."""
    seed, base = (definition.define_scalar(None, DataType.Int) for _ in range(2))
    return {
        value: {"rng_seed": seed, "rng_offset": definition.ops.add(base, definition.define_scalar(rank))}
        for rank, value in enumerate(program.draws)
    }


def _broadcast(definition: Any, tensor: Any, shape: Shape, target: Shape) -> Any:
    if shape == target:
        return tensor
    trailing_axes = list(range(len(target) - len(shape), len(target)))
    return definition.ops.broadcast_in_dim(tensor, list(target), trailing_axes)


def _take_streams(device: torch.device, count: int) -> tuple[int, int]:
    """Return the generator's seed and offset as nvFuser wants them, and move it past `count` draws."""
    generator = torch.cuda.default_generators[device.index]
    seed, words = generator.initial_seed(), generator.get_offset()
    base = words // _WORDS_PER_BLOCK
    if base + count > _OFFSET_LIMIT:
        raise UsageError(f"nvFuser would truncate the CUDA generator's offset, {words}; seed it again")
    generator.set_offset(words + _WORDS_PER_BLOCK * count)
    signed_seed = seed - 2**64 if seed >= 2**63 else seed
    return signed_seed, base
