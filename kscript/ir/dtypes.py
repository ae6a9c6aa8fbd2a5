"""Element types. Every IR expression has one; Python's weak numbers exist only in the front end."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np


@cache
def _numpy_type(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  # which teaches numpy the name
    return np.dtype(name)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class DType:
    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bits: int

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def lowest(self) -> int | float:
        if self.is_float:
            return float("-inf")
        return -(1 << self.bits - 1) if self.kind == "int" else 0

    @property
    def highest(self) -> int | float:
        if self.is_float:
            return float("inf")
        return 1 if self.kind == "bool" else (1 << self.bits - (self.kind == "int")) - 1

    @property
    def numpy(self) -> np.dtype[Any]:
        return _numpy_type(self.name)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()


BOOL = DType("bool", "bool", 8)
INT8, INT16, INT32, INT64 = (DType(f"int{bits}", "int", bits) for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{bits}", "uint", bits) for bits in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (DType(f"float{bits}", "float", bits) for bits in (16, 32, 64))
BFLOAT16 = DType("bfloat16", "float", 16)

DTYPES = {
    dtype.name: dtype
    for dtype in (BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
}
