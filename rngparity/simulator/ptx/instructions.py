"""What each PTX instruction means, as instructions of the table.

To model another, add a function here. `@_models` lists the modifiers that it honours: an instruction
with any other is refused, so that none is ever silently ignored.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from rngparity.simulator.ptx.operands import Operands, Unmodelled, split_list
from rngparity.simulator.ptx.parser import Operation
from rngparity.simulator.ptx.table import FLAG, RELATION, ROUNDING, SHUFFLE, SPECIAL

_FLOATS = {"f16": "F16", "bf16": "BF16", "f32": "F32", "f64": "F64", "f16x2": "F16", "bf16x2": "BF16"}
_TYPES = {
    **{f"{kind}{bits}": f"{'S' if kind == 's' else 'U'}{bits}" for kind in "bsu" for bits in (8, 16, 32, 64)},
    **_FLOATS,
    "pred": "U8",
}
_ROUNDINGS = {"rn": "NEAREST", "rz": "TOWARD_ZERO", "rm": "DOWNWARD", "rp": "UPWARD"}
_FLAGS = {"ftz": "FLUSH_SUBNORMALS", "sat": "SATURATE", "NaN": "PROPAGATE_NAN"}
_LESS, _EQUAL, _GREATER, _UNORDERED = (RELATION[name] for name in ("LESS", "EQUAL", "GREATER", "UNORDERED"))
_ORDERED = {
    "eq": _EQUAL,
    "ne": _LESS | _GREATER,
    "lt": _LESS,
    "le": _LESS | _EQUAL,
    "gt": _GREATER,
    "ge": _GREATER | _EQUAL,
}
_COMPARISONS = {
    **_ORDERED,
    **{f"{name}u": relations | _UNORDERED for name, relations in _ORDERED.items()},
    **{"lo": _LESS, "ls": _LESS | _EQUAL, "hi": _GREATER, "hs": _GREATER | _EQUAL},
    **{"num": _LESS | _EQUAL | _GREATER, "nan": _UNORDERED},
}
_SHUFFLES = {"idx": "SHUFFLE_INDEX", "up": "SHUFFLE_UP", "down": "SHUFFLE_DOWN", "bfly": "SHUFFLE_BUTTERFLY"}
# Memory is one coherent array, so ordering, scope and caching make no difference.
_ORDERING = "weak volatile relaxed acquire release acq_rel sc cta gpu gl sys"
_CACHING = "nc ca cg cs lu cv wb wt L1::no_allocate L1::evict_first L1::evict_last L2::64B L2::128B L2::256B"
_SPACES = "global const local param shared shared::cta"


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
        return _TYPES[self.types[-1]]

    @functools.cached_property
    def bits(self) -> int:
        return 32 if self.is_packed else int(self.type.lstrip("USBF"))

    @functools.cached_property
    def is_float(self) -> bool:
        return bool(self.types) and self.types[-1] in _FLOATS

    @functools.cached_property
    def is_packed(self) -> bool:
        return any(name.endswith("x2") for name in self.types)

    @functools.cached_property
    def is_shared(self) -> bool:
        return bool(self.modifiers & {"shared", "shared::cta"})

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


def _models(names: str, modifiers: str = "", *, floats: bool | None = None) -> Callable[[_Model], _Model]:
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
    form = Form(name, frozenset(parts) - _TYPES.keys(), tuple(part for part in parts if part in _TYPES))
    try:
        model, modifiers = _MODELS[name, form.is_float]
        inspect.signature(model).bind(None, form, *range(operand_count))
    except (KeyError, TypeError):
        raise Unmodelled from None
    if not form.modifiers <= modifiers:
        raise Unmodelled
    return model, form


# ---- Moves


@_models("mov")
def _move(x: Operands, form: Form, target: str, source: str) -> None:
    targets, sources = ([x.read(part) for part in split_list(text)] for text in (target, source))
    bits = form.bits // max(len(targets), len(sources))
    if len(targets) > 1:
        x.table.emit("MOVE", x.scratch[0], sources[0])
        for index, slot in enumerate(targets):
            x.table.emit("SHIFT_RIGHT", slot, x.scratch[0], x.table.constant(index * bits))
    else:
        _pack(x, targets[0], sources, bits)


def _pack(x: Operands, target: int, parts: list[int], bits: int) -> None:
    """Join `parts`, lowest first."""
    packed, constant = parts[0], x.table.constant
    for index, part in enumerate(parts[1:], 1):
        x.table.emit("INSERT_BITS", x.scratch[0], part, packed, constant(index * bits), constant(bits))
        packed = x.scratch[0]
    x.table.emit("MOVE", target, packed)


@_models("selp")
def _select(x: Operands, form: Form, d: str, a: str, b: str, predicate: str) -> None:
    x.table.emit("SELECT", *map(x.read, (d, a, b, predicate)))


@_models("setp", " ".join(_COMPARISONS) + " ftz")
def _compare(x: Operands, form: Form, d: str, a: str, b: str) -> None:
    if form.is_packed:
        raise Unmodelled
    opcode, relations = (
        "FLOAT_COMPARE" if form.is_float else "COMPARE",
        _COMPARISONS[form.one_of(*_COMPARISONS)],
    )
    x.table.emit(opcode, *map(x.read, (d, a, b)), type=form.type, mode=relations, flags=form.flags)


@_models("cvt", "rn rz rm rp rni rzi rmi rpi ftz sat")
def _convert(x: Operands, form: Form, d: str, a: str, low: str | None = None) -> None:
    if len(form.types) != 2 or form.is_packed != (low is not None):
        raise Unmodelled
    target = form.types[0]
    if target in _FLOATS:
        opcode = "FLOAT_ROUND" if form.modifiers & {"rni", "rzi", "rmi", "rpi"} else "FLOAT_CONVERT"
    elif form.is_float:
        opcode = "FLOAT_TO_INTEGER"
    elif not form.modifiers:
        opcode = "EXTEND"
    else:
        raise Unmodelled
    convert = functools.partial(
        x.table.emit, opcode, type=_TYPES[target], source_type=form.type, mode=form.rounding, flags=form.flags
    )
    if low is None:
        convert(x.read(d), x.read(a))
    else:
        convert(x.scratch[1], x.read(low))
        convert(x.scratch[2], x.read(a))
        _pack(x, x.read(d), x.scratch[1:3], 16)


# ---- Integers and predicates

_INTEGER_OPCODES = {
    "div": ("DIV", 2),
    "rem": ("REM", 2),
    "abs": ("ABS", 1),
    "min": ("MIN", 2),
    "max": ("MAX", 2),
    "and": ("AND", 2),
    "or": ("OR", 2),
    "xor": ("XOR", 2),
    "shl": ("SHIFT_LEFT", 2),
    "shr": ("SHIFT_RIGHT", 2),
    "clz": ("COUNT_LEADING_ZEROS", 1),
    "popc": ("COUNT_ONES", 1),
    "brev": ("REVERSE_BITS", 1),
    "bfe": ("EXTRACT_BITS", 3),
    "bfi": ("INSERT_BITS", 4),
    "prmt": ("PERMUTE_BYTES", 3),
}


@_models(" ".join(_INTEGER_OPCODES), floats=False)
def _integer(x: Operands, form: Form, d: str, *sources: str) -> None:
    opcode, arity = _INTEGER_OPCODES[form.name]
    if len(sources) != arity:
        raise Unmodelled
    x.table.emit(opcode, x.read(d), *map(x.read, sources), type=form.type)


@_models("not", floats=False)
def _invert(x: Operands, form: Form, d: str, a: str) -> None:
    x.table.emit("XOR", x.read(d), x.read(a), x.table.constant(-1))


@_models("neg", floats=False)
def _negate(x: Operands, form: Form, d: str, a: str) -> None:
    x.table.emit("SUB", x.read(d), x.table.constant(0), x.read(a))


@_models("add addc sub subc", "cc", floats=False)
def _add(x: Operands, form: Form, d: str, a: str, b: str) -> None:
    _add_slots(x, form, x.read(d), x.read(a), x.read(b))


def _add_slots(x: Operands, form: Form, d: int, a: int, b: int) -> None:
    subtracts, takes_carry, gives_carry = form.name[:3] == "sub", form.name[-1] == "c", "cc" in form.modifiers
    if takes_carry or gives_carry:
        carries = x.carry if takes_carry else x.table.constant(0), x.carry if gives_carry else x.sink
        x.table.emit("SUB_BORROW" if subtracts else "ADD_CARRY", d, a, b, *carries, type=f"U{form.bits}")
    else:
        x.table.emit("SUB" if subtracts else "ADD", d, a, b)


@_models("mul", "lo hi wide", floats=False)
def _multiply(x: Operands, form: Form, d: str, a: str, b: str) -> None:
    _multiply_into(x, form, x.read(d), a, b)


def _multiply_into(x: Operands, form: Form, d: int, a: str, b: str) -> None:
    opcodes = {"lo": "MUL", "hi": "MUL_HIGH", "wide": "MUL_WIDE"}
    x.table.emit(opcodes[form.one_of(*opcodes)], d, x.read(a), x.read(b), type=form.type)


@_models("mad madc", "lo hi wide cc", floats=False)
def _multiply_add(x: Operands, form: Form, d: str, a: str, b: str, c: str) -> None:
    _multiply_into(x, form, x.scratch[0], a, b)
    _add_slots(x, form, x.read(d), x.scratch[0], x.read(c))


@_models("shf", "l r wrap clamp", floats=False)
def _funnel_shift(x: Operands, form: Form, d: str, low: str, high: str, amount: str) -> None:
    both, count, constant = x.scratch[1], x.scratch[2], x.table.constant
    _pack(x, both, [x.read(low), x.read(high)], 32)
    if form.one_of("wrap", "clamp") == "wrap":
        x.table.emit("AND", count, x.read(amount), constant(31))
    else:
        x.table.emit("MIN", count, x.read(amount), constant(32), type="U32")
    if form.one_of("l", "r") == "l":
        x.table.emit("SUB", count, constant(32), count)
    x.table.emit("SHIFT_RIGHT", x.read(d), both, count)


@_models("bfind", "shiftamt", floats=False)
def _find_highest_bit(x: Operands, form: Form, d: str, a: str) -> None:
    if form.type[0] == "S":
        raise Unmodelled
    zeros, is_zero, constant = x.scratch[0], x.scratch[1], x.table.constant
    x.table.emit("COUNT_LEADING_ZEROS", zeros, x.read(a), type=form.type)
    x.table.emit("COMPARE", is_zero, zeros, constant(form.bits), mode=_EQUAL)
    if "shiftamt" not in form.modifiers:
        x.table.emit("SUB", zeros, constant(form.bits - 1), zeros)
    x.table.emit("SELECT", x.read(d), constant(-1), zeros, is_zero)


# ---- Floats

_FLOAT_OPCODES = {
    **{
        name: (f"FLOAT_{name.upper()}", 1)
        for name in ("neg", "abs", "rcp", "sqrt", "rsqrt", "sin", "cos", "tanh")
    },
    **{name: (f"FLOAT_{name.upper()}", 2) for name in ("add", "sub", "mul", "div", "min", "max", "copysign")},
    "ex2": ("FLOAT_EXP2", 1),
    "lg2": ("FLOAT_LOG2", 1),
    "fma": ("FLOAT_FMA", 3),
    "mad": ("FLOAT_FMA", 3),
}


@_models(" ".join(_FLOAT_OPCODES), "rn rz rm rp ftz sat NaN approx full", floats=True)
def _float(x: Operands, form: Form, d: str, *sources: str) -> None:
    opcode, arity = _FLOAT_OPCODES[form.name]
    if len(sources) != arity:
        raise Unmodelled
    compute = functools.partial(x.table.emit, opcode, type=form.type, mode=form.rounding, flags=form.flags)
    slots = [x.read(source) for source in sources]
    if not form.is_packed:
        compute(x.read(d), *slots)
        return
    low, high, upper_halves = x.scratch[1], x.scratch[2], x.scratch[2 : 2 + arity]
    compute(low, *slots)
    for upper_half, slot in zip(upper_halves, slots, strict=True):
        x.table.emit("SHIFT_RIGHT", upper_half, slot, x.table.constant(16))
    compute(high, *upper_halves)
    _pack(x, x.read(d), [low, high], 16)


# ---- Memory


def _storage_type(form: Form) -> str:
    return f"U{form.bits}" if form.is_float else form.type


@_models("ld ldu", f"{_SPACES} {_ORDERING} {_CACHING} v2 v4 v8")
def _load(x: Operands, form: Form, values: str, place: str) -> None:
    slots, size = [x.read(value) for value in split_list(values)], form.bits // 8
    address = x.address(place, size * len(slots), form.is_shared, x.scratch[0])
    for index, slot in enumerate(slots):
        x.table.emit("LOAD", slot, address, type=_storage_type(form), immediate=index * size)


@_models("st", f"{_SPACES} {_ORDERING} {_CACHING} v2 v4 v8")
def _store(x: Operands, form: Form, place: str, values: str) -> None:
    slots, size = [x.read(value) for value in split_list(values)], form.bits // 8
    address = x.address(place, size * len(slots), form.is_shared, x.scratch[0])
    for index, slot in enumerate(slots):
        x.table.emit("STORE", a=address, b=slot, type=_storage_type(form), immediate=index * size)


@_models("cvta", f"to {_SPACES}")
def _convert_address(x: Operands, form: Form, d: str, a: str) -> None:
    # Only shared memory has addresses of its own; those of the other spaces are the host's.
    if not form.is_shared:
        x.table.emit("MOVE", x.read(d), x.read(a))
    else:
        x.table.emit("SUB" if "to" in form.modifiers else "ADD", x.read(d), x.read(a), SPECIAL["SHARED_BASE"])


_ATOMICS = ("add", "min", "max", "and", "or", "xor", "exch", "cas")


@_models("atom", f"{_SPACES} {_ORDERING} {' '.join(_ATOMICS)}")
def _atomic(x: Operands, form: Form, d: str, place: str, b: str, c: str | None = None) -> None:
    # Threads change only at jumps and waits, so a load and a store are atomic together.
    action, (address, old, new) = form.one_of(*_ATOMICS), x.scratch[:3]
    if form.is_packed or (action == "cas") != (c is not None) or (form.is_float and action != "add"):
        raise Unmodelled
    x.address(place, form.bits // 8, form.is_shared, address)
    x.table.emit("LOAD", old, address, type=_storage_type(form))
    if c is not None:
        x.table.emit("COMPARE", new, old, x.read(b), type=form.type, mode=_EQUAL)
        x.table.emit("SELECT", new, x.read(c), old, new)
    elif action == "exch":
        new = x.read(b)
    else:
        x.table.emit("FLOAT_ADD" if form.is_float else action.upper(), new, old, x.read(b), type=form.type)
    x.table.emit("STORE", a=address, b=new, type=_storage_type(form))
    x.table.emit("MOVE", x.read(d), old)


@_models("red", f"{_SPACES} {_ORDERING} {' '.join(_ATOMICS)}")
def _reduce(x: Operands, form: Form, place: str, b: str) -> None:
    _atomic(x, form, "_", place, b)


@_models("cp", f"async shared shared::cta global {_CACHING} commit_group wait_group wait_all")
def _copy_to_shared(x: Operands, form: Form, *operands: str) -> None:
    """Copies at once, so there is nothing to wait for. A fourth operand may say to write zeros."""
    if form.modifiers & {"commit_group", "wait_group", "wait_all"}:
        return
    if len(operands) not in (3, 4) or not operands[2].isdigit():
        raise Unmodelled
    size, (target, source, word) = int(operands[2]), x.scratch[:3]
    ignores_source = operands[3] if len(operands) == 4 else "0"
    if len(operands) == 4 and not x.is_predicate(ignores_source):
        raise Unmodelled
    x.address(operands[0], size, True, target)
    x.table.emit("MOVE", word, x.table.constant(0))
    for offset in range(0, size, 4):
        skip = x.table.emit("JUMP_IF", a=x.read(ignores_source))
        x.table.emit("LOAD", word, x.address(operands[1], size, False, source), type="U32", immediate=offset)
        x.table.aim(skip, x.table.emit("STORE", a=target, b=word, type="U32", immediate=offset))


# ---- Synchronisation


@_models("membar fence griddepcontrol", f"{_ORDERING} launch_dependents wait")
def _order_memory(x: Operands, form: Form) -> None:
    """Nothing to do: threads take turns, and launches run one after another."""


@_models("bar barrier", "sync cta aligned warp")
def _barrier(x: Operands, form: Form, first: str, thread_count: str = "0") -> None:
    form.one_of("sync")
    if "warp" in form.modifiers:
        x.table.emit("SHUFFLE", x.sink, e=x.read(first), immediate=x.sink)
    else:
        x.table.emit("BARRIER", a=x.read(first), b=x.read(thread_count))


@_models("shfl", "sync " + " ".join(_SHUFFLES))
def _shuffle(x: Operands, form: Form, targets: str, a: str, lane: str, limits: str, mask: str) -> None:
    d, _, in_range = targets.replace(" ", "").partition("|")
    slots, mode = map(x.read, (d, a, lane, limits, mask)), SHUFFLE[_SHUFFLES[form.one_of(*_SHUFFLES)]]
    x.table.emit("SHUFFLE", *slots, mode=mode, immediate=x.read(in_range or "_"))


@_models("nanosleep")
def _sleep(x: Operands, form: Form, nanoseconds: str) -> None:
    x.table.emit("SLEEP")


@_models("exit")
def _exit(x: Operands, form: Form) -> None:
    x.table.emit("EXIT")
