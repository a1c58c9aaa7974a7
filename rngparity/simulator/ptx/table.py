"""The instruction table of csrc/instruction.h, and the slots and memory that a kernel needs."""

import ctypes
import re
import struct

from rngparity.simulator.errors import SimulatorError
from rngparity.simulator.ptx.parser import Variable
from rngparity.simulator.toolchain import SOURCES

_HEADER = re.sub(r"//.*", "", (SOURCES / "instruction.h").read_text())


def _enum(name: str) -> dict[str, int]:
    body = _HEADER.partition(f"enum {name} {{")[2].partition("}")[0]
    members = re.findall(r"(\w+)(?: = (\d+))?", body)
    return {member: int(value or index) for index, (member, value) in enumerate(members)}


OPCODE, TYPE, ROUNDING, FLAG, RELATION = map(_enum, ["Opcode", "Type", "Rounding", "Flag", "Relation"])
SHUFFLE, SPECIAL, BASE, OUTCOME = map(_enum, ["Shuffle", "Special", "Base", "Outcome"])

_INSTRUCTION = struct.Struct("=4B7I")
_PRESET = struct.Struct("=IIQ")


class Launch(ctypes.Structure):
    _fields_ = (
        ("instructions", ctypes.c_char_p),
        ("presets", ctypes.c_char_p),
        ("arguments", ctypes.c_void_p),
        ("mapped", ctypes.c_char_p),
        ("mapped_count", ctypes.c_uint64),
        ("preset_count", ctypes.c_uint64),
        ("slot_count", ctypes.c_uint64),
        ("local_bytes", ctypes.c_uint64),
        ("shared_bytes", ctypes.c_uint64),
        ("patience", ctypes.c_uint64),
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("stopped_at", ctypes.c_uint64),
    )


def literal(text: str) -> int:
    """The bits of a PTX number: 0f and 0d introduce those of a float and a double."""
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    return int(text.rstrip("U"), 0) % 2**64


class Table:
    """A kernel under construction."""

    def __init__(self) -> None:
        self.slot_count = len(SPECIAL)
        self.local_bytes = 0
        self.shared_bytes = 0
        self.instructions: list[list[int]] = []
        self.presets: dict[tuple[str, int], int] = {}
        self.global_memory: list[ctypes.Array[ctypes.c_char]] = []
        self._dynamic_shared_slot = self.new_slot()

    def new_slot(self) -> int:
        self.slot_count += 1
        return self.slot_count - 1

    def preset(self, base: str, value: int) -> int:
        if (base, value) not in self.presets:
            self.presets[base, value] = self.new_slot()
        return self.presets[base, value]

    def constant(self, value: int) -> int:
        return self.preset("CONSTANT", value % 2**64)

    def allocate(self, variable: Variable) -> int:
        """The slot that holds the variable's address; for shared memory, its offset."""
        size = variable.item_bytes * variable.count
        if variable.space == "shared":
            if not size:
                return self._dynamic_shared_slot
            offset = _round_up(self.shared_bytes, variable.align)
            self.shared_bytes = offset + size
            return self.constant(offset)
        if variable.space in ("local", "param"):
            offset = _round_up(self.local_bytes, variable.align)
            self.local_bytes = offset + size
            return self.preset("LOCAL", offset)
        self.global_memory.append(buffer := ctypes.create_string_buffer(size + variable.align))
        address = _round_up(ctypes.addressof(buffer), variable.align)
        contents = _initial_bytes(variable)[:size]
        ctypes.memmove(address, contents, len(contents))
        return self.constant(address)

    def emit(
        self,
        opcode: str,
        d: int = 0,
        a: int = 0,
        b: int = 0,
        c: int = 0,
        e: int = 0,
        *,
        type: str = "U64",
        source_type: str | None = None,
        mode: int = 0,
        flags: int = 0,
        immediate: int = 0,
    ) -> int:
        """Append an instruction, and return its index."""
        types = TYPE[type], TYPE[source_type or type]
        self.instructions.append([OPCODE[opcode], *types, mode, flags, d, a, b, c, e, immediate])
        return len(self.instructions) - 1

    def aim(self, jump: int, target: int) -> None:
        self.instructions[jump][-1] = target

    def finish(self) -> Launch:
        """All of a launch but its shape and arguments. It points into memory that this table owns."""
        static_shared_bytes = _round_up(self.shared_bytes, 128)
        presets = [(slot, BASE[base], value) for (base, value), slot in self.presets.items()]
        presets.append((self._dynamic_shared_slot, BASE["CONSTANT"], static_shared_bytes))
        launch = Launch(
            instructions=b"".join(_INSTRUCTION.pack(*fields) for fields in self.instructions),
            presets=b"".join(_PRESET.pack(*fields) for fields in presets),
            preset_count=len(presets),
            slot_count=self.slot_count,
            local_bytes=self.local_bytes,
            shared_bytes=static_shared_bytes,
        )
        self.instructions.clear()
        return launch


def _initial_bytes(variable: Variable) -> bytes:
    try:
        return b"".join(
            literal(value).to_bytes(8, "little")[: variable.item_bytes] for value in variable.values
        )
    except ValueError:
        raise SimulatorError(f"cannot read the initial value of the PTX variable {variable.name}") from None


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
