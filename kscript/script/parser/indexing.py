"""Subscripts: cells of arrays, items of tuples, and the shapes in annotations."""

import ast
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from kscript.errors import KernelError, Span
from kscript.ir import promotion
from kscript.ir.build import ZERO
from kscript.ir.dtypes import DType
from kscript.ir.indexing import from_end, is_data
from kscript.ir.limits import MAX_RANK
from kscript.ir.nodes import Checked, Compare, Const, Expr, Load, Select
from kscript.ir.promotion import Value, literal
from kscript.script.annotations import ElementType
from kscript.script.containers import Container as ContainerClass
from kscript.script.parser import array_calls, arrays, containers, expressions, views
from kscript.script.parser.context import Context, Region
from kscript.script.parser.values import (
    Array,
    ArrayType,
    Cell,
    Computed,
    Container,
    as_array,
    as_constant,
    as_integer,
    as_number,
    describe,
    weak,
)

_MAX_TABLE = 256


def _elements(node: ast.Subscript) -> list[ast.expr]:
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def as_size(thing: object) -> Expr:
    size = as_integer(thing, "a size")
    if isinstance(size, Const) and size.value < 0:
        raise KernelError(f"a size cannot be negative, but this is {size.value}")
    return size


def as_dimensions(shape: object) -> tuple[object, ...]:
    dimensions = shape if isinstance(shape, tuple) else (shape,)
    if len(dimensions) > MAX_RANK:
        raise KernelError(f"this array has {len(dimensions)} axes, and the limit is {MAX_RANK}")
    return dimensions


def array_type(shape: object, dtype: DType) -> ArrayType:
    return ArrayType(dtype, tuple(None if size is None else as_size(size) for size in as_dimensions(shape)))


def _annotation(context: Context, node: ast.Subscript, dtype: DType) -> ArrayType:
    sizes: list[object] = []
    for element in _elements(node):
        match element:
            case ast.Slice(None, None, None):
                sizes.append(None)
            case _:
                sizes += expressions.evaluate_all(context, [element])
    whole = len(sizes) == 1 and not isinstance(node.slice, ast.Tuple)
    return array_type(sizes[0] if whole else tuple(sizes), dtype)


def _parts(context: Context, node: ast.Subscript) -> tuple[list[object], list[Span]]:
    """What stands between the brackets, and where."""
    nodes = _elements(node)
    things = expressions.evaluate_all(context, nodes)
    if len(things) == 1 and isinstance(things[0], tuple) and not context.frame.source.is_list(node.slice):
        things = list(things[0])
    return things, list(map(context.span, nodes if len(nodes) == len(things) else [node] * len(things)))


def _is_chooser(things: Sequence[object]) -> bool:
    return len(things) == 1 and (arrays.is_array(things[0]) or isinstance(things[0], (tuple, Container)))


def _part_of(
    context: Context, array: Array, things: Sequence[object], spans: Sequence[Span], span: Span
) -> Array | Load:
    if len(things) != len(array.shape) or not all(isinstance(thing, Value) for thing in things):
        view = views.subview(context, array, things, spans)
        return view if view.shape else view.load((), span)
    indices = []
    for axis, (thing, where) in enumerate(zip(things, spans, strict=True)):
        try:
            indices.append(views.checked_index(context, array, axis, as_integer(thing, "an index"), where))
        except KernelError as error:
            error.spans = error.spans or (where,)
            raise
    return array.load(tuple(indices), span)


def row(array: Array, index: Expr, span: Span) -> Array | Value:
    """`array[index]`, where the index is known to be in range."""
    if len(array.shape) == 1:
        return Value(array.load((index,), span))
    partial = frozenset(axis - 1 for axis in array.partial)
    return replace(array, shape=array.shape[1:], partial=partial, locate=lambda rest: array.places((index, *rest)))


def target(context: Context, node: ast.Subscript) -> Cell | Array | tuple[Array | Container, object]:
    """What an assignment to `node` writes: a cell, a view, or else an owner and a key or a mask."""
    try:
        owner = expressions.evaluate(context, node.value)
        if isinstance(owner, Container):
            return owner, expressions.evaluate(context, node.slice)
        if isinstance(owner, tuple):
            raise KernelError("a tuple cannot be changed", hint="Make it with np.array(...) or ks.List(...).")
        context.check_writable(array := as_array(owner))
        things, spans = _parts(context, node)
        if _is_chooser(things):
            context.evaluated[context.frame.path, node] = array
            return array, things[0]
        part = context.evaluated[context.frame.path, node] = _part_of(context, array, things, spans, context.span(node))
        return Cell(part) if isinstance(part, Load) else part
    except KernelError as error:
        context.locate(error, node)
        raise


def cell(context: Context, node: ast.expr) -> Load:
    """The one element that `node` names."""
    place = target(context, node) if isinstance(node, ast.Subscript) else None
    if not isinstance(place, Cell):
        raise context.error("an element of an array is needed here, such as A[i, j]", node)
    return place.load


def look_up(context: Context, table: object, index: Expr, node: ast.expr) -> object:
    """An item of a tuple, at an index that is known only as the kernel runs."""
    if not isinstance(table, tuple) or not 0 < len(table) <= _MAX_TABLE:
        raise KernelError(
            f"only a tuple of 1 to {_MAX_TABLE} numbers can be indexed by a variable", hint="Pass it as an array."
        )
    if all(isinstance(item, tuple) and len(item) == len(table[0]) for item in table):
        return tuple(look_up(context, column, index, node) for column in zip(*table, strict=True))
    items, size = [as_number(item) for item in table], Const(len(table))
    dtype, is_weak = promotion.join(items)
    if not context.known.is_within(index, size):
        index = Checked(index, size, is_data(index), "a tuple", context.span(node))
    # The first comparison is evaluated whatever the index, so even a table of one item checks it.
    chosen = promotion.coerce(items[-1], dtype)
    for place in reversed(range(max(len(items) - 1, 1))):
        chosen = Select(Compare("eq", index, Const(place)), promotion.coerce(items[place], dtype), chosen)
    return Value(chosen, is_weak)


def _item(context: Context, items: tuple[object, ...], node: ast.Subscript) -> object:
    if isinstance(node.slice, ast.Slice):
        parts = (node.slice.lower, node.slice.upper, node.slice.step)
        bounds = [as_constant(expressions.evaluate(context, part), "a slice") if part else None for part in parts]
        if bounds[2] == 0:
            raise KernelError("a slice's step cannot be zero")
        return items[slice(*bounds)]
    settled, thing = context.in_order([lambda: items, partial(expressions.evaluate, context, node.slice)])
    assert isinstance(settled, tuple)
    index = as_integer(thing, "an index")
    if not isinstance(index, Const):
        return look_up(context, settled, index, node)
    if not -len(items) <= index.value < len(items):
        raise KernelError(f"index {index.value} is out of range: {ast.unparse(node.value)} has {len(items)} items")
    return settled[int(index.value)]


def subscript(context: Context, node: ast.Subscript) -> object:
    owner = expressions.evaluate(context, node.value)
    match owner:
        case Array() | Computed():
            array = as_array(context.settle(owner, "indexed"))
            things, spans = _parts(context, node)
            for axis, thing in enumerate(things):
                if _is_chooser([thing]) and things.count(slice(None)) == len(things) - 1:
                    return array_calls.pick(context, node, array, thing, axis)
            part = _part_of(context, array, things, spans, context.span(node))
            return Value(part) if isinstance(part, Load) else part
        case Container(part=""):
            if isinstance(key := expressions.evaluate(context, node.slice), slice):
                raise KernelError("in a kernel, a list cannot be sliced", hint="Slice np.array(items).")
            return containers.get(context, node, owner, key)
        case type() if issubclass(owner, ContainerClass):
            try:
                return owner.__class_getitem__(expressions.evaluate(context, node.slice))
            except TypeError as error:
                raise KernelError(str(error)) from None
        case ElementType():
            return _annotation(context, node, owner.element)
        case tuple():
            return _item(context, tuple(expressions.lift(context, item) for item in owner), node)
        case dict():
            key = expressions.evaluate(context, node.slice)
            key = key.constant if isinstance(key, Value) else key
            if not isinstance(key, (str, int)) or key not in owner:
                raise KernelError(f"this is not a constant key of {ast.unparse(node.value)}")
            return expressions.lift(context, owner[key])
    raise KernelError(
        f"only arrays, tuples, lists and dicts can be indexed, but {ast.unparse(node.value)} is {describe(owner)}"
    )


def _stretch(context: Context, node: ast.expr, size: Expr) -> tuple[Expr, Expr]:
    def bound(part: ast.expr) -> Expr:
        return from_end(as_integer(expressions.evaluate(context, part), "an index"), size)

    if not isinstance(node, ast.Slice):
        start = bound(node)
        return start, promotion.concrete(promotion.binary("add", weak(start), literal(1)))
    if node.step:
        raise context.error("a declared region has no step", node, hint="Declare the whole range.")
    return bound(node.lower) if node.lower else ZERO, bound(node.upper) if node.upper else size


def region(context: Context, node: ast.expr) -> Region:
    """`A[vi, 0:K]` in `ks.reads` or `ks.writes`. Axes that are left out are taken whole."""
    owner, elements = (node.value, _elements(node)) if isinstance(node, ast.Subscript) else (node, [])
    array = expressions.evaluate(context, owner)
    if not isinstance(array, Array) or array.locate or len(elements) > len(array.shape):
        raise context.error("a region is an array with at most one index or slice per axis, such as A[vi, 0:K]", node)
    given = [_stretch(context, element, size) for element, size in zip(elements, array.shape, strict=False)]
    return array.buffer, (*given, *((ZERO, size) for size in array.shape[len(given) :])), context.span(node)
