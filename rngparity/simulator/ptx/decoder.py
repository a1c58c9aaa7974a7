"""Turn a parsed kernel into a table: resolve names and labels, inline calls, and apply guards.

An instruction that is not modelled becomes REFUSE, which fails the launch if a thread reaches it.
Kernels are full of assertions and slow paths that none does.
"""

from dataclasses import dataclass, field

from rngparity.simulator.errors import SimulatorError
from rngparity.simulator.ptx import arithmetic, forms, memory, warps  # noqa: F401  (they register models)
from rngparity.simulator.ptx.operands import Operands, Unmodelled, split_list
from rngparity.simulator.ptx.parser import Function, Label, Module, Operation, Registers, Scope, Variable
from rngparity.simulator.ptx.table import Table

_RETURN = "<return>"


@dataclass
class _Frame:
    """One inlined call of a function."""

    callers: tuple[str, ...]
    labels: dict[str, int] = field(default_factory=dict)
    jumps: list[tuple[int, str]] = field(default_factory=list)


class Decoder:
    def __init__(self, module: Module) -> None:
        self.table = Table()
        self.origins: list[Operation] = []  # for each instruction of the table
        self._functions = module.functions
        self._operands = Operands(self.table)
        self._globals = {variable.name: self.table.allocate(variable) for variable in module.variables}
        parameters = enumerate(module.entry.parameters)
        self._inline(
            module.entry, {p.name: self.table.preset("ARGUMENT", index) for index, p in parameters}, ()
        )
        self._operation(Operation("exit", [], None), _Frame(()))

    def _inline(self, function: Function, parameters: dict[str, int], callers: tuple[str, ...]) -> None:
        frame = _Frame((*callers, function.name))
        with self._operands.function(function.name, self._globals | parameters):
            self._scope(function.body, frame)
        frame.labels[_RETURN] = len(self.table.instructions)
        for jump, label in frame.jumps:
            if label not in frame.labels:
                raise SimulatorError(f"the PTX of {function.name} jumps to the unknown label {label}")
            self.table.aim(jump, frame.labels[label])

    def _scope(self, scope: Scope, frame: _Frame) -> None:
        with self._operands.scope():
            for statement in scope.statements:
                match statement:
                    case Operation():
                        self._operation(statement, frame)
                    case Label(name) if name in frame.labels:
                        raise SimulatorError(f"the PTX of {frame.callers[-1]} has two labels {name}")
                    case Label(name):
                        frame.labels[name] = len(self.table.instructions)
                    case Registers():
                        self._operands.declare_registers(statement)
                    case Variable():
                        self._operands.declare_variable(statement)
                    case Scope():
                        self._scope(statement, frame)

    def _operation(self, operation: Operation, frame: _Frame) -> None:
        table, start = self.table, len(self.table.instructions)
        try:
            if operation.mnemonic in ("bra", "bra.uni", "ret"):
                label = operation.operands[0] if operation.operands else _RETURN
                frame.jumps.append((self._jump(operation.guard), label))
            elif operation.guard:
                skip = self._jump(operation.guard, negated=True)
                self._operation(operation._replace(guard=None), frame)
                table.aim(skip, len(table.instructions))
            elif operation.mnemonic in ("call", "call.uni"):
                self._call(operation.operands, frame)
            else:
                forms.emit(operation, self._operands)
        except Unmodelled:
            del table.instructions[start:]
            table.emit("REFUSE")
        self.origins += [operation] * (len(table.instructions) - len(self.origins))

    def _jump(self, guard: str | None, negated: bool = False) -> int:
        if guard is None:
            return self.table.emit("JUMP")
        opcode = "JUMP_IF" if guard.startswith("!") == negated else "JUMP_UNLESS"
        return self.table.emit(opcode, a=self._operands.read(guard.lstrip("!")))

    def _call(self, operands: list[str], frame: _Frame) -> None:
        name = next(operand for operand in operands if operand[0] != "(")
        if name not in self._functions or name in frame.callers:
            raise Unmodelled
        function = self._functions[name]
        # The callee works directly on the caller's `.param` variables.
        actual = [
            self._operands.read(x) for operand in operands if operand != name for x in split_list(operand)
        ]
        formal = [variable.name for variable in function.results + function.parameters]
        if len(actual) != len(formal):
            raise Unmodelled
        self._inline(function, dict(zip(formal, actual, strict=True)), frame.callers)
