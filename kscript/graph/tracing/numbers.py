"""Python numbers in a trace: arguments and the lengths of axes. They stay variables for as long as they can."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from kscript import ops
from kscript.graph.nodes import Node
from kscript.graph.tracing.trace import current
from kscript.graph.tracing.tracer import Traced, Tracer, lift
from kscript.ops.sizes import Size

_UFUNCS = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"},
    **{"mod": "remainder", "pow": "power", "divmod": "divmod", "lshift": "left_shift", "rshift": "right_shift"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal"},
}
_ON_THE_VALUE = ("abs", "bool", "ceil", "float", "floor", "format", "hash", "int", "invert", "pos", "round", "trunc")


def python_value(number: Any) -> Any:
    """The number itself. From now on the trace holds only for this value."""
    if isinstance(number, Size):
        return number.__index__()
    return current().value_of(number.node).item() if isinstance(number, Number) else number


def _combine(name: str, left: Any, right: Any) -> Any:
    sides = (left, right)
    if not all(isinstance(side, _Weak) or type(side) in (bool, int, float) for side in sides):
        is_array = any(isinstance(side, (Tracer, np.ndarray, np.generic)) for side in sides)
        if is_array:
            return getattr(np, _UFUNCS[name])(left, right)
    elif name in ("add", "sub", "truediv") or (name == "mul" and any(isinstance(side, float) for side in sides)):
        return Number(lift(getattr(np, _UFUNCS[name])(left, right)).node)
    apply: Callable[[Any, Any], Any] = divmod if name == "divmod" else getattr(operator, f"__{name}__")
    return apply(python_value(left), python_value(right))


class _Weak(Traced):
    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return getattr(python_value(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(python_value(self), dtype)


def _define_operators(name: str) -> None:
    setattr(_Weak, f"__{name}__", lambda self, other: _combine(name, self, other))
    if hasattr(int, f"__r{name}__"):
        setattr(_Weak, f"__r{name}__", lambda self, other: _combine(name, other, self))


def _define_on_value(method: str) -> None:
    setattr(_Weak, method, lambda self, *args: getattr(python_value(self), method)(*args))


for _name in _UFUNCS:
    _define_operators(_name)
for _name in _ON_THE_VALUE:
    _define_on_value(f"__{_name}__")


class Number(_Weak):
    """An int or a float. Like those, it takes the type of the array that it meets."""

    __slots__ = ("_held",)

    def __init__(self, node: Node) -> None:
        self._held = Tracer(node)

    @property
    def node(self) -> Node:
        return self._held.node

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float if self.node.dtype.is_float else int

    def __neg__(self) -> "Number":
        return Number((-self._held).node)

    def __index__(self) -> int:
        return operator.index(python_value(self))

    def __repr__(self) -> str:
        return repr(python_value(self))


class Length(Size, _Weak):
    """The length of an axis. Integer arithmetic on it stays symbolic."""

    __slots__ = ()

    @property
    def node(self) -> Node:
        return current().apply(ops.size, value=Size(self.poly))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def with_other(self, method: str, other: Any) -> Any:
        if isinstance(other, Number) and not other.node.dtype.is_float:
            return getattr(self, method)(python_value(other))
        return getattr(_Weak, method)(self, other)

    def __ne__(self, other: object) -> Any:
        return not self == other if isinstance(other, Size) or type(other) is int else self.with_other("__ne__", other)

    __hash__ = Size.__hash__

    def __str__(self) -> str:
        return str(python_value(self))


def is_weak(thing: object) -> bool:
    return isinstance(thing, _Weak) or type(thing) in (bool, int, float)


def as_dim(size: Any) -> Any:
    """An integer of any kind as an int, or as a size if it is a symbolic one."""
    return size if isinstance(size, Size) else operator.index(size)


def as_shape(shape: Any) -> tuple[Any, ...]:
    is_one_size = isinstance(shape, (_Weak, int, np.integer)) or getattr(shape, "ndim", None) == 0
    return (as_dim(shape),) if is_one_size else tuple(map(as_dim, shape))
