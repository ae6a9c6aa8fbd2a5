"""Checks a call's values against an `Interface`, and says what is wrong with them in the kernel's own terms."""

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from kscript.ir.dtypes import BOOL
from kscript.runtime import dlpack
from kscript.runtime.interface import Interface, Parameter

Array: TypeAlias = np.ndarray[Any, Any]
Layout: TypeAlias = tuple[int | None, ...] | None
"""None for a dense, row-major array. Otherwise each stride in elements, with None for any but -1, 0 and 1."""
Aliases: TypeAlias = tuple[tuple[int, int], ...]
"""The positions of each input and output that are the very same view."""

_OVERLAP_EFFORT = 1_000_000  # candidates, some milliseconds


def _kind_of(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"


def scalar(name: str, parameter: Parameter, value: Any) -> Array:
    """The value for a scalar parameter of the kernel `name`, as an array of rank 0."""
    dtype, subject = parameter.dtype, f"{name}: {parameter.name}"
    number = value.item() if getattr(value, "shape", None) == () else value
    is_right_kind = isinstance(number, numbers.Real if dtype.is_float else numbers.Integral)
    if not is_right_kind:
        expected = "a bool" if dtype is BOOL else f"{'a number' if dtype.is_float else 'an integer'} ({dtype})"
        got = f"the {type(value).__name__} {number}" if isinstance(number, numbers.Number) else _kind_of(value)
        raise TypeError(f"{subject} must be {expected}, but got {got}")
    if not dtype.is_float:
        if not dtype.lowest <= number <= dtype.highest:
            raise ValueError(f"{subject} must fit {dtype}, from {dtype.lowest} to {dtype.highest}, but got {number}")
        return np.array(number, dtype.numpy)
    is_huge = abs(number) > sys.float_info.max
    with np.errstate(over="ignore"):
        converted = np.array((math.inf if number > 0 else -math.inf) if is_huge else float(number), dtype.numpy)
    if math.isinf(converted) and abs(number) != math.inf:
        raise ValueError(f"{subject} must fit {dtype}, but got {number}")
    return converted


def host_array(name: str, parameter: Parameter, value: Any) -> Array:
    """A view of an array argument that is in the host's memory."""
    subject = f"{name}: {parameter.name}"
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray and hasattr(value, "mask"):
            raise TypeError(f"{subject} is a masked array, and a kernel would ignore its mask; pass .filled() or .data")
        return np.asarray(value)
    if isinstance(value, np.generic) and parameter.rank == 0 and not parameter.written:
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"{subject} must be a numpy or DLPack array of {parameter.dtype}, but got {_kind_of(value)}")
    try:
        if not dlpack.is_on_host(value):
            raise BufferError(f"it is on {getattr(value, 'device', 'a GPU')}, and this kernel is built for the CPU")
        return dlpack.borrow(value).view()
    except (BufferError, RuntimeError, ValueError) as error:
        raise TypeError(f"{subject} must be an array of {parameter.dtype} that can be shared, but: {error}") from error


def _may_share(one: Array, other: Array) -> bool:
    try:
        return bool(np.shares_memory(one, other, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(array: Array) -> bool:
    if array.flags.forc:
        return False
    corners = (array[(0,) * axis] for axis in range(array.ndim))
    return any(_may_share(corner[:1], corner[1:]) for corner in corners)


def check_array(name: str, parameter: Parameter, array: Array) -> None:
    """Check all that concerns one array alone, but for its sizes. Its cells are not touched."""
    subject = f"{name}: {parameter.name}"
    if array.dtype != parameter.dtype.numpy:
        got = array.dtype if array.dtype.isnative else f"{array.dtype.name} in the other byte order"
        raise TypeError(f"{subject} must be an array of {parameter.dtype}, but got one of {got}")
    if array.ndim != parameter.rank:
        raise ValueError(f"{subject} must have rank {parameter.rank}, but got rank {array.ndim}: shape {array.shape}")
    if parameter.written and not array.flags.writeable:
        raise ValueError(f"{subject} is written, so it must be writable, but got a read-only array")
    if parameter.written and _overlaps_itself(array):
        raise ValueError(
            f"{subject} is written, so its cells must be distinct, but got an array that overlaps itself: "
            f"shape {array.shape}, strides {array.strides}"
        )


def host_arguments(interface: Interface, values: Sequence[object]) -> list[Array]:
    """A checked array for each parameter."""
    arrays = []
    for parameter, value in zip(interface.parameters, values, strict=True):
        if parameter.rank is None:
            arrays.append(scalar(interface.name, parameter, value))
        else:
            arrays.append(host_array(interface.name, parameter, value))
            check_array(interface.name, parameter, arrays[-1])
    return arrays


def overlap_error(interface: Interface, first: int, second: int, why: str = "") -> ValueError:
    one, other = interface.parameters[first], interface.parameters[second]
    why = why or f"overlap in memory, and {other.name} is written"
    remedy = "Give each its own array." if one.written else f"Pass {one.name}.copy(), or another array as {other.name}."
    return ValueError(f"{interface.name}: {one.name} and {other.name} {why}. {remedy}")


def _cells(array: Array) -> object:
    steps = [stride for stride, length in zip(array.strides, array.shape, strict=True) if length > 1]
    return array.__array_interface__["data"][0], array.shape, steps


def find_aliases(interface: Interface, arrays: Sequence[Array]) -> Aliases:
    """Refuses any other overlap with a written array."""
    aliases = []
    for first, second in interface.conflicts():
        if _may_share(arrays[first], arrays[second]):
            if not interface.may_coincide(first, second) or _cells(arrays[first]) != _cells(arrays[second]):
                raise overlap_error(interface, first, second)
            aliases.append((first, second))
    return tuple(aliases)


def layout_of(array: Array) -> Layout:
    if array.flags.c_contiguous:
        return None
    axes, item = zip(array.strides, array.shape, strict=True), array.itemsize
    return tuple(stride // item if length > 1 and abs(stride) <= item else None for stride, length in axes)
