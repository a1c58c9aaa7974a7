"""A size that depends on the number of rows, and stays known as one through Python's arithmetic."""

import math
import operator
from collections.abc import Callable
from typing import Any


class RowCount(int):
    """An int that also has the value which it would have in a shadow.

    Attributes:
        escape: To be called when a plain number is made from it.
    """

    shadow: int
    escape: Callable[[str], None]

    def __new__(cls, real: int, shadow: int, escape: Callable[[str], None]) -> "RowCount":
        count = super().__new__(cls, real)
        count.shadow, count.escape = shadow, escape
        return count

    def __int__(self) -> int:
        self.escape("int()")
        return self.real

    def __float__(self) -> float:
        self.escape("float()")
        return float(self.real)

    def __reduce__(self) -> Any:
        return int, (self.real,)


def count_of(real: int, shadow: int, escape: Callable[[str], None]) -> int:
    return real if real == shadow else RowCount(real, shadow, escape)


def _arithmetic(name: str, is_reflected: bool) -> Callable[[RowCount, Any], Any]:
    def method(self: RowCount, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        order = slice(None, None, -1 if is_reflected else 1)
        real = getattr(operator, name)(*[self.real, other.real][order])
        shadows = [self.shadow, getattr(other, "shadow", other)][order]
        if not isinstance(real, int) or (name == "pow" and shadows[1] > 8) or not all(shadows):
            self.escape("arithmetic")
            return real
        return count_of(real, getattr(operator, name)(*shadows), self.escape)

    return method


def _comparison(name: str) -> Callable[[RowCount, Any], Any]:
    def method(self: RowCount, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        compare = getattr(operator, name)
        if (real := compare(self.real, other.real)) != compare(self.shadow, getattr(other, "shadow", other)):
            self.escape("a comparison, as in min() or max()")
        return real

    return method


def _unary(function: Callable[..., int]) -> Callable[..., int]:
    return lambda self, *args: count_of(function(self.real, *args), function(self.shadow, *args), self.escape)


for _function in (operator.neg, operator.pos, abs, round, math.ceil, math.floor, math.trunc):
    setattr(RowCount, f"__{_function.__name__}__", _unary(_function))
for _name in ("lt", "le", "gt", "ge"):
    setattr(RowCount, f"__{_name}__", _comparison(_name))
for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow"):
    setattr(RowCount, f"__{_name}__", _arithmetic(_name, is_reflected=False))
    setattr(RowCount, f"__r{_name}__", _arithmetic(_name, is_reflected=True))
