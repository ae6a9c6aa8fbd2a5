"""Symbolic sizes, as users hold them outside a kernel."""

import keyword
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

SizeOp: TypeAlias = Literal["+", "-", "*", "//", "%"]

_SIZE_OPERATORS: dict[SizeOp, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda left, right: left // right if right else 0,
    "%": lambda left, right: left % right if right else 0,
}


def _operator(op: SizeOp, *, reflected: bool = False) -> Callable[["SizeExpr", object], Any]:
    def method(self: "SizeExpr", other: object) -> Any:
        if hasattr(other, "__kscript_call__"):  # a value in a formula, which takes over
            return NotImplemented
        if isinstance(other, TypeVar):
            other = Size(other.__name__)
        if not isinstance(other, (SizeExpr, int, np.integer)):
            raise TypeError(f"a size combines with integers and other sizes, not with {other!r}")
        operand = other if isinstance(other, SizeExpr) else int(other)
        return SizeFormula(op, operand, self) if reflected else SizeFormula(op, self, operand)

    return method


class SizeExpr:
    """An integer that is known once a call's arguments are."""

    __slots__ = ()
    __array_ufunc__ = None  # so that numpy integers defer to the reflected operators

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", reflected=True)

    def __neg__(self) -> "SizeExpr":
        return SizeFormula("-", 0, self)


@dataclass(frozen=True, slots=True, repr=False)
class Size(SizeExpr):
    """Sizes of one name are the same size."""

    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True, repr=False)
class SizeFormula(SizeExpr):
    op: SizeOp
    left: SizeExpr | int
    right: SizeExpr | int

    def __repr__(self) -> str:
        left, right = (f"({side})" if isinstance(side, SizeFormula) else side for side in (self.left, self.right))
        return f"{left} {self.op} {right}"


def evaluate(size: SizeExpr | int, values: Mapping[str, int]) -> int:
    """The integer that `size` stands for. A name that `values` lacks is a `KeyError`."""
    if isinstance(size, SizeFormula):
        return _SIZE_OPERATORS[size.op](evaluate(size.left, values), evaluate(size.right, values))
    if isinstance(size, Size):
        return values[size.name]
    assert isinstance(size, int)
    return size


def sizes(names: str) -> tuple[Size, ...]:
    """Symbolic sizes, bound from the arguments at each call: `M, N = sizes("M N")`, or `(N,) = sizes("N")`."""
    if not isinstance(names, str):
        raise TypeError(f'sizes takes its names in one string, like "M N", not {names!r}')
    words = names.replace(",", " ").split()
    for word in words:
        if not word.isidentifier() or keyword.iskeyword(word):
            raise ValueError(f"{word!r} cannot name a size: it is not a Python name")
    return tuple(map(Size, words))
