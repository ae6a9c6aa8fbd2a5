"""What a kernel's signature is written with: element types, buffer types and symbolic sizes."""

from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from kscript.ir import dtypes
from kscript.ir.dtypes import DType
from kscript.ir.scalars import as_dtype, convert
from kscript.ir.sizes import Size, SizeExpr, SizeFormula, evaluate, sizes

__all__ = ["Buffer", "Dim", "ElementType", "Size", "SizeExpr", "SizeFormula", "as_dtype", "evaluate", "sizes"]

Dim: TypeAlias = SizeExpr | int | None  # None is an unnamed size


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
        if hasattr(value, "__kscript_call__"):
            return value.__kscript_call__("cast", value, self)
        return convert(value, self.element)

    def __repr__(self) -> str:
        return "ks.bool_" if self.element is dtypes.BOOL else f"ks.{self.element.name}"


bool_ = ElementType(dtypes.BOOL)
int8, int16, int32, int64 = map(ElementType, (dtypes.INT8, dtypes.INT16, dtypes.INT32, dtypes.INT64))
uint8, uint16, uint32, uint64 = map(ElementType, (dtypes.UINT8, dtypes.UINT16, dtypes.UINT32, dtypes.UINT64))
float16, float32, float64 = map(ElementType, (dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64))
bfloat16 = ElementType(dtypes.BFLOAT16)
