"""Rows, slices and transposes: parts of an array that share its cells."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly, ceil_div, combine, maximum, minimum
from kscript.errors import KernelError, Span
from kscript.ir.build import ONE, ZERO, is_const
from kscript.ir.indexing import position
from kscript.ir.nodes import Assert, Checked, Compare, Const, Expr
from kscript.script.parser.context import Context
from kscript.script.parser.values import Array, Indices, as_integer, weak

_ZERO = Poly.of(0)


@dataclass(frozen=True, slots=True)
class _Stretch:
    """The places `start + step * i` on one axis, for i in `range(length)`."""

    start: Expr
    step: Expr
    length: Expr

    def place(self, index: Expr) -> Expr:
        if is_const(self.start, 0) and is_const(self.step, 1):
            return index
        return to_expr(to_poly(self.start) + to_poly(index) * to_poly(self.step))


def _bound(context: Context, thing: object, size: Poly, span: Span) -> Poly:
    """A slice's start or stop, counted from the start."""
    bound = to_poly(context.settle_number(weak(as_integer(thing, "a slice's bound")), "bound", span).expr)
    return combine("select", (bound, bound, bound + size))


def _step(context: Context, thing: object, span: Span) -> Expr:
    step = ONE if thing is None else context.settle_number(weak(as_integer(thing, "a step")), "step", span).expr
    if is_const(step, 0):
        raise KernelError("a slice's step cannot be zero")
    if not isinstance(step, Const) and not context.known.proves(to_poly(step) - 1):
        message = "a slice's step must be positive, unless it is a constant"
        context.require(Assert(Compare("gt", step, ZERO), message, "value", span=span))
    return step


def _stretch(context: Context, given: slice, extent: Expr, span: Span) -> _Stretch:
    """Only a start that has cells after it matters, so each bound is clamped on one side."""
    size, step = to_poly(extent), _step(context, given.step, span)
    start, stop = (None if part is None else _bound(context, part, size, span) for part in (given.start, given.stop))
    if isinstance(step, Const) and step.value < 0:
        first = size - 1 if start is None else minimum(start, size - 1)
        count = ceil_div(first - (Poly.of(-1) if stop is None else maximum(stop, Poly.of(-1))), int(-step.value))
    else:
        first = _ZERO if start is None else maximum(start, _ZERO)
        count = ((size if stop is None else minimum(stop, size)) - first - 1) // to_poly(step) + 1
    simple = (context.known.simple(part) for part in (first, maximum(count, _ZERO)))
    offset, length = (context.settle_number(weak(part), "slice", span).expr for part in simple)
    return _Stretch(offset, step, length)


def checked_index(context: Context, array: Array, axis: int, index: Expr, span: Span) -> Expr:
    """An index on part of a buffer's axis must stay in that part, which the buffer's own bounds do not ensure."""
    size, label = array.shape[axis], f"axis {axis} of {array.label}"
    index = position(index, size, label, span)
    if axis not in array.partial or isinstance(index, Checked) or context.known.is_within(index, size):
        return index
    return Checked(index, size, False, label, span)


def _with_ellipsis_spread(array: Array, things: Sequence[object]) -> list[object]:
    taking = sum(thing is not None and thing is not ... for thing in things)
    if taking > len(array.shape):
        raise KernelError(
            f"{array.label} has rank {len(array.shape)}, but here it gets {taking} indices",
            hint="" if array.shape else f"Its one cell is {array.buffer.name}[()].",
        )
    gaps = [at for at, thing in enumerate(things) if thing is ...] or [len(things)]
    if len(gaps) > 1:
        raise KernelError("an index can have only one `...`")
    return [*things[: gaps[0]], *[slice(None)] * (len(array.shape) - taking), *things[gaps[0] + 1 :]]


def _derived(array: Array, shape: Sequence[Expr], partial: set[int], inner: Callable[[Indices], Indices]) -> Array:
    def locate(indices: Indices) -> Indices:
        return array.places(inner(indices))

    return replace(array, shape=tuple(shape), partial=frozenset(partial), locate=locate)


def subview(context: Context, array: Array, things: Sequence[object], spans: Sequence[Span]) -> Array:
    """numpy's basic indexing. Each of `things` is an integer, a slice, None or `...`."""
    where = {id(thing): span for thing, span in zip(things, spans, strict=True)}
    shape: list[Expr] = []
    partial: set[int] = set()
    parts: list[Expr | tuple[int, _Stretch]] = []
    for thing in _with_ellipsis_spread(array, things):
        axis, span = len(parts), where.get(id(thing)) or context.span(context.frame.source.tree)
        if thing is None:
            partial.add(len(shape))
            shape.append(ONE)
        elif isinstance(thing, slice):
            entire = thing == slice(None)
            stretch = (
                _Stretch(ZERO, ONE, array.shape[axis]) if entire else _stretch(context, thing, array.shape[axis], span)
            )
            partial |= {len(shape)} if axis in array.partial or not entire else set()
            parts.append((len(shape), stretch))
            shape.append(stretch.length)
        else:
            index = checked_index(context, array, axis, as_integer(thing, "an index"), span)
            parts.append(context.settle_index(index, span))

    def inner(indices: Indices) -> Indices:
        return tuple(part[1].place(indices[part[0]]) if isinstance(part, tuple) else part for part in parts)

    return _derived(array, shape, partial, inner)


def transposed(array: Array, order: Sequence[int]) -> Array:
    partial = {new for new, old in enumerate(order) if old in array.partial}
    shape = [array.shape[axis] for axis in order]
    return _derived(array, shape, partial, lambda indices: tuple(indices[order.index(n)] for n in range(len(order))))


def rearranged(array: Array, shape: Sequence[Expr], inner: Callable[[Indices], Indices]) -> Array:
    return _derived(array, shape, set(range(len(shape))), inner)


def prefix(array: Array, length: Expr) -> Array:
    """The first cells of an array of rank 1, which has at least that many."""
    return rearranged(array, (length,), lambda indices: indices)
