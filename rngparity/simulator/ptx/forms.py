"""The registry of instruction models, each of which turns a PTX instruction into those of the table.

`@models` lists the modifiers that a model honours. An instruction with any other is refused, so that none is
ever silently ignored.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from rngparity.simulator.ptx.operands import Operands, Unmodelled
from rngparity.simulator.ptx.parser import Operation
from rngparity.simulator.ptx.table import FLAG, ROUNDING

FLOATS = {"f16": "F16", "bf16": "BF16", "f32": "F32", "f64": "F64", "f16x2": "F16", "bf16x2": "BF16"}
TYPES = {
    **{f"{kind}{bits}": f"{'S' if kind == 's' else 'U'}{bits}" for kind in "bsu" for bits in (8, 16, 32, 64)},
    **FLOATS,
    "s16x2": "S16",
    "u16x2": "U16",
    "pred": "U8",
}
_ROUNDINGS = {"rn": "NEAREST", "rz": "TOWARD_ZERO", "rm": "DOWNWARD", "rp": "UPWARD"}
_FLAGS = {"ftz": "FLUSH_SUBNORMALS", "sat": "SATURATE", "NaN": "PROPAGATE_NAN"}


@dataclass(frozen=True)
class Form:
    """A mnemonic taken apart: `cvt.rn.f32.s32` has one modifier and two types."""

    name: str
    modifiers: frozenset[str]
    types: tuple[str, ...]

    @functools.cached_property
    def type(self) -> str:
        """The table's name for the last type."""
        if not self.types:
            raise Unmodelled
        return TYPES[self.types[-1]]

    @functools.cached_property
    def bits(self) -> int:
        return 32 if self.is_packed else int(self.type.lstrip("USBF"))

    @functools.cached_property
    def is_float(self) -> bool:
        return bool(self.types) and self.types[-1] in FLOATS

    @functools.cached_property
    def is_packed(self) -> bool:
        return any(name.endswith("x2") for name in self.types)

    @functools.cached_property
    def space(self) -> str | None:
        """The address space, if its addresses are not the host's."""
        if self.modifiers & {"shared", "shared::cta"}:
            return "shared"
        return "local" if "local" in self.modifiers else None

    @functools.cached_property
    def rounding(self) -> int:
        names = (_ROUNDINGS.get(modifier.removesuffix("i")) for modifier in self.modifiers)
        return ROUNDING[next(filter(None, names), "NEAREST")]

    @functools.cached_property
    def flags(self) -> int:
        if "ftz" in self.modifiers and "f32" not in self.types and "approx" not in self.modifiers:
            raise Unmodelled
        return sum(FLAG[flag] for modifier, flag in _FLAGS.items() if modifier in self.modifiers)

    def one_of(self, *choices: str) -> str:
        chosen = self.modifiers.intersection(choices)
        if len(chosen) != 1:
            raise Unmodelled
        return next(iter(chosen))


_Model = TypeVar("_Model", bound=Callable[..., None])
_MODELS: dict[tuple[str, bool], tuple[Callable[..., None], frozenset[str]]] = {}


def models(names: str, modifiers: str = "", *, floats: bool | None = None) -> Callable[[_Model], _Model]:
    """Register the model of some instructions: for float types, for the others, or by default for both."""

    def register(model: _Model) -> _Model:
        for name in names.split():
            for is_float in (False, True) if floats is None else (floats,):
                _MODELS[name, is_float] = model, frozenset(modifiers.split())
        return model

    return register


def emit(operation: Operation, operands: Operands) -> None:
    model, form = _look_up(operation.mnemonic, len(operation.operands))
    model(operands, form, *operation.operands)


@functools.cache
def _look_up(mnemonic: str, operand_count: int) -> tuple[Callable[..., None], Form]:
    name, *parts = mnemonic.split(".")
    form = Form(name, frozenset(parts) - TYPES.keys(), tuple(part for part in parts if part in TYPES))
    try:
        model, modifiers = _MODELS[name, form.is_float]
        inspect.signature(model).bind(None, form, *range(operand_count))
    except (KeyError, TypeError):
        raise Unmodelled from None
    is_packed_integer = form.is_packed and not form.is_float and name != "cvt"
    if not form.modifiers <= modifiers or (is_packed_integer and name not in ("add", "min", "max")):
        raise Unmodelled
    return model, form
