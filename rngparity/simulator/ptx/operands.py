"""Give each operand's text a slot, following PTX's scopes."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rngparity.simulator.ptx.parser import Registers, Variable
from rngparity.simulator.ptx.table import SPECIAL, Table, literal

_SPECIAL_REGISTERS = {
    "%" + name.lower().replace("_", "."): slot for name, slot in SPECIAL.items() if name != "SHARED_BASE"
}
_UNASSIGNED = -1


class Unmodelled(Exception):
    """An instruction, modifier or operand is not modelled."""


def split_list(text: str) -> list[str]:
    """The elements of `{a, b}` or `(a, b)`; a lone operand is a list of one."""
    return text.strip("{}()").replace(",", " ").split()


class Operands:
    def __init__(self, table: Table) -> None:
        self.table = table
        # Scratch slots for PTX instructions that take several of ours.
        self.scratch = [table.new_slot() for _ in range(16)]
        self.carry = table.new_slot()
        self.sink = table.new_slot()
        self._function = ""
        self._predicates: set[str] = set()
        self._scopes: ChainMap[str, int] = ChainMap()
        # No function is recursive, so all its calls, and sibling scopes, can share their slots.
        self._slots: dict[tuple[str, int, str | Variable], int] = {}

    @contextmanager
    def function(self, name: str, symbols: dict[str, int]) -> Iterator[None]:
        outer = self._function, self._scopes
        self._function, self._scopes = name, ChainMap(symbols | _SPECIAL_REGISTERS | {"_": self.sink})
        yield
        self._function, self._scopes = outer

    @contextmanager
    def scope(self) -> Iterator[None]:
        self._scopes.maps.insert(0, {})
        yield
        del self._scopes.maps[0]

    def declare_registers(self, registers: Registers) -> None:
        # Most declared registers are never used, and get no slot.
        self._scopes.maps[0].update(dict.fromkeys(registers.names, _UNASSIGNED))
        if registers.are_predicates:
            self._predicates.update(registers.names)
        else:
            self._predicates.difference_update(registers.names)

    def is_predicate(self, name: str) -> bool:
        return name in self._predicates

    def declare_variable(self, variable: Variable) -> None:
        key = self._function, len(self._scopes.maps), variable
        if key not in self._slots:
            self._slots[key] = self.table.allocate(variable)
        self._scopes[variable.name] = self._slots[key]

    def read(self, text: str) -> int:
        """The slot of a register, a number, or a variable's address."""
        for height, scope in enumerate(self._scopes.maps):
            slot = scope.get(text)
            if slot == _UNASSIGNED:
                key = self._function, len(self._scopes.maps) - height, text
                if key not in self._slots:
                    self._slots[key] = self.table.new_slot()
                slot = scope[text] = self._slots[key]
            if slot is not None:
                return slot
        try:
            return self.table.constant(32 if text == "WARP_SZ" else literal(text))
        except ValueError:
            raise Unmodelled from None

    def address(self, text: str, size: int, space: str | None, into: int) -> int:
        """Emit the computation of `[base+offset]`, checked for an access of `size` bytes."""
        name, _, offset = text.strip("[]").replace(" ", "").partition("+")
        base = self.widened_local(self.read(name), into) if space == "local" else self.read(name)
        opcode = "SHARED_ADDRESS" if space == "shared" else "ADDRESS"
        self.table.emit(opcode, into, base, self.read(offset or "0"), immediate=size)
        return into

    def widened_local(self, address: int, into: int) -> int:
        """Emit the whole of a local address, of which Triton keeps only the low 32 bits."""
        start = self.table.preset("LOCAL", 0)
        self.table.emit("SUB", into, address, start)
        self.table.emit("EXTEND", into, into, type="S64", source_type="S32")
        self.table.emit("ADD", into, into, start)
        return into

    def pack(self, target: int, parts: Sequence[int], bits: int) -> None:
        """Emit the joining of `parts`, lowest first."""
        packed, constant = parts[0], self.table.constant
        for index, part in enumerate(parts[1:], 1):
            self.table.emit(
                "INSERT_BITS", self.scratch[0], part, packed, constant(index * bits), constant(bits)
            )
            packed = self.scratch[0]
        self.table.emit("MOVE", target, packed)
