"""What a for loop can run over besides ranges: arrays, tuples, lists, dicts, and zip, enumerate and reversed."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from kscript.errors import KernelError
from kscript.ir import promotion
from kscript.ir.build import ZERO
from kscript.ir.dtypes import INT64
from kscript.ir.nodes import Assert, Compare, Const, Expr, If, Jump, Store
from kscript.ir.promotion import Value, literal
from kscript.script.parser import arrays, containers, indexing
from kscript.script.parser.context import Context
from kscript.script.parser.values import Array, Computed, Container, as_constant, as_integer, describe, weak


@dataclass(frozen=True, slots=True)
class Items:
    """`item` gives the one at a position below `length`. Items that `may_stop` emit a break when they run out."""

    length: Expr | None
    item: Callable[[Expr], object]
    may_stop: bool = False


def _of_list(context: Context, node: ast.expr, container: Container) -> Items:
    def item(position: Expr) -> object:
        context.emit(If(Compare("ge", position, containers.length(container).expr), (Jump("break"),)))
        return containers.get(context, node, container, weak(position))

    return Items(None, item, may_stop=True)


def _of_dict(context: Context, node: ast.expr, container: Container) -> Items:
    size, cursor = context.settle_number(containers.length(container), "size"), context.new_scalar("cursor", INT64)
    context.emit(Store(cursor, (), ZERO))

    def item(_: Expr) -> object:
        unchanged = Compare("eq", containers.length(container).expr, size.expr)
        context.emit(Assert(unchanged, "dictionary changed size during iteration", "runtime", span=context.span(node)))
        return containers.next_entry(context, node, container, cursor)

    return Items(None, item, may_stop=True)


def items_of(context: Context, node: ast.expr, thing: object) -> Items:
    span = context.span(node)
    match thing:
        case Items():
            return thing
        case Container():
            context.iterated.add(thing.buffer)
            return (_of_dict if thing.is_dict else _of_list)(context, node, thing)
        case tuple() if thing:
            table = context.settle(thing, "item", span)
            return Items(Const(len(thing)), lambda position: indexing.look_up(context, table, position, node))
        case Array() | Computed() if thing.shape:
            array = context.settle(thing, "items", span)
            assert isinstance(array, Array)
            context.iterated.add(array.buffer)
            return Items(arrays.trip_count(array.shape[0]), lambda position: indexing.row(array, position, span))
    raise KernelError(
        f"a for loop cannot run over {describe(thing)}",
        hint="It runs over range, ks.grid, an array, a tuple, a list or a dict, also in enumerate, zip or reversed.",
    )


def _enumerate(context: Context, node: ast.Call, iterable: object, start: object = None) -> Items:
    inner = items_of(context, node, iterable)
    first = None if start is None else context.settle_number(weak(as_integer(start, "a start")), "start")

    def item(position: Expr) -> object:
        return weak(position) if first is None else promotion.binary("add", first, weak(position)), inner.item(position)

    return Items(inner.length, item, inner.may_stop)


def _zip(context: Context, node: ast.Call, first: object, /, *others: object, strict: object = None) -> Items:
    parts = [items_of(context, node, thing) for thing in (first, *others)]
    lengths = [weak(part.length) for part in parts if part.length is not None]
    if strict is not None and as_constant(strict, "strict"):
        if len(lengths) < len(parts):
            raise KernelError("in a kernel, zip is strict only on arrays, tuples and ranges")
        counts = [promotion.binary("max", length, literal(0)).expr for length in lengths]
        for count in counts[1:]:
            message = "the arguments of zip differ in length"
            context.require(Assert(Compare("eq", count, counts[0]), message, "value", span=context.span(node)))
        del lengths[1:]
    distinct = {length.expr: length for length in lengths}.values()
    shortest: Value | None = reduce(lambda a, b: promotion.binary("min", a, b), distinct) if lengths else None
    return Items(
        shortest.expr if shortest else None,
        lambda position: tuple(part.item(position) for part in parts),
        any(part.may_stop for part in parts),
    )


def _reversed(context: Context, node: ast.Call, sequence: object, /) -> Items:
    if isinstance(sequence, Container) and not sequence.is_dict:
        container = sequence
        context.iterated.add(container.buffer)
        inner = Items(containers.length(container).expr, lambda at: containers.get(context, node, container, weak(at)))
    else:
        inner = items_of(context, node, sequence)
    if inner.length is None or inner.may_stop:
        raise KernelError("in a kernel, reversed takes a range, an array, a tuple or a list")
    length = context.settle_number(weak(inner.length), "length")
    last = promotion.binary("sub", length, literal(1))
    return Items(length.expr, lambda position: inner.item(promotion.binary("sub", last, weak(position)).expr))


COMBINATORS: dict[int, Callable[..., Items]] = {id(enumerate): _enumerate, id(zip): _zip, id(reversed): _reversed}
