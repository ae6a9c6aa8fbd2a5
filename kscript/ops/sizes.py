"""Lengths of axes, which may be symbolic. Operators treat them as integers, and a `Judge` settles their comparisons."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from kscript.arith.convert import to_expr
from kscript.arith.intervals import Context
from kscript.arith.poly import Poly
from kscript.ir.printer import expression


class Judge:
    """Answers what the algebra leaves open. This one knows nothing; others take a side and see that it gets checked."""

    def equal(self, left: Poly, right: Poly) -> bool:
        return False

    def holds(self, fact: Poly) -> bool:
        """Whether `fact` is not negative."""
        return False

    def value(self, size: Poly) -> int:
        raise TypeError(f"the size {expression(to_expr(size))} has no value until the kernel runs")


_IGNORANT = Judge()
_judge = ContextVar("judge", default=_IGNORANT)


@contextmanager
def judged_by(judge: Judge) -> Iterator[None]:
    token = _judge.set(judge)
    try:
        yield
    finally:
        _judge.reset(token)


def _equal(left: Poly, right: Poly) -> bool:
    gap = (left - right).constant
    return _judge.get().equal(left, right) if gap is None else gap == 0


def _holds(fact: Poly) -> bool:
    known = Context()
    return known.proves(fact) or (not known.proves(-fact - 1) and _judge.get().holds(fact))


def _binary(name: str, combine: Callable[[Poly, Poly], Poly | bool]) -> Callable[["Size", Any], Any]:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, Size) and type(other) is not int:
            return self.with_other(name, other)
        result = combine(self.poly, as_poly(other))
        if isinstance(result, bool):
            return result
        return type(self)(result) if result.constant is None else result.constant

    return method


class Size:
    """An integer that is known once a call's arguments are."""

    __slots__ = ("poly",)

    def __init__(self, poly: Poly) -> None:
        self.poly = poly

    def with_other(self, method: str, other: Any) -> Any:
        """The special method of this name, on something that is neither a size nor a Python integer."""
        return getattr(self, method)(int(other)) if isinstance(other, np.integer) else NotImplemented

    __add__, __radd__ = _binary("__add__", operator.add), _binary("__radd__", operator.add)
    __mul__, __rmul__ = _binary("__mul__", operator.mul), _binary("__rmul__", operator.mul)
    __sub__, __rsub__ = _binary("__sub__", operator.sub), _binary("__rsub__", lambda a, b: b - a)
    __mod__, __rmod__ = _binary("__mod__", operator.mod), _binary("__rmod__", lambda a, b: b % a)
    __floordiv__ = _binary("__floordiv__", operator.floordiv)
    __rfloordiv__ = _binary("__rfloordiv__", lambda a, b: b // a)
    __ge__, __gt__ = _binary("__ge__", lambda a, b: _holds(a - b)), _binary("__gt__", lambda a, b: _holds(a - b - 1))
    __le__, __lt__ = _binary("__le__", lambda a, b: _holds(b - a)), _binary("__lt__", lambda a, b: _holds(b - a - 1))
    __eq__ = _binary("__eq__", _equal)

    def __neg__(self) -> "Size":
        return type(self)(-self.poly)

    def __bool__(self) -> bool:
        return bool(self > 0 or self < 0)

    def __index__(self) -> int:
        return _judge.get().value(self.poly)

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __repr__(self) -> str:
        return expression(to_expr(self.poly))


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def as_poly(size: Dim) -> Poly:
    return size.poly if isinstance(size, Size) else Poly.of(int(size))


def as_dim(poly: Poly) -> Dim:
    return Size(poly) if poly.constant is None else poly.constant


def is_one(size: Dim) -> bool:
    """Whether it is the integer 1, which takes no judge."""
    return not isinstance(size, Size) and size == 1


def is_static(shape: Iterable[Dim]) -> bool:
    return not any(isinstance(size, Size) for size in shape)


def volume(shape: Iterable[Dim]) -> Dim:
    total: Dim = reduce(operator.mul, shape, 1)
    return total


def shown(shape: Iterable[Dim]) -> str:
    """A shape for an error message: in numbers if the judge has them."""
    try:
        return str(tuple(map(operator.index, shape)))
    except TypeError:
        return str(tuple(shape))


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Dim] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if is_one(size):
                continue
            if is_one(result[axis]):
                result[axis] = size
            elif size != result[axis] and size != 1:
                if result[axis] != 1:
                    given = " ".join(map(shown, shapes))
                    raise ValueError(f"operands could not be broadcast together with shapes {given}")
                result[axis] = size
    return tuple(result)


def axes_of(axis: Any, rank: int) -> tuple[int, ...]:
    """numpy's `axis` argument as a tuple of non-negative axes. None stands for all."""
    if axis is None:
        return tuple(range(rank))
    return tuple(np.lib.array_utils.normalize_axis_tuple(axis, rank))
