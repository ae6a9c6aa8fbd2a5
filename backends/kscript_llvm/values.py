"""Typed LLVM values. A value with one lane is *uniform*: in vector code it stands for every lane."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass

from kscript.ir.dtypes import BFLOAT16, BOOL, DTYPES, FLOAT16, FLOAT32, FLOAT64, DType

# 16-bit floats are held as their bits, because few machines compute in them. A bool is a byte only in memory.
ELEMENT = {dtype: f"i{dtype.bits}" for dtype in DTYPES.values()} | {BOOL: "i1", FLOAT32: "float", FLOAT64: "double"}
_SUFFIX = ELEMENT | {FLOAT32: "f32", FLOAT64: "f64"}


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


@dataclass(slots=True)
class Value:
    """`known` is set where every lane is that constant.

    A condition that holds in the first lanes and in no others has their number as its int64 `count`.
    """

    dtype: DType
    ref: str
    lanes: int = 1
    known: int | float | None = None
    count: "Value | None" = None

    @property
    def type(self) -> str:
        return vector_type(ELEMENT[self.dtype], self.lanes)

    @property
    def typed(self) -> str:
        return f"{self.type} {self.ref}"

    @property
    def suffix(self) -> str:
        """The type as the names of intrinsics spell it."""
        return _SUFFIX[self.dtype] if self.lanes == 1 else f"v{self.lanes}{_SUFFIX[self.dtype]}"


def wrapped(number: int, dtype: DType) -> int:
    """What an integer type makes of a number that may not fit."""
    lowest = int(dtype.lowest)
    return (number - lowest) % (1 << dtype.bits) + lowest


def literal(number: int | float, dtype: DType) -> str:
    if dtype is BOOL:
        return "true" if number else "false"
    if not dtype.is_float:
        return str(number)
    if dtype is FLOAT16:
        return str(int.from_bytes(struct.pack(">e", number)))
    if dtype is BFLOAT16:
        return str(int.from_bytes(struct.pack(">f", number)[:2]))
    return "0x" + struct.pack(">d", number).hex()


def constant(number: int | float, dtype: DType, lanes: int = 1) -> Value:
    ref = literal(number, dtype)
    return Value(dtype, ref if lanes == 1 else f"splat ({ELEMENT[dtype]} {ref})", lanes, number)


def constant_vector(numbers: Iterable[int | float], dtype: DType) -> Value:
    listed = list(numbers)
    if not dtype.is_float and len(set(listed)) == 1:
        return constant(listed[0], dtype, len(listed))
    element = ELEMENT[dtype]
    return Value(dtype, f"<{', '.join([f'{element} {literal(number, dtype)}' for number in listed])}>", len(listed))


TRUE, FALSE = constant(True, BOOL), constant(False, BOOL)
