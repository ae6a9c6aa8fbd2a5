"""Arrays that a kernel makes for itself."""

import ast
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import get_args

import numpy as np

from kscript.errors import KernelError, Span
from kscript.ir import promotion
from kscript.ir.build import ZERO
from kscript.ir.dtypes import FLOAT64, DType
from kscript.ir.nodes import Allocate, Buffer, Const, Expr, For, Load, Scope, Stmt, Store, Var
from kscript.ir.promotion import Value, literal
from kscript.ir.traverse import subexpressions
from kscript.script import functions
from kscript.script.parser import indexing
from kscript.script.parser.context import Context
from kscript.script.parser.values import (
    Array,
    Computed,
    as_array,
    as_constant,
    as_element_type,
    as_number,
    as_text,
    weak,
    whole,
)


def _size(context: Context, thing: object, name: str, span: Span) -> Expr:
    """A size that comes from data is read once, into a cell that then stays as it is."""
    size = indexing.as_size(thing)
    cells = [expr for expr in subexpressions(size) if isinstance(expr, Load)]
    if cells and all(cell.buffer.scope == "local" and cell.buffer not in context.scalars for cell in cells):
        context.sizing.update(cell.buffer for cell in cells)
        return size
    return context.settle_number(weak(size), f"{name}_size", span).expr


def declare(context: Context, buffer: Buffer) -> None:
    if context.unconditional and not context.reads_memory(*buffer.shape):
        context.temporaries.append(buffer)
    else:
        context.emit(Allocate(buffer, ()))  # `placement` gives it its body


def _buffer(context: Context, node: ast.expr, shape: object, dtype: object) -> Buffer:
    name, span = context.target_names.get(node, ("temporary",))[0], context.span(node)
    sizes = tuple(_size(context, size, name, span) for size in indexing.as_dimensions(shape))
    return Buffer(name, as_element_type(dtype), sizes)


def new(context: Context, node: ast.expr, shape: object, dtype: object) -> Array:
    declare(context, buffer := _buffer(context, node, shape, dtype))
    return whole(buffer)


def _entries(items: object) -> dict[tuple[int, ...], Value]:
    if not isinstance(items, tuple):
        return {(): as_number(items)}
    return {(n, *place): value for n, item in enumerate(items) for place, value in _entries(item).items()}


def from_numbers(context: Context, items: tuple[object, ...], dtype: DType | None, name: str, span: Span) -> Array:
    """`np.array` of numbers in nested tuples."""
    entries = _entries(items)
    shape = tuple(n + 1 for n in max(entries, default=(-1,)))
    if list(entries) != list(np.ndindex(shape)):
        raise KernelError("the rows of an array must all have one length")
    dtype = dtype or reduce(promotion.promote, [value.dtype for value in entries.values()] or [FLOAT64])
    declare(context, buffer := Buffer(name, dtype, tuple(map(Const, shape))))
    for place, value in entries.items():
        context.emit(Store(buffer, tuple(map(Const, place)), promotion.coerce(value, dtype), span))
    return whole(buffer)


def _alignment(entry: object, rank: int) -> tuple[int, int, int]:
    if not isinstance(entry, tuple) or len(entry) != 3:
        raise KernelError("align takes a tuple of (axis, factor, offset) triples")
    axis, factor, offset = (as_constant(part, "an alignment") for part in entry)
    if not (0 <= axis < rank and 0 <= offset < factor):
        raise KernelError(f"an alignment needs an axis below {rank}, and an offset below its factor")
    return axis, factor, offset


def _alloc_buffer(
    context: Context,
    node: ast.Call,
    shape: object,
    dtype: object = "float32",
    scope: object = "global",
    align: object = (),
) -> Array:
    scopes: dict[str, Scope] = {name: name for name in get_args(Scope)}
    if as_text(scope, "a scope") not in scopes:
        raise KernelError(f"{scope!r} is not a scope; the scopes are {', '.join(map(repr, scopes))}")
    buffer = _buffer(context, node, shape, dtype)
    entries = align if isinstance(align, tuple) else (align,)
    alignments = tuple(_alignment(entry, len(buffer.shape)) for entry in entries)
    buffer = replace(buffer, scope=scopes[str(scope)], alignments=alignments)
    declare(context, buffer)
    return whole(buffer)


def _filled(context: Context, node: ast.Call, buffer: Buffer, fill: Value | None) -> Array:
    span = context.span(node)
    value = fill and promotion.coerce(context.settle_number(fill, f"{buffer.name}_fill", span), buffer.dtype)
    declare(context, buffer)
    if value:
        indices = tuple(Var(f"i{axis}") for axis in range(len(buffer.shape)))
        stmt: Stmt = Store(buffer, indices, value, span)
        for index, size in zip(reversed(indices), reversed(buffer.shape), strict=True):
            stmt = For(index, ZERO, size, (stmt,), span=span)
        context.emit(stmt)
    return whole(buffer)


def _new(
    fill: Value | None, context: Context, node: ast.Call, /, shape: object, dtype: object = None, order: object = None
) -> Array:
    """No kernel can tell the `order` of an array's cells, and a result is always in C's."""
    return _filled(context, node, _buffer(context, node, shape, dtype or FLOAT64), fill)


def _like(
    fill: Value | None, context: Context, node: ast.Call, model: object, /, dtype: object = None, shape: object = None
) -> Array:
    array = model if isinstance(model, Computed) else as_array(model)
    shape = tuple(map(weak, array.shape)) if shape is None else shape
    return _new(fill, context, node, shape, dtype or array.dtype)


def _full(context: Context, node: ast.Call, shape: object, fill_value: object, dtype: object = None) -> Array:
    fill = as_number(fill_value)
    return _new(fill, context, node, shape, dtype or fill.dtype)


def _full_like(
    context: Context, node: ast.Call, model: object, /, fill_value: object, dtype: object = None, shape: object = None
) -> Array:
    return _like(as_number(fill_value), context, node, model, dtype, shape)


HANDLERS: dict[object, Callable[..., object]] = {
    functions.alloc_buffer: _alloc_buffer,
    np.empty: partial(_new, None),
    np.zeros: partial(_new, literal(0)),
    np.ones: partial(_new, literal(1)),
    np.full: _full,
    np.empty_like: partial(_like, None),
    np.zeros_like: partial(_like, literal(0)),
    np.ones_like: partial(_like, literal(1)),
    np.full_like: _full_like,
}
