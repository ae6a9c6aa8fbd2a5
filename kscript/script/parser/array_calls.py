"""numpy's functions and methods on whole arrays, and indexing by arrays."""

import ast
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from kscript import ops
from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly, ceil_div, maximum
from kscript.errors import KernelError
from kscript.ir import promotion
from kscript.ir.build import ZERO
from kscript.ir.dtypes import BOOL, INT64
from kscript.ir.limits import MAX_INDEX_SCALAR
from kscript.ir.nodes import Binary, Cast, Checked, Load, Store, Var
from kscript.ir.promotion import Value, literal
from kscript.ops.reductions import total_type
from kscript.ops.sizes import Judge, as_dim, as_poly, judged_by, volume
from kscript.script import routines
from kscript.script.parser import arrays, indexing, library, loops, temporaries, views
from kscript.script.parser.arrays import as_operand, checked, computed, elementwise, evaluated
from kscript.script.parser.context import Context
from kscript.script.parser.sequences import Items
from kscript.script.parser.values import (
    Array,
    Computed,
    Container,
    Indices,
    as_array,
    as_constant,
    as_element_type,
    as_integer,
    as_number,
    weak,
)
from kscript.te.loops import nest

_FIRST = literal(0)
_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def _axis_of(rank: int, axis: object) -> int:
    if not -rank <= (along := as_constant(axis, "an axis")) < rank:
        raise KernelError(f"an array of rank {rank} has no axis {along}")
    return along % rank


def _axes(axis: object) -> int | tuple[int, ...] | None:
    if isinstance(axis, tuple):
        return tuple(as_constant(each, "an axis") for each in axis)
    return None if axis is None else as_constant(axis, "an axis")


def _reduce(
    operator: ops.Operator,
    context: Context,
    node: ast.Call,
    a: object,
    /,
    axis: object = None,
    *,
    keepdims: object = None,
    dtype: object = None,
) -> Array | Value:
    span, keeps = context.span(node), keepdims is not None and bool(as_constant(keepdims, "keepdims"))
    typed = {} if dtype is None else {"dtype": as_element_type(dtype)}
    result = checked(context, span, operator, as_operand(context, a, span), axis=_axes(axis), keepdims=keeps, **typed)
    return evaluated(context, result, node)


def _shape(context: Context, node: ast.expr, a: object, /) -> tuple[Value, ...]:
    span = context.span(node)
    return tuple(
        map(weak, (a if isinstance(a, (Array, Computed)) else computed(as_operand(context, a, span), span)).shape)
    )


def _rank(context: Context, node: ast.expr, a: object, /) -> Value:
    return literal(len(_shape(context, node, a)))


def _size(context: Context, node: ast.expr, a: object, /) -> Value:
    return reduce(partial(promotion.binary, "mul"), _shape(context, node, a) or [literal(1)])


def _variance(
    context: Context, node: ast.Call, a: object, /, axis: object = None, *, ddof: object = None, keepdims: object = None
) -> object:
    mean = _reduce(ops.mean, context, node, a, axis, keepdims=literal(True))
    squares = elementwise(context, "square", node, elementwise(context, "subtract", node, a, mean))
    variance = _reduce(ops.mean, context, node, squares, axis, keepdims=keepdims)
    if ddof is None:
        return variance
    count = promotion.binary("floordiv", _size(context, node, a), _size(context, node, variance))
    freedom = promotion.binary("max", promotion.binary("sub", count, weak(as_integer(ddof, "ddof"))), literal(0))
    return elementwise(context, "multiply", node, variance, promotion.binary("div", count, freedom))


def _deviation(
    context: Context, node: ast.Call, a: object, /, axis: object = None, *, ddof: object = None, keepdims: object = None
) -> object:
    return elementwise(context, "sqrt", node, _variance(context, node, a, axis, ddof=ddof, keepdims=keepdims))


def _running(op: str, context: Context, node: ast.Call, a: object, /, axis: object = None) -> Array | Value:
    span = context.span(node)
    terms = as_operand(context, rows := flat(context, node, a) if axis is None else a, span)
    along = _axis_of(terms.ndim, _FIRST if axis is None else axis)
    if along == terms.ndim - 1:
        totals = temporaries.new(context, node, _shape(context, node, rows), total_type(terms.dtype))
        library.run(routines.numeric.accumulate_rows, context, node, _as_array(context, node, rows), totals, op)
        return totals
    wide = ops.astype(terms, dtype=total_type(terms.dtype))
    return evaluated(context, ops.accumulate(wide, axis=along, op=op), node)


def matmul(context: Context, node: ast.expr, left: object, right: object, /) -> Array | Value:
    span, sides = context.span(node), [left, right]
    if isinstance(node, ast.BinOp) and not any(map(arrays.is_array, sides)):
        raise KernelError("`@` takes arrays")
    if any(isinstance(side, (Array, Computed)) and len(side.shape) > 1 for side in sides):  # read many times
        sides = [context.settle(side, "factor", span) for side in sides]
    return evaluated(context, checked(context, span, ops.matmul, *(as_operand(context, x, span) for x in sides)), node)


def _dot(context: Context, node: ast.Call, left: object, right: object, /) -> Array | Value:
    if isinstance(right, (Array, Computed)) and len(right.shape) > 2:
        raise KernelError("in a kernel, np.dot takes vectors and matrices", hint="Write `a @ b`.")
    return matmul(context, node, left, right)


def converted(context: Context, node: ast.expr, a: object, /, dtype: object = None) -> Computed | Array:
    """A copy, which is made only when it is stored."""
    span, kind = context.span(node), None if dtype is None else as_element_type(dtype)
    if isinstance(a, tuple):
        return temporaries.from_numbers(context, a, kind, context.target_names.get(node, ("items",))[0], span)
    source = as_operand(context, a, span)
    copy = computed(ops.astype(source, dtype=kind or source.dtype), span)
    return replace(copy, of_list=a) if isinstance(a, Container) and kind in (None, source.dtype) else copy


def _copy(context: Context, node: ast.Call, a: object, /) -> object:
    return converted(context, node, a)


def _astype(context: Context, node: ast.Call, a: object, /, dtype: object) -> object:
    return converted(context, node, a, as_element_type(dtype))


def _as_array(context: Context, node: ast.Call, a: object, /, dtype: object = None) -> object:
    unchanged = isinstance(a, Array) and (dtype is None or as_element_type(dtype) is a.dtype)
    return a if unchanged else converted(context, node, a, dtype)


def _contiguous(context: Context, node: ast.Call, a: object, /, dtype: object = None) -> object:
    """Whether numpy copies depends on the layout, so the result is not to be written."""
    result = _as_array(context, node, a, dtype)
    return replace(result, writable=False) if isinstance(result, Array) else result


def _fill(context: Context, node: ast.Call, a: object, value: object, /) -> None:
    arrays.assign(context, as_array(a), as_number(value), context.span(node))


def transpose(context: Context, node: ast.expr, a: object, /, *axes: object) -> Array | Computed:
    span, order = context.span(node), _axes(axes[0] if len(axes) == 1 else axes or None)
    result = checked(context, span, ops.transpose, as_operand(context, a, span), axes=order)
    if not isinstance(a, Array):
        return computed(result, span)
    rank = len(a.shape)
    return views.transposed(a, range(rank)[::-1] if order is None else [int(n) % rank for n in np.atleast_1d(order)])


def _swap_axes(context: Context, node: ast.Call, a: object, /, axis1: object, axis2: object) -> Array | Computed:
    order = list(range(len(_shape(context, node, a))))
    first, second = (_axis_of(len(order), axis) for axis in (axis1, axis2))
    order[first], order[second] = second, first
    return transpose(context, node, a, tuple(map(literal, order)))


def _expand_dims(context: Context, node: ast.Call, a: object, /, axis: object) -> Array:
    array = as_array(context.settle(a, "expanded"))
    index = [*[slice(None)] * _axis_of(len(array.shape) + 1, axis), None]
    return views.subview(context, array, index, [context.span(node)] * len(index))


def _pad(
    context: Context,
    node: ast.Call,
    a: object,
    /,
    pad_width: object,
    mode: object = "constant",
    *,
    constant_values: object = _FIRST,
) -> Array | Value:
    def pair(widths: object) -> tuple[int, int]:
        given = [as_constant(width, "a width") for width in (widths if isinstance(widths, tuple) else [widths])]
        if len(given) not in (1, 2) or not all(0 <= width <= MAX_INDEX_SCALAR for width in given):
            raise KernelError("np.pad takes one width or two for each axis, from 0 to 2**47")
        return given[0], given[-1]

    span = context.span(node)
    source = as_operand(context, a, span)
    if mode not in _PAD_MODES:
        raise KernelError(f"in a kernel, the modes of np.pad are {', '.join(_PAD_MODES)}")
    by_axis = (
        pad_width
        if isinstance(pad_width, tuple) and any(isinstance(each, tuple) for each in pad_width)
        else (pad_width,)
    )
    widths = list(map(pair, by_axis)) * (source.ndim if len(by_axis) == 1 else 1)
    if len(widths) != source.ndim:
        raise KernelError(f"np.pad gets widths for {len(widths)} axes, but the array has {source.ndim}")
    fill = as_operand(context, promotion.cast(as_number(constant_values), source.dtype), span)
    unaided = judged_by(Judge())(ops.pad)  # It asks whether the padding is short, and either answer is allowed.
    return evaluated(context, checked(context, span, unaided, source, fill, widths=widths, mode=mode), node)


def _reshape(context: Context, node: ast.expr, a: object, /, *shape: object) -> Array | Computed:
    span, source = context.span(node), as_operand(context, a, context.span(node))
    if not shape:
        raise KernelError("reshape needs the new shape")
    given = indexing.as_dimensions(shape[0] if len(shape) == 1 else shape)
    sizes = [to_poly(context.settle_number(weak(as_integer(size, "a size")), "size", span).expr) for size in given]
    if sizes.count(Poly.of(-1)) == 1:
        others = volume(as_dim(size) for size in sizes if size != -1)
        sizes[sizes.index(Poly.of(-1))] = as_poly(volume(source.shape)) // as_poly(others)
    new_shape = [indexing.as_size(weak(to_expr(size))) for size in sizes]
    if not isinstance(a, Array):
        return computed(checked(context, span, ops.reshape, source, shape=arrays.dimensions(new_shape)), span)
    # The operator is applied to an array whose elements show their own indices.
    plain = replace(a, locate=None, buffer=replace(a.buffer, shape=a.shape))
    moved = checked(context, span, ops.reshape, as_operand(context, plain, span), shape=arrays.dimensions(new_shape))

    def inner(indices: Indices) -> Indices:
        cell = moved[map(to_poly, indices)].value.expr
        assert isinstance(cell, Load)
        return cell.indices

    is_dense = a.locate is None and a.buffer not in context.parameters
    return replace(views.rearranged(a, new_shape, inner), writable=a.writable and is_dense)


def flat(context: Context, node: ast.expr, a: object, /) -> object:
    return a if isinstance(a, (Array, Computed)) and len(a.shape) == 1 else _reshape(context, node, a, literal(-1))


def _flatten(context: Context, node: ast.Call, a: object, /) -> object:
    return converted(context, node, flat(context, node, a))


def _arange(context: Context, node: ast.Call, /, *bounds: object, dtype: object = None) -> Computed:
    if not 1 <= len(bounds) <= 3:
        raise KernelError("np.arange takes a stop, or a start, a stop and perhaps a step")
    span, step = context.span(node), as_constant(bounds[2], "the step of np.arange") if bounds[2:] else 1
    if not step:
        raise KernelError("the step of np.arange cannot be zero")
    given = [context.settle_number(weak(as_integer(x, "a bound of np.arange")), "bound", span).expr for x in bounds[:2]]
    start, stop = map(to_poly, [ZERO, *given][-2:])
    length = context.known.simple(maximum(ceil_div((stop - start) * (1 if step > 0 else -1), abs(step)), Poly.of(0)))
    count = ops.arange(length=as_dim(to_poly(length)))
    values = ops.Array(count.shape, INT64, lambda at: count[(at[0] * step + start,)])
    return computed(ops.astype(values, dtype=INT64 if dtype is None else as_element_type(dtype)), span)


def _concatenate(context: Context, node: ast.Call, parts: object, /, axis: object = _FIRST) -> Array | Value:
    if not isinstance(parts, tuple) or not parts:
        raise KernelError("np.concatenate takes a tuple of arrays")
    span = context.span(node)
    operands = [as_operand(context, flat(context, node, part) if axis is None else part, span) for part in parts]
    dtype = reduce(promotion.promote, [operand.dtype for operand in operands])
    along = 0 if axis is None else _axis_of(operands[0].ndim, axis)
    typed = (ops.astype(operand, dtype=dtype) for operand in operands)
    return evaluated(context, checked(context, span, ops.concatenate, *typed, axis=along), node)


def _count_nonzero(context: Context, node: ast.Call, a: object, /, axis: object = None) -> Array | Value:
    return _reduce(ops.sum, context, node, converted(context, node, a, BOOL), axis)


def pick(context: Context, node: ast.expr, a: object, chooser: object, axis: int = 0) -> Array | Computed:
    """`a[indices]` along an axis, or `a[mask]`, whose length only the data can tell."""
    span = context.span(node)
    source, chosen = as_operand(context, a, span), as_operand(context, chooser, span)
    if axis >= source.ndim:
        raise KernelError(f"an array of rank {source.ndim} has no axis {axis} to index")
    if chosen.dtype is not BOOL:
        promotion.index(Value(Var("", chosen.dtype)), "an index")
        return computed(checked(context, span, ops.take, source, chosen, axis=axis), span)
    if chosen.ndim == 1 < source.ndim:
        places = computed(ops.arange(length=source.shape[axis]), span)
        return pick(context, node, a, pick(context, node, places, chooser), axis)
    if chosen.ndim != source.ndim or axis:
        raise KernelError("in a kernel, a mask is a vector, or has the shape of the array that it picks from")
    chosen = checked(context, span, ops.broadcast_to, chosen, shape=source.shape)
    room = temporaries.new(context, node, weak(to_expr(as_poly(volume(source.shape)))), source.dtype)
    count = Load(context.new_scalar("count", INT64, assigned_once=True), ())
    indices = [Var(f"i{axis}") for axis in range(source.ndim)]
    at, place = list(map(Poly.of, indices)), Checked(count, room.shape[0], False, room.label, span)
    # Without a branch: every cell is written after those kept so far, and counts only if it is chosen.
    keep = (
        Store(room.buffer, (place,), source[at].value.expr, span),
        Store(count.buffer, (), Binary("add", count, Cast(INT64, chosen[at].value.expr))),
    )
    context.emit(Store(count.buffer, (), ZERO, span))
    context.emit(*nest(indices, computed(source, span).shape, keep))
    return views.prefix(room, count)


def _scatter(context: Context, node: ast.expr, target: Array, chosen: ops.Array, thing: object) -> None:
    """`target[chosen] = thing`, in order, with both read before anything is written."""
    span = context.span(node)
    places = arrays.stored(context, chosen, "places", span)
    shape = arrays.dimensions((places.shape[0], *target.shape[1:]))
    given = as_operand(context, promotion.cast(thing, target.dtype) if isinstance(thing, Value) else thing, span)
    values = arrays.stored(context, checked(context, span, ops.broadcast_to, given, shape=shape), "values", span)

    def write(position: Value) -> None:
        place, value = (indexing.row(array, position.expr, span) for array in (places, values))
        arrays.assign(context, views.subview(context, target, [place], [span]), value, span)

    loops.for_each(context, node, Items(places.shape[0], weak), write)


def is_mask_of(array: object, mask: object) -> bool:
    is_mask = isinstance(mask, (Array, Computed)) and mask.dtype is BOOL
    return is_mask and len(getattr(mask, "shape", ())) == len(getattr(array, "shape", ())) > 0


def assign_masked(context: Context, node: ast.expr, target: Array, mask: object, values: object) -> None:
    """`values` is a number, or has one for every cell of `target`."""
    cast = converted(context, node, values, target.dtype)
    arrays.assign(context, target, elementwise(context, "where", node, mask, cast, target), context.span(node))


def assign_where(context: Context, node: ast.expr, target: Array, chooser: object, thing: object) -> None:
    if is_mask_of(target, chooser) and not arrays.is_array(thing):
        assign_masked(context, node, target, chooser, promotion.cast(as_number(thing), target.dtype))
        return
    chosen = as_operand(context, chooser, context.span(node))
    if chosen.ndim != 1 or not target.shape:
        problem = "to be assigned to, an array index must be a vector, or a mask of the same shape given one number"
        raise KernelError(problem, hint="Write a loop.")
    if chosen.dtype is BOOL:
        places = computed(ops.arange(length=arrays.dimensions(target.shape)[0]), context.span(node))
        chosen = as_operand(context, pick(context, node, places, chooser), context.span(node))
    _scatter(context, node, target, chosen, thing)


_REDUCTIONS = (ops.sum, ops.prod, ops.mean, ops.min, ops.max, ops.argmin, ops.argmax, ops.any, ops.all)

METHODS: dict[str, Callable[..., object]] = {
    **{operator.name: partial(_reduce, operator) for operator in _REDUCTIONS},
    **{"var": _variance, "std": _deviation, "cumsum": partial(_running, "add"), "cumprod": partial(_running, "mul")},
    **{"dot": _dot, "astype": _astype, "copy": _copy, "fill": _fill},
    **{"transpose": transpose, "reshape": _reshape, "ravel": flat, "flatten": _flatten},
    "swapaxes": _swap_axes,
}
ATTRIBUTES: dict[str, Callable[..., object]] = {
    **{"shape": _shape, "ndim": _rank, "size": _size, "T": transpose, "flat": flat}
}

HANDLERS: dict[object, Callable[..., object]] = {
    **{vars(np)[name]: handler for name, handler in METHODS.items() if name in vars(np)},
    **{np.amin: METHODS["min"], np.amax: METHODS["max"]},
    **{np.array: converted, np.asarray: _as_array, np.matmul: matmul, np.arange: _arange},
    **{vars(np)[name]: ATTRIBUTES[name] for name in ("shape", "ndim", "size")},
    np.ascontiguousarray: _contiguous,
    **{np.count_nonzero: _count_nonzero, np.concatenate: _concatenate, np.expand_dims: _expand_dims, np.pad: _pad},
}
