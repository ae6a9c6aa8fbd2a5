"""What an expression can stand for besides a number. Tuples, types, strings and functions stand for themselves."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import ModuleType
from typing import TypeAlias

from kscript import ops
from kscript.errors import KernelError, Span
from kscript.ir import promotion
from kscript.ir.dtypes import DType
from kscript.ir.indexing import is_data
from kscript.ir.nodes import Buffer, Checked, Expr, Load
from kscript.ir.promotion import Value
from kscript.ir.scalars import as_dtype

Indices: TypeAlias = tuple[Expr, ...]


@dataclass(frozen=True, slots=True)
class Array:
    """A whole buffer, or a view whose indices `locate` turns into the buffer's.

    An axis is `partial` unless it is all of one of the buffer's axes.
    """

    buffer: Buffer
    shape: Indices
    locate: Callable[[Indices], Indices] | None = None
    partial: frozenset[int] = frozenset()
    writable: bool = True

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def label(self) -> str:
        return self.buffer.name if self.locate is None else f"a view of {self.buffer.name}"

    def places(self, indices: Indices) -> Indices:
        return indices if self.locate is None else self.locate(indices)

    def load(self, indices: Indices = (), span: Span | None = None) -> Load:
        places = list(self.places(indices))
        for axis, place in enumerate(places):
            if is_data(place):  # as where a slice starts
                places[axis] = Checked(
                    place, self.buffer.shape[axis], False, f"axis {axis} of {self.buffer.name}", span
                )
        return Load(self.buffer, tuple(places), span)


def whole(buffer: Buffer) -> Array:
    return Array(buffer, buffer.shape)


@dataclass(frozen=True, slots=True)
class Cell:
    """An element as the target of an assignment."""

    load: Load


@dataclass(frozen=True, slots=True)
class Container:
    """A list or a dict, or the `part` of a dict that keys(), values() or items() gives.

    Its type is `inferred` under this key, unless it was declared.
    """

    buffer: Buffer
    inferred: Hashable = None
    part: str = ""

    @property
    def is_dict(self) -> bool:
        return self.buffer.container is not None and self.buffer.container.key is not None


@dataclass(frozen=True, slots=True)
class Computed:
    """An array expression that has no memory yet."""

    shape: Indices
    formula: ops.Array
    span: Span
    of_list: Container | None = None

    @property
    def dtype(self) -> DType:
        return self.formula.dtype


@dataclass(frozen=True, slots=True)
class ArrayType:
    """An annotation. None is an unnamed size."""

    dtype: DType
    shape: tuple[Expr | None, ...]


@dataclass(frozen=True, slots=True)
class Method:
    """A handler of calls with the thing whose method it is."""

    handler: Callable[..., object]
    owner: object


def describe(thing: object) -> str:
    match thing:
        case Value():
            return f"a number ({thing.dtype})"
        case Container():
            return "a dict" if thing.is_dict else "a list"
        case Array() | Computed():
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
    if isinstance(thing, Computed) and not thing.shape:
        return thing.formula[()].value
    hint = ""
    if isinstance(thing, (Array, Computed)):
        hint = "Index every axis, or reduce it, as with .sum(), .any() or .all()."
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
    if isinstance(thing, (Value, Array, Computed, Container, ArrayType, tuple)):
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
