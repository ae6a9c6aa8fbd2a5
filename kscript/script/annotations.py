"""What a kernel's signature is written with: element types, buffer types and symbolic sizes."""

import keyword
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from kscript.ir import dtypes
from kscript.ir.dtypes import DType
from kscript.ir.scalars import as_dtype, convert

__all__ = ["Buffer", "Dim", "ElementType", "Size", "SizeExpr", "SizeFormula", "as_dtype", "sizes"]

SizeOp: TypeAlias = Literal["+", "-", "*", "//", "%"]

_SIZE_OPERATORS: dict[SizeOp, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda left, right: left // right if right else 0,
    "%": lambda left, right: left % right if right else 0,
}


def _operator(op: SizeOp, *, reflected: bool = False) -> Callable[["SizeExpr", object], "SizeExpr"]:
    def method(self: "SizeExpr", other: object) -> "SizeExpr":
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


Dim: TypeAlias = SizeExpr | int | None  # None is an unnamed size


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


def _as_dim(size: object) -> Dim:
    if size is None or (isinstance(size, slice) and size == slice(None)):
        return None
    if isinstance(size, SizeExpr):
        return size
    if isinstance(size, TypeVar):
        return Size(size.__name__)
    if isinstance(size, tuple) and len(size) == 1 and isinstance(size[0], Size):
        raise TypeError(f'ks.sizes always gives a tuple: write ({size[0]},) = ks.sizes("{size[0]}")')
    if isinstance(size, bool) or not isinstance(size, (int, np.integer)):
        raise TypeError(f"a buffer's size is an integer, a size from ks.sizes or `:`, not {size!r}")
    if size < 0:
        raise ValueError(f"a buffer's size cannot be negative, but is {size}")
    return int(size)


@dataclass(frozen=True, slots=True, init=False, repr=False)
class Buffer:
    """The type of an array parameter: `Buffer((M, N), "float32")`."""

    shape: tuple[Dim, ...]
    dtype: DType

    def __init__(self, shape: object, dtype: object = "float32") -> None:
        dims = shape if isinstance(shape, (tuple, list)) else (shape,)
        object.__setattr__(self, "shape", tuple(map(_as_dim, dims)))
        object.__setattr__(self, "dtype", as_dtype(dtype))

    def __repr__(self) -> str:
        shape = ", ".join(":" if size is None else repr(size) for size in self.shape)
        return f"{ElementType(self.dtype)}[{shape or '()'}]"


@dataclass(frozen=True, slots=True, repr=False)
class ElementType:
    """`float32[M, N]` is a buffer's type, `float32` a scalar's, and `float32(x)` a cast."""

    element: DType

    @property
    def dtype(self) -> np.dtype[Any]:
        """Lets numpy take this object wherever it takes a type."""
        return self.element.numpy

    def __getitem__(self, shape: object) -> Buffer:
        return Buffer(shape, self.element)

    def __call__(self, value: Any) -> Any:
        return convert(value, self.element)

    def __repr__(self) -> str:
        return "ks.bool_" if self.element is dtypes.BOOL else f"ks.{self.element.name}"


bool_ = ElementType(dtypes.BOOL)
int8, int16, int32, int64 = map(ElementType, (dtypes.INT8, dtypes.INT16, dtypes.INT32, dtypes.INT64))
uint8, uint16, uint32, uint64 = map(ElementType, (dtypes.UINT8, dtypes.UINT16, dtypes.UINT32, dtypes.UINT64))
float16, float32, float64 = map(ElementType, (dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64))
bfloat16 = ElementType(dtypes.BFLOAT16)
