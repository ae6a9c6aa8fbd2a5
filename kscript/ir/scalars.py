"""Element types by any of their names, and conversions of plain numbers between them."""

import math
from typing import Any

import numpy as np

from kscript.ir.dtypes import BFLOAT16, BOOL, DTYPES, FLOAT64, INT64, DType

_PYTHON_TYPES: dict[type, DType] = {bool: BOOL, int: INT64, float: FLOAT64}
_BY_NAME = {**DTYPES, "bool_": BOOL, "int": INT64, "float": FLOAT64}
_BY_CODE = {f"{name[0]}{dtype.bits // 8}": dtype for name, dtype in DTYPES.items() if name[0] in "fiu"}  # such as "f4"


def as_dtype(kind: object) -> DType:
    """The element type that a kscript type, a name, a numpy type or a Python number type stands for."""
    found = getattr(kind, "element", kind)
    if isinstance(kind, str):
        found = _BY_NAME.get(kind) or _BY_CODE.get(kind)
    elif isinstance(kind, np.dtype) or (isinstance(kind, type) and issubclass(kind, np.generic)):
        found = DTYPES.get(np.dtype(kind).name)
    elif isinstance(kind, type):
        found = _PYTHON_TYPES.get(kind)
    if not isinstance(found, DType):
        raise TypeError(f"{kind!r} is not an element type; the element types are {', '.join(DTYPES)}")
    return found


def _round_to_bfloat16(value: int | float) -> float:
    """By way of float32, as ml_dtypes rounds."""
    single = np.asarray(value).astype(np.float32)
    if np.isnan(single):
        return math.nan
    bits = int(single.view(np.uint32))
    return float(np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32))


def convert_number(value: bool | int | float, dtype: DType) -> bool | int | float:
    """A `Cast` on a Python number: integers wrap, floats round, and float to integer saturates with NaN as 0."""
    if dtype is BOOL:
        return bool(value)
    if dtype.is_float:
        if dtype is FLOAT64 or value in (0, 1):
            return float(value)
        if isinstance(value, int) and not INT64.lowest <= value < 1 << 64:
            value = float(value)
        with np.errstate(all="ignore"):
            return _round_to_bfloat16(value) if dtype is BFLOAT16 else float(np.asarray(value).astype(dtype.numpy))
    if isinstance(value, float):
        return 0 if math.isnan(value) else int(max(dtype.lowest, min(dtype.highest, value)))
    return (value - int(dtype.lowest)) % (1 << dtype.bits) + int(dtype.lowest)


def convert(value: Any, dtype: DType) -> Any:
    """A `Cast` on a Python or numpy number, which gives a numpy scalar."""
    if isinstance(value, (np.generic, np.ndarray)):
        value = value.item()
    if not isinstance(value, (int, float)):
        raise TypeError(f"cannot cast {value!r} to {dtype}: it is not a number")
    return dtype.numpy.type(convert_number(value, dtype))
