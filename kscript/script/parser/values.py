"""What an expression can stand for besides a number. Tuples, types, strings and functions stand for themselves."""

from dataclasses import dataclass
from types import ModuleType

from kscript.errors import KernelError, Span
from kscript.ir import promotion
from kscript.ir.dtypes import DType
from kscript.ir.nodes import Buffer, Expr, Load
from kscript.ir.promotion import Value
from kscript.ir.scalars import as_dtype


@dataclass(frozen=True, slots=True)
class Array:
    """A buffer with its `leading` indices fixed: all of it, a row, or one cell."""

    buffer: Buffer
    leading: tuple[Expr, ...] = ()

    @property
    def shape(self) -> tuple[Expr, ...]:
        return self.buffer.shape[len(self.leading) :]

    def load(self, span: Span | None = None) -> Load:
        return Load(self.buffer, self.leading, span)


@dataclass(frozen=True, slots=True)
class ArrayType:
    """An annotation. None is an unnamed size."""

    dtype: DType
    shape: tuple[Expr | None, ...]


@dataclass(frozen=True, slots=True)
class Conversion:
    """`value.astype`, not called yet."""

    value: Value


def describe(thing: object) -> str:
    match thing:
        case Value():
            return f"a number ({thing.dtype})"
        case Array():
            return f"an array of rank {len(thing.shape)}"
        case ArrayType():
            return "an array type"
        case None:
            return "None"
        case ModuleType():
            return f"the module {thing.__name__}"
    return f"a Python {type(thing).__name__}"


def as_number(thing: object) -> Value:
    if isinstance(thing, Value):
        return thing
    if isinstance(thing, Array) and not thing.shape:
        return Value(thing.load())
    hint = ""
    if isinstance(thing, Array):
        hint = f"Index every axis of {thing.buffer.name}, in loops: a kernel computes with one element at a time."
    elif isinstance(thing, tuple) and len(thing) == 1:
        hint = 'ks.sizes always gives a tuple: unpack it, as in (N,) = ks.sizes("N").'
    raise KernelError(f"a number is needed here, but this is {describe(thing)}", hint=hint)


def as_integer(thing: object, what: str) -> Expr:
    return promotion.index(as_number(thing), what)


def as_array(thing: object) -> Array:
    if not isinstance(thing, Array):
        raise KernelError(f"an array is needed here, but this is {describe(thing)}")
    return thing


def as_text(thing: object, what: str) -> str:
    if not isinstance(thing, str):
        raise KernelError(f"{what} must be a string, but this is {describe(thing)}")
    return thing


def as_constant(thing: object, what: str) -> int:
    if not isinstance(thing, Value) or not isinstance(thing.constant, int):
        raise KernelError(f"{what} must be a constant integer")
    return thing.constant


def as_element_type(thing: object) -> DType:
    if isinstance(thing, (Value, Array, ArrayType, tuple)):
        raise KernelError(f"an element type, such as ks.float32, is needed here, but this is {describe(thing)}")
    try:
        return as_dtype(thing)
    except TypeError as error:
        raise KernelError(str(error)) from None


def as_scalar_type(thing: object) -> tuple[DType, bool]:
    """An annotation's element type, and whether it is weak."""
    return as_element_type(thing), thing is int or thing is float or thing is bool


def weak(expr: Expr) -> Value:
    return Value(expr, weak=True)
