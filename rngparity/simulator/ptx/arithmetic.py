"""The models of PTX's moves, comparisons, conversions and arithmetic."""

import functools
from collections.abc import Callable, Sequence

from rngparity.simulator.ptx.forms import FLOATS, TYPES, Form, models
from rngparity.simulator.ptx.operands import Operands, Unmodelled, split_list
from rngparity.simulator.ptx.table import RELATION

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


def _compute(x: Operands, form: Form, emit: Callable[..., object], d: int, sources: Sequence[int]) -> None:
    """`emit(d, *sources)` or, for a type that packs two values, that for each half."""
    if form.is_packed:
        _on_halves(x, emit, x.scratch[1:3], sources)
        x.pack(d, x.scratch[1:3], 16)
    else:
        emit(d, *sources)


def _on_halves(
    x: Operands, emit: Callable[..., object], targets: Sequence[int], sources: Sequence[int]
) -> None:
    upper_halves = x.scratch[3 : 3 + len(sources)]
    for upper_half, slot in zip(upper_halves, sources, strict=True):
        x.table.emit("SHIFT_RIGHT", upper_half, slot, x.table.constant(16))
    emit(targets[0], *sources)
    emit(targets[1], *upper_halves)


# ---- Moves


@models("mov")
def _move(x: Operands, form: Form, target: str, source: str) -> None:
    targets, sources = ([x.read(part) for part in split_list(text)] for text in (target, source))
    bits = form.bits // max(len(targets), len(sources))
    if len(targets) > 1:
        x.table.emit("MOVE", x.scratch[0], sources[0])
        for index, slot in enumerate(targets):
            x.table.emit("SHIFT_RIGHT", slot, x.scratch[0], x.table.constant(index * bits))
    else:
        x.pack(targets[0], sources, bits)


@models("selp")
def _select(x: Operands, form: Form, d: str, a: str, b: str, predicate: str) -> None:
    x.table.emit("SELECT", *map(x.read, (d, a, b, predicate)))


@models("setp", " ".join(_COMPARISONS) + " ftz")
def _compare(x: Operands, form: Form, d: str, a: str, b: str) -> None:
    opcode, relations = (
        "FLOAT_COMPARE" if form.is_float else "COMPARE",
        _COMPARISONS[form.one_of(*_COMPARISONS)],
    )
    compare = functools.partial(x.table.emit, opcode, type=form.type, mode=relations, flags=form.flags)
    if not form.is_packed:
        compare(*map(x.read, (d, a, b)))
    elif len(targets := split_list(d.replace("|", ","))) == 2:
        _on_halves(x, compare, list(map(x.read, targets)), [x.read(a), x.read(b)])
    else:
        raise Unmodelled


@models("cvt", "rn rz rm rp rni rzi rmi rpi ftz sat")
def _convert(x: Operands, form: Form, d: str, a: str, low: str | None = None) -> None:
    if len(form.types) != 2 or form.is_packed != (low is not None):
        raise Unmodelled
    target = form.types[0]
    if target in FLOATS:
        opcode = "FLOAT_ROUND" if form.modifiers & {"rni", "rzi", "rmi", "rpi"} else "FLOAT_CONVERT"
    elif form.is_float:
        opcode = "FLOAT_TO_INTEGER"
    elif not form.modifiers:
        opcode = "EXTEND"
    else:
        raise Unmodelled
    convert = functools.partial(
        x.table.emit, opcode, type=TYPES[target], source_type=form.type, mode=form.rounding, flags=form.flags
    )
    if low is None:
        convert(x.read(d), x.read(a))
    else:
        convert(x.scratch[1], x.read(low))
        convert(x.scratch[2], x.read(a))
        x.pack(x.read(d), x.scratch[1:3], 16)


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


@models(" ".join(_INTEGER_OPCODES), floats=False)
def _integer(x: Operands, form: Form, d: str, *sources: str) -> None:
    opcode, arity = _INTEGER_OPCODES[form.name]
    if len(sources) != arity:
        raise Unmodelled
    _compute(
        x,
        form,
        functools.partial(x.table.emit, opcode, type=form.type),
        x.read(d),
        list(map(x.read, sources)),
    )


@models("not", floats=False)
def _invert(x: Operands, form: Form, d: str, a: str) -> None:
    x.table.emit("XOR", x.read(d), x.read(a), x.table.constant(-1))


@models("neg", floats=False)
def _negate(x: Operands, form: Form, d: str, a: str) -> None:
    x.table.emit("SUB", x.read(d), x.table.constant(0), x.read(a))


@models("add addc sub subc", "cc", floats=False)
def _add(x: Operands, form: Form, d: str, a: str, b: str) -> None:
    _compute(x, form, functools.partial(_add_slots, x, form), x.read(d), [x.read(a), x.read(b)])


def _add_slots(x: Operands, form: Form, d: int, a: int, b: int) -> None:
    subtracts, takes_carry, gives_carry = form.name[:3] == "sub", form.name[-1] == "c", "cc" in form.modifiers
    if takes_carry or gives_carry:
        carries = x.carry if takes_carry else x.table.constant(0), x.carry if gives_carry else x.sink
        x.table.emit("SUB_BORROW" if subtracts else "ADD_CARRY", d, a, b, *carries, type=f"U{form.bits}")
    else:
        x.table.emit("SUB" if subtracts else "ADD", d, a, b)


@models("mul", "lo hi wide", floats=False)
def _multiply(x: Operands, form: Form, d: str, a: str, b: str) -> None:
    _multiply_into(x, form, x.read(d), a, b)


def _multiply_into(x: Operands, form: Form, d: int, a: str, b: str) -> None:
    opcodes = {"lo": "MUL", "hi": "MUL_HIGH", "wide": "MUL_WIDE"}
    x.table.emit(opcodes[form.one_of(*opcodes)], d, x.read(a), x.read(b), type=form.type)


@models("mad madc", "lo hi wide cc", floats=False)
def _multiply_add(x: Operands, form: Form, d: str, a: str, b: str, c: str) -> None:
    _multiply_into(x, form, x.scratch[0], a, b)
    _add_slots(x, form, x.read(d), x.scratch[0], x.read(c))


@models("shf", "l r wrap clamp", floats=False)
def _funnel_shift(x: Operands, form: Form, d: str, low: str, high: str, amount: str) -> None:
    both, count, constant = x.scratch[1], x.scratch[2], x.table.constant
    x.pack(both, [x.read(low), x.read(high)], 32)
    if form.one_of("wrap", "clamp") == "wrap":
        x.table.emit("AND", count, x.read(amount), constant(31))
    else:
        x.table.emit("MIN", count, x.read(amount), constant(32), type="U32")
    if form.one_of("l", "r") == "l":
        x.table.emit("SUB", count, constant(32), count)
    x.table.emit("SHIFT_RIGHT", x.read(d), both, count)


@models("bfind", "shiftamt", floats=False)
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


@models(" ".join(_FLOAT_OPCODES), "rn rz rm rp ftz sat NaN approx full", floats=True)
def _float(x: Operands, form: Form, d: str, *sources: str) -> None:
    opcode, arity = _FLOAT_OPCODES[form.name]
    if len(sources) != arity:
        raise Unmodelled
    compute = functools.partial(x.table.emit, opcode, type=form.type, mode=form.rounding, flags=form.flags)
    _compute(x, form, compute, x.read(d), list(map(x.read, sources)))
