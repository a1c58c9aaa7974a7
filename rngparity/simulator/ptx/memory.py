"""The models of PTX's loads, stores and atomics. Memory is one coherent array."""

from rngparity.simulator.ptx.forms import Form, models
from rngparity.simulator.ptx.operands import Operands, Unmodelled, split_list
from rngparity.simulator.ptx.table import RELATION, SPECIAL

# Ordering, scope and caching therefore make no difference.
_ORDERING = "weak volatile relaxed acquire release acq_rel sc cta gpu gl sys"
_EVICTION = "L1::no_allocate L1::evict_first L1::evict_last L1::evict_normal L2::evict_first L2::evict_last"
_CACHING = f"nc ca cg cs lu cv wb wt {_EVICTION} L2::64B L2::128B L2::256B L2::cache_hint"
_SPACES = "global const local param param::entry param::func shared shared::cta"
_ATOMICS = ("add", "min", "max", "and", "or", "xor", "exch", "cas")


def _storage_type(form: Form) -> str:
    return f"U{form.bits}" if form.is_float else form.type


@models("createpolicy", f"fractional {_EVICTION}")
def _create_policy(x: Operands, form: Form, d: str, fraction: str = "") -> None:
    """Nothing to do: the result only goes into cache hints."""


@models("membar fence griddepcontrol", f"{_ORDERING} launch_dependents wait")
def _order_memory(x: Operands, form: Form) -> None:
    """Nothing to do: threads take turns, and launches run one after another."""


@models("ld ldu", f"{_SPACES} {_ORDERING} {_CACHING} v2 v4 v8")
def _load(x: Operands, form: Form, values: str, place: str, policy: str = "") -> None:
    slots, size = [x.read(value) for value in split_list(values)], form.bits // 8
    address = x.address(place, size * len(slots), form.space, x.scratch[0])
    for index, slot in enumerate(slots):
        x.table.emit("LOAD", slot, address, type=_storage_type(form), immediate=index * size)


@models("st", f"{_SPACES} {_ORDERING} {_CACHING} v2 v4 v8")
def _store(x: Operands, form: Form, place: str, values: str, policy: str = "") -> None:
    slots, size = [x.read(value) for value in split_list(values)], form.bits // 8
    address = x.address(place, size * len(slots), form.space, x.scratch[0])
    for index, slot in enumerate(slots):
        x.table.emit("STORE", a=address, b=slot, type=_storage_type(form), immediate=index * size)


@models("cvta", f"to {_SPACES}")
def _convert_address(x: Operands, form: Form, d: str, a: str) -> None:
    if form.space == "shared":
        x.table.emit("SUB" if "to" in form.modifiers else "ADD", x.read(d), x.read(a), SPECIAL["SHARED_BASE"])
    elif form.space == "local":
        x.widened_local(x.read(a), x.read(d))
    else:
        x.table.emit("MOVE", x.read(d), x.read(a))


@models("atom", f"{_SPACES} {_ORDERING} {' '.join(_ATOMICS)} noftz v2 v4 v8")
def _atomic(x: Operands, form: Form, d: str, place: str, b: str, c: str | None = None) -> None:
    # Threads change only at jumps and waits, so a load and a store are atomic together.
    action, (address, old, new, operand) = form.one_of(*_ATOMICS), x.scratch[:4]
    if (action == "cas") != (c is not None) or (form.is_float and action != "add"):
        raise Unmodelled
    targets, sources, halves = split_list(d), split_list(b), 2 if form.is_packed else 1
    bits = form.bits // halves
    x.address(place, len(sources) * form.bits // 8, form.space, address)
    for index, source in enumerate(sources):
        x.table.emit(
            "LOAD", x.scratch[4], address, type=_storage_type(form), immediate=index * form.bits // 8
        )
        for half in range(halves):
            offset = (index * halves + half) * bits // 8
            x.table.emit("SHIFT_RIGHT", old, x.scratch[4], x.table.constant(half * bits))
            x.table.emit("SHIFT_RIGHT", operand, x.read(source), x.table.constant(half * bits))
            if c is not None:
                x.table.emit("COMPARE", new, old, operand, type=form.type, mode=RELATION["EQUAL"])
                x.table.emit("SELECT", new, x.read(c), old, new)
            elif action == "exch":
                x.table.emit("MOVE", new, operand)
            else:
                x.table.emit(
                    "FLOAT_ADD" if form.is_float else action.upper(), new, old, operand, type=form.type
                )
            x.table.emit("STORE", a=address, b=new, type=f"U{bits}", immediate=offset)
        x.table.emit("MOVE", x.read(targets[index % len(targets)]), x.scratch[4])


@models("red", f"{_SPACES} {_ORDERING} {' '.join(_ATOMICS)} noftz v2 v4 v8")
def _reduce(x: Operands, form: Form, place: str, b: str) -> None:
    _atomic(x, form, "_", place, b)


@models("cp", f"async shared shared::cta global {_CACHING} commit_group wait_group wait_all")
def _copy_to_shared(x: Operands, form: Form, *operands: str) -> None:
    """Copies at once, so there is nothing to wait for.

    A fourth operand is how many bytes to read, or a predicate that says to read none. The rest become zeros.
    """
    if form.modifiers & {"commit_group", "wait_group", "wait_all"}:
        return
    if len(operands) not in (3, 4) or "L2::cache_hint" in form.modifiers:
        raise Unmodelled
    size, constant = int(operands[2], 0), x.table.constant
    target, source, word, bits_left, is_done = x.scratch[:5]
    if x.is_predicate(operands[-1]):
        x.table.emit("SELECT", bits_left, constant(0), constant(8 * size), x.read(operands[-1]))
    else:
        x.table.emit("MUL_WIDE", bits_left, x.read(operands[-1]), constant(8), type="U32")
    x.address(operands[0], size, "shared", target)
    for offset in range(0, size, 4):
        x.table.emit("MOVE", word, constant(0))
        x.table.emit("COMPARE", is_done, bits_left, constant(1), type="S64", mode=RELATION["LESS"])
        skip = x.table.emit("JUMP_IF", a=is_done)
        x.table.emit("LOAD", word, x.address(operands[1], size, None, source), type="U32", immediate=offset)
        x.table.emit("EXTRACT_BITS", word, word, constant(0), bits_left)
        x.table.emit("SUB", bits_left, bits_left, constant(32))
        x.table.aim(skip, x.table.emit("STORE", a=target, b=word, type="U32", immediate=offset))
