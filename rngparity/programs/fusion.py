"""Run a program as a raw nvFuser `FusionDefinition`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from rngparity.core.errors import UsageError
from rngparity.programs import fusion_source
from rngparity.programs.form import Program

WORDS_PER_BLOCK = 4
"""The generator's offset counts 32-bit words; nvFuser's counts Philox blocks."""
# nvFuser passes an explicit offset through its 32-bit index type.
_OFFSET_LIMIT = 2**31


@dataclass(frozen=True, eq=False)
class LoweredProgram:
    """Called like `program.fn`, with CUDA tensors."""

    program: Program
    explicit: bool
    definition: Any

    def __call__(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = self._as_declared(tensors)
        key = _take_streams(tensors[0].device, len(self.program.draws)) if self.explicit else ()
        return tuple(self.definition.execute([*inputs, *key]))

    def with_key(
        self, tensors: Sequence[torch.Tensor], seed: int, offset: int = 0
    ) -> tuple[torch.Tensor, ...]:
        """With explicit offsets, a call that takes nothing from the generator."""
        return tuple(self.definition.execute([*self._as_declared(tensors), _signed(seed), offset]))

    def _as_declared(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The definition holds each input's strides."""
        inputs = self.program.inputs
        given = [(tensor.device.type, str(tensor.dtype), tuple(tensor.shape)) for tensor in tensors]
        wanted = [("cuda", f"torch.{each.dtype}", each.shape) for each in inputs]
        if given != wanted:
            raise UsageError(f"the fusion takes the tensors {wanted}, not {given}")
        return [
            tensor if tensor.stride() == each.type.strides else each.laid_out(tensor.contiguous())
            for tensor, each in zip(tensors, inputs, strict=True)
        ]


def lower(program: Program, *, offsets: Literal["implicit", "explicit"]) -> LoweredProgram:
    """Define the fusion. nvFuser segments and compiles it at the first call.

    With implicit offsets, nvFuser numbers the draws itself. With explicit ones, draw k of `program.draws`
    gets the k-th offset after the CUDA generator's, whether or not the draws before it are used.
    """
    if offsets not in ("implicit", "explicit"):
        raise UsageError(f"offsets must be 'implicit' or 'explicit', not {offsets!r}")
    explicit, scope = offsets == "explicit", dict[str, Any]()
    exec(f"{fusion_source.IMPORT}\n{fusion_source.definition(program, explicit=explicit)}", scope)
    return LoweredProgram(program, explicit, scope["fusion"]())


def shielded(program: Program) -> Program:
    """With a cut after each noise that is padded or concatenated.

    nvFuser 0.2.36 may vectorise a pad whose operand comes from no input. It then skips the draw for each
    vector that crosses the edge, and those elements are zero.
    """
    steps = program.numbered_steps
    resized = [value for value, step in steps.items() if step.op in ("pad", "cat") and value in program.live]
    reaching = program.returning(resized).live_draws if resized else ()
    noise = [draw for draw in reaching if steps[draw].definition.role == "noise"]
    return program.cut_after(dict.fromkeys([*program.cuts, *noise]))


def _take_streams(device: torch.device, count: int) -> tuple[int, int]:
    """Return the generator's seed and offset as nvFuser wants them, and move it past `count` draws."""
    generator = torch.cuda.default_generators[device.index]
    seed, words = generator.initial_seed(), generator.get_offset()
    base = words // WORDS_PER_BLOCK
    if base + count > _OFFSET_LIMIT:
        raise UsageError(f"nvFuser would truncate the CUDA generator's offset, {words}; seed it again")
    generator.set_offset(words + WORDS_PER_BLOCK * count)
    return _signed(seed), base


def _signed(seed: int) -> int:
    return seed - 2**64 if seed >= 2**63 else seed
