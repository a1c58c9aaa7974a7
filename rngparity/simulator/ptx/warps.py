"""The models of the PTX instructions in which threads meet: barriers, shuffles and matrix instructions."""

from rngparity.simulator.ptx.forms import Form, models
from rngparity.simulator.ptx.operands import Operands, Unmodelled, split_list
from rngparity.simulator.ptx.table import RELATION, SHUFFLE, SPECIAL

_SHUFFLES = {"idx": "SHUFFLE_INDEX", "up": "SHUFFLE_UP", "down": "SHUFFLE_DOWN", "bfly": "SHUFFLE_BUTTERFLY"}
_REDUCTIONS = ("add", "min", "max", "and", "or", "xor")
_LANE = SPECIAL["LANEID"]
_TF32 = 0xFFFFE000
"""The bits of a float32 that a tensor core reads."""


@models("nanosleep")
def _sleep(x: Operands, form: Form, nanoseconds: str) -> None:
    x.table.emit("SLEEP")


@models("exit")
def _exit(x: Operands, form: Form) -> None:
    x.table.emit("EXIT")


@models("bar barrier", "sync cta aligned warp")
def _barrier(x: Operands, form: Form, first: str, thread_count: str = "0") -> None:
    form.one_of("sync")
    if "warp" in form.modifiers:
        x.table.emit("SHUFFLE", x.sink, e=x.read(first), immediate=x.sink)
    else:
        x.table.emit("BARRIER", a=x.read(first), b=x.read(thread_count))


@models("shfl", "sync " + " ".join(_SHUFFLES))
def _shuffle(x: Operands, form: Form, targets: str, a: str, lane: str, limits: str, mask: str) -> None:
    d, _, in_range = targets.replace(" ", "").partition("|")
    slots, mode = map(x.read, (d, a, lane, limits, mask)), SHUFFLE[_SHUFFLES[form.one_of(*_SHUFFLES)]]
    x.table.emit("SHUFFLE", *slots, mode=mode, immediate=x.read(in_range or "_"))


def _reduce_slots(x: Operands, how: str, d: int, a: int, mask: str, type: str = "U32") -> None:
    x.table.emit("SHUFFLE", d, a, e=x.read(mask), type=type, mode=SHUFFLE[f"REDUCE_{how.upper()}"])


@models("redux", "sync " + " ".join(_REDUCTIONS), floats=False)
def _reduce(x: Operands, form: Form, d: str, a: str, mask: str) -> None:
    _reduce_slots(x, form.one_of(*_REDUCTIONS), x.read(d), x.read(a), mask, form.type)


@models("vote", "sync all any ballot")
def _vote(x: Operands, form: Form, d: str, predicate: str, mask: str) -> None:
    kind, vote = form.one_of("all", "any", "ballot"), x.scratch[0]
    x.table.emit("AND", vote, x.read(predicate), x.table.constant(1))
    if kind == "ballot":
        x.table.emit("SHIFT_LEFT", vote, vote, _LANE)
    _reduce_slots(x, "and" if kind == "all" else "or", x.read(d), vote, mask)


@models("elect", "sync")
def _elect(x: Operands, form: Form, targets: str, mask: str) -> None:
    leader, is_leader = map(x.read, targets.replace(" ", "").split("|"))
    _reduce_slots(x, "min", leader, _LANE, mask)
    x.table.emit("COMPARE", is_leader, leader, _LANE, type="U32", mode=RELATION["EQUAL"])


# ---- Matrices. In a fragment, lane 4 * row + pair holds the elements 2 * pair and 2 * pair + 1 of a row.


def _row_and_pair(x: Operands) -> tuple[int, int]:
    row, pair = x.scratch[-2:]
    x.table.emit("SHIFT_RIGHT", row, _LANE, x.table.constant(2))
    x.table.emit("AND", pair, _LANE, x.table.constant(3))
    return row, pair


def _affine(x: Operands, d: int, a: int, factor: int, addend: int) -> int:
    x.table.emit("MUL", d, a, x.table.constant(factor))
    x.table.emit("ADD", d, d, x.table.constant(addend))
    return d


def _from_lane(x: Operands, d: int, a: int, lane: int) -> int:
    every_lane = x.table.constant(31), x.table.constant(-1)
    x.table.emit("SHUFFLE", d, a, lane, *every_lane, mode=SHUFFLE["SHUFFLE_INDEX"], immediate=x.sink)
    return d


@models("ldmatrix stmatrix", "sync aligned m8n8 x1 x2 x4 trans shared shared::cta")
def _move_matrices(x: Operands, form: Form, first: str, second: str) -> None:
    """Lane 8 * matrix + row has the address of that row, which holds eight 16-bit elements."""
    loads = form.name == "ldmatrix"
    registers, place = (first, second) if loads else (second, first)
    if form.bits != 16 or form.space != "shared":
        raise Unmodelled
    base, _, offset = place.strip("[]").replace(" ", "").partition("+")
    (row, pair), (own, lane, address, within), halves = _row_and_pair(x), x.scratch[1:5], x.scratch[5:7]
    x.table.emit("ADD", own, x.read(base), x.read(offset or "0"))  # the other lanes' may be invalid
    for matrix, register in enumerate(map(x.read, split_list(registers))):
        for half, element in enumerate(halves):
            if "trans" in form.modifiers:
                _affine(x, lane, pair, 2, 8 * matrix + half)
                _affine(x, within, row, 2, 0)
            else:
                _affine(x, lane, row, 1, 8 * matrix)
                _affine(x, within, pair, 4, 2 * half)
            x.table.emit("SHARED_ADDRESS", address, _from_lane(x, address, own, lane), within, immediate=2)
            if loads:
                x.table.emit("LOAD", element, address, type="U16")
            else:
                x.table.emit("SHIFT_RIGHT", element, register, x.table.constant(16 * half))
                x.table.emit("STORE", a=address, b=element, type="U16")
        if loads:
            x.pack(register, halves, 16)
    _from_lane(x, x.sink, own, _LANE)  # no lane goes on before all have moved their elements


@models("mma", "sync aligned m16n8k8 m16n8k16 row col tf32", floats=True)
def _multiply_matrices(x: Operands, form: Form, *fragments: str) -> None:
    """D = A B + C, summed in float32. A lane's part of D is two columns of `row`, and of `row` + 8."""
    kind = "tf32" if "tf32" in form.modifiers else form.types[1]
    if len(fragments) != 4 or (form.types[0], form.types[-1]) != ("f32", "f32") or kind == "f32":
        raise Unmodelled
    d, a, b, c = ([x.read(name) for name in split_list(text)] for text in fragments)
    (row, pair), sums, (lane, left, right) = _row_and_pair(x), x.scratch[:4], x.scratch[4:7]
    rows, columns = x.scratch[7:9], x.scratch[9:11]
    for total, start in zip(sums, c, strict=True):
        x.table.emit("MOVE", total, start)
    for depth, holder in ((depth, holder) for depth in range(len(b)) for holder in range(4)):
        for n in range(2):
            _from_lane(x, rows[n], a[2 * depth + n], _affine(x, lane, row, 4, holder))
            _from_lane(x, columns[n], b[depth], _affine(x, lane, pair, 8, 4 * n + holder))
        for shift in (0,) if kind == "tf32" else (0, 16):
            for n, total in enumerate(sums):
                _widen(x, left, rows[n // 2], shift, kind)
                _widen(x, right, columns[n % 2], shift, kind)
                x.table.emit("FLOAT_FMA", total, left, right, total, type="F32")
    for target, total in zip(d, sums, strict=True):
        x.table.emit("MOVE", target, total)


def _widen(x: Operands, d: int, packed: int, shift: int, kind: str) -> None:
    if kind == "tf32":
        x.table.emit("AND", d, packed, x.table.constant(_TF32))
    else:
        x.table.emit("SHIFT_RIGHT", d, packed, x.table.constant(shift))
        x.table.emit("FLOAT_CONVERT", d, d, type="F32", source_type=kind.upper())
