"""Split PTX text into variables, functions and statements. What they mean is the decoder's business."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from rngparity.simulator.errors import SimulatorError

_NOISE = re.compile(
    r"//[^\n]*|/\*.*?\*/|^[ \t]*\.(?:loc|file|version|target|address_size)\b[^\n]*", re.M | re.S
)
_FUNCTION = re.compile(
    r"\s*(?:\.(?:visible|weak|extern)\s+)*\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?"
    r"\s*(?P<name>[\w$]+)\s*(?:\((?P<parameters>[^)]*)\))?[^{;]*(?P<opening>[{;])"
)
_VARIABLE = re.compile(
    r"\s*(?:\.(?:visible|weak|extern)\s+)*\.(?P<space>global|const|shared|local|param)\s+"
    r"(?:\.align\s+(?P<align>\d+)\s+)?\.(?P<type>\w+)\s+"
    r"(?:\.ptr\s*(?:\.(?:global|const|shared|local)\s*)?(?:\.align\s+\d+)?\s+)?"  # what a pointer points to
    r"(?P<name>[\w$]+)(?:\[(?P<count>\d*)\])?"
    r"(?:\s*=\s*(?P<values>[^;]+))?\s*(?:;|\Z)"
)
_DEBUG_SECTION = re.compile(r"\s*\.section[^}]*\}")
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+)\s*:(?!:)|(?:@(!?[%\w$]+)\s+)?([.\w:]+)\s*([^;]*);)")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")


@dataclass(frozen=True)
class Variable:
    space: str
    name: str
    item_bytes: int
    count: int  # 0 for dynamic shared memory
    align: int
    values: tuple[str, ...]


class Operation(NamedTuple):
    mnemonic: str
    operands: list[str]
    guard: str | None

    def __str__(self) -> str:
        return f"{self.mnemonic} {', '.join(self.operands)}".strip()


@dataclass(frozen=True)
class Label:
    name: str


@dataclass(frozen=True)
class Registers:
    names: tuple[str, ...]
    are_predicates: bool


@dataclass(frozen=True)
class Scope:
    statements: tuple["Statement", ...]


Statement = Operation | Label | Registers | Variable | Scope


@dataclass(frozen=True)
class Function:
    name: str
    results: tuple[Variable, ...]
    parameters: tuple[Variable, ...]
    body: Scope


@dataclass(frozen=True)
class Module:
    entry: Function
    functions: dict[str, Function]
    variables: tuple[Variable, ...]


def parse(ptx: str) -> Module:
    """A module with exactly one kernel."""
    text, position = _NOISE.sub("", ptx).rstrip(), 0
    entries, functions, variables = [], {}, []
    while position < len(text):
        if found := _FUNCTION.match(text, position):
            position = found.end()
            if found["opening"] == "{":
                body, position = _scope(text, position)
                name = found["name"]
                functions[name] = Function(name, _list(found["results"]), _list(found["parameters"]), body)
                if found["kind"] == "entry":
                    entries.append(functions[name])
        elif found := _VARIABLE.match(text, position):
            variables.append(_variable(found[0]))
            position = found.end()
        elif found := _DEBUG_SECTION.match(text, position):
            position = found.end()
        else:
            raise _unreadable(text[position:])
    if len(entries) != 1:
        raise SimulatorError(f"a PTX module must hold exactly one kernel, not {len(entries)}")
    return Module(entries[0], functions, tuple(variables))


def _scope(text: str, position: int) -> tuple[Scope, int]:
    """The statements up to the closing brace, and the position after it."""
    statements: list[Statement] = []
    while found := _STATEMENT.match(text, position):
        brace, label, guard, mnemonic, rest = found.groups()
        position = found.end()
        if brace == "}":
            return Scope(tuple(statements)), position
        if brace:
            inner, position = _scope(text, position)
            statements.append(inner)
        elif label:
            statements.append(Label(label))
        elif mnemonic[0] != ".":
            statements.append(Operation(mnemonic, [x.rstrip() for x in _OPERAND.findall(rest)], guard))
        elif mnemonic.startswith(".reg"):
            statements.append(_registers(f"{mnemonic} {rest}"))
        elif mnemonic != ".pragma":
            statements.append(_variable(found[0]))
    raise _unreadable(text[position:])


def _registers(declaration: str) -> Registers:
    names = []
    for name, count in re.findall(r"(?<![.\w])([%\w$]+)(?:<(\d+)>)?", declaration):
        names += [f"{name}{index}" for index in range(int(count))] if count else [name]
    return Registers(tuple(names), ".pred" in declaration)


def _list(declarations: str | None) -> tuple[Variable, ...]:
    return tuple(_variable(text) for text in (declarations or "").split(",") if text.strip())


def _variable(declaration: str) -> Variable:
    found = _VARIABLE.match(declaration)
    bits = found and re.fullmatch(r"[bsuf](8|16|32|64)", found["type"])
    if not found or not bits:
        raise _unreadable(declaration)
    item_bytes = int(bits[1]) // 8
    values = tuple(re.findall(r"[^{},\s]+", found["values"] or ""))
    count = 1 if found["count"] is None else int(found["count"] or len(values))
    return Variable(
        found["space"], found["name"], item_bytes, count, int(found["align"] or item_bytes), values
    )


def _unreadable(text: str) -> SimulatorError:
    return SimulatorError(f"cannot read this PTX: {' '.join(text[:200].split())[:80]!r}")
