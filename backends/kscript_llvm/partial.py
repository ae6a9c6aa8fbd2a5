"""The first few lanes of a vector, moved in pieces of 1, 2, 4, ... lanes where a mask would be slow or missing."""

from collections.abc import Callable

from kscript.ir.dtypes import BOOL, DType
from kscript_llvm.operators import Operators
from kscript_llvm.values import Value, constant

Read = Callable[[Value, int], Value]  # so many lanes from an offset on
Write = Callable[[Value, Value], None]


def _piece(ops: Operators, count: Value, width: int) -> tuple[Value, Value]:
    """Whether `count` lanes include a piece of `width`, and its offset, which is after the wider pieces."""
    if count.known is not None:
        number = int(count.known)
        return constant(bool(number & width), BOOL), constant(number & -2 * width, count.dtype)
    return ops.test("icmp ne", ops.op("and", count, width), 0), ops.op("and", count, -2 * width)


def _either(ops: Operators, condition: Value, then: Callable[[], Value], otherwise: Value) -> Value:
    if condition.known is not None:
        return then() if condition.known else otherwise
    ref = ops.function.choose(condition.ref, lambda: then().ref, lambda: otherwise.ref, otherwise.type)
    return Value(otherwise.dtype, ref, otherwise.lanes)


def read_first(ops: Operators, read: Read, dtype: DType, lanes: int, count: Value) -> Value:
    """`count` is below `lanes`. The other lanes are zero."""

    def gathered(width: int) -> Value:
        """The pieces that are narrower than `width`."""
        if width == 1:
            return constant(0, dtype)
        half = width // 2
        rest, (is_there, offset) = gathered(half), _piece(ops, count, half)
        without = ops.shuffle([rest, constant(0, dtype, half)], range(width))
        return _either(ops, is_there, lambda: ops.shuffle([read(offset, half), rest], range(width)), without)

    return gathered(lanes)


def write_first(ops: Operators, write: Write, cells: Value, count: Value) -> None:
    """`count` is below the number of lanes."""
    if cells.lanes == 1:
        return
    half = cells.lanes // 2
    low, (is_there, offset) = ops.shuffle([cells], range(half)), _piece(ops, count, half)

    def written() -> Value:
        write(offset, low)
        return ops.shuffle([cells], range(half, 2 * half))

    write_first(ops, write, _either(ops, is_there, written, low), count)
