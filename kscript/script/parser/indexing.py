"""Subscripts: cells of arrays, items of tuples, and the shapes in annotations."""

import ast
from functools import partial

from kscript.errors import KernelError
from kscript.ir import promotion
from kscript.ir.build import ZERO
from kscript.ir.dtypes import DType
from kscript.ir.indexing import from_end, is_data, position
from kscript.ir.limits import MAX_RANK
from kscript.ir.nodes import Checked, Compare, Const, Expr, Select
from kscript.ir.promotion import Value, literal
from kscript.script.annotations import ElementType
from kscript.script.parser import expressions
from kscript.script.parser.context import Context, Region
from kscript.script.parser.values import Array, ArrayType, as_array, as_constant, as_integer, as_number, describe, weak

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


def _position(context: Context, array: Array, thing: object, node: ast.expr) -> Expr:
    """The index on the array's next axis. One that comes from data is checked as the kernel runs."""
    try:
        index = as_integer(thing, "an index")
    except KernelError as error:
        context.locate(error, node)
        raise
    return position(index, array.shape[0], f"axis {len(array.leading)} of {array.buffer.name}", context.span(node))


def _index(context: Context, array: Array, node: ast.Subscript) -> Array:
    nodes = [element for element in _elements(node) if not _is_ellipsis(element) or array.shape]
    things = expressions.evaluate_all(context, nodes)
    if len(things) == 1 and isinstance(things[0], tuple):
        things = list(things[0])
    if len(things) > len(array.shape):
        name, rank = array.buffer.name, len(array.buffer.shape)
        raise KernelError(
            f"{name} has rank {rank}, but here it gets {len(array.leading) + len(things)} indices",
            hint="" if rank else f"Its one cell is {name}[()].",
        )
    for axis, thing in enumerate(things):
        index = _position(context, array, thing, nodes[axis] if len(nodes) == len(things) else node)
        array = Array(array.buffer, (*array.leading, index))
    return array


def _is_ellipsis(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is ...


def cell(context: Context, node: ast.expr) -> Array:
    """The one element that `node` names."""
    try:
        if not isinstance(node, ast.Subscript):
            raise KernelError("an element of an array is needed here, such as A[i, j]")
        array = _index(context, as_array(expressions.evaluate(context, node.value)), node)
        if array.shape:
            raise KernelError(
                f"{array.buffer.name} has rank {len(array.buffer.shape)}, but gets {len(array.leading)} indices",
                hint="Index every axis, in loops: a kernel writes one element at a time.",
            )
        return array
    except KernelError as error:
        context.locate(error, node)
        raise


def _look_up(context: Context, table: tuple[object, ...], index: Expr, node: ast.Subscript) -> Value:
    """An item of a tuple of numbers, at an index that is known only as the kernel runs."""
    if not 0 < len(table) <= _MAX_TABLE:
        raise KernelError(
            f"only a tuple of 1 to {_MAX_TABLE} numbers can be indexed by a variable", hint="Pass it as an array."
        )
    items = [as_number(item) for item in table]
    dtype, is_weak = promotion.join(items)
    index = Checked(index, Const(len(table)), is_data(index), ast.unparse(node.value), context.span(node.slice))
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
        return _look_up(context, settled, index, node)
    if not -len(items) <= index.value < len(items):
        raise KernelError(f"index {index.value} is out of range: {ast.unparse(node.value)} has {len(items)} items")
    return settled[int(index.value)]


def subscript(context: Context, node: ast.Subscript) -> object:
    owner = expressions.evaluate(context, node.value)
    match owner:
        case Array():
            part = _index(context, owner, node)
            return part if part.shape else Value(part.load(context.span(node)))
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
    raise KernelError(f"only arrays and tuples can be indexed, but {ast.unparse(node.value)} is {describe(owner)}")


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
    if not isinstance(array, Array) or array.leading or len(elements) > len(array.shape):
        raise context.error("a region is an array with at most one index or slice per axis, such as A[vi, 0:K]", node)
    given = [_stretch(context, element, size) for element, size in zip(elements, array.shape, strict=False)]
    return array.buffer, (*given, *((ZERO, size) for size in array.shape[len(given) :])), context.span(node)
