"""`ks.List` and `ks.Dict` in a kernel. Each place that makes one has its own, which the call provides."""

import ast
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from kscript import ops, te
from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly
from kscript.errors import KernelError, Span
from kscript.ir import promotion
from kscript.ir.build import FALSE, TRUE, ZERO
from kscript.ir.containers import ContainerType
from kscript.ir.dtypes import BOOL, INT64, DType
from kscript.ir.nodes import Buffer, Call, Compare, Expr, For, If, Jump, Load, Store, Var
from kscript.ir.promotion import Value, literal
from kscript.ops.sizes import as_dim
from kscript.script.parser import assignments, expressions, loops, ranges, sequences
from kscript.script.parser.context import Context
from kscript.script.parser.values import Computed, Container, as_element_type, as_integer, as_number, describe, weak


def declare(context: Context, name: str, kind: str, declared: ContainerType | None, key: Hashable) -> Container:
    """A container's handle. Unless its type is `declared`, that follows from what the kernel stores in it."""
    known = declared or context.elements.type_of(key, kind)
    return Container(Buffer(name, INT64, (), container=known), None if declared else key)


def _type(context: Context, container: Container) -> ContainerType:
    assert container.buffer.container is not None
    known = container.buffer.container
    return known if container.inferred is None else context.elements.type_of(container.inferred, known.kind)


def new(context: Context, node: ast.expr, kind: str, declared: ContainerType | None = None) -> Container:
    name = context.parameter_names.fresh(context.target_names.get(node, ("items",))[0])
    container = declare(context, name, kind, declared or context.elements.annotated.get(node), context.key(node))
    if container.is_dict != (kind == "Dict"):
        raise KernelError(f"this makes a {kind.lower()}, but its annotation is {container.buffer.container}")
    context.made.append(container.buffer)
    if not context.unconditional:
        clear(context, node, container)
    return container


def read(container: Container, name: str, dtype: DType, *args: Expr, span: Span | None = None) -> Expr:
    return Call(name, (Load(container.buffer, (), span), *args), dtype)


def _change(context: Context, node: ast.expr, container: Container, name: str, *args: Expr) -> None:
    span = context.span(node)
    context.emit(Store(container.buffer, (), read(container, name, INT64, *args, span=span), span))


def _element(context: Context, node: ast.expr, container: Container, thing: object, is_key: bool = False) -> Expr:
    """A key or a value that is to be stored."""
    if isinstance(thing, tuple):
        hint = "Keep each part in a list of its own, or pack them into one integer, as in y * width + x."
        raise KernelError("lists and dicts hold numbers, but this is a tuple", hint=hint)
    value = as_number(thing)
    context.elements.note(container, value, is_key)
    known = _type(context, container)
    dtype = known.key if is_key and known.key else known.value
    return context.elements.convert(value, dtype, container.buffer.name, context.span(node))


def _place(context: Context, node: ast.expr, container: Container, thing: object) -> Expr:
    """An index, or a key to look for. An integer key is not narrowed, so that it cannot wrap onto another."""
    dtype = _type(context, container).key
    if dtype is None:
        return as_integer(thing, "a list's index")
    wanted = dtype if dtype.is_float or dtype.bits == 64 else INT64
    return context.elements.convert(as_number(thing), wanted, container.buffer.name, context.span(node))


def length(container: Container) -> Value:
    return weak(read(container, "length", INT64))


def get(context: Context, node: ast.expr, container: Container, place: object) -> Value:
    name, at = "dict_get" if container.is_dict else "list_get", _place(context, node, container, place)
    return Value(read(container, name, _type(context, container).value, at, span=context.span(node)))


def put(context: Context, node: ast.expr, container: Container, place: object, thing: object) -> None:
    at = (
        _element(context, node, container, place, True)
        if container.is_dict
        else _place(context, node, container, place)
    )
    name = "dict_set" if container.is_dict else "list_set"
    _change(context, node, container, name, at, _element(context, node, container, thing))


def delete(context: Context, node: ast.expr, container: Container, place: object) -> None:
    name = "dict_delete" if container.is_dict else "list_delete"
    _change(context, node, container, name, _place(context, node, container, place))


def contains(context: Context, node: ast.expr, container: Container, thing: object) -> Value:
    if container.is_dict:
        return weak(read(container, "dict_has", BOOL, _place(context, node, container, thing)))
    wanted, at = context.settle_number(as_number(thing), "wanted"), Var("i")
    found = context.new_scalar("found", BOOL)
    matches = promotion.compare("eq", get(context, node, container, weak(at)), wanted).expr
    context.emit(Store(found, (), FALSE))
    context.emit(For(at, ZERO, length(container).expr, (If(matches, (Store(found, (), TRUE), Jump("break"))),)))
    return weak(Load(found, ()))


def as_computed(context: Context, container: Container, span: Span) -> Computed:
    """A list's elements as an array."""
    if container.is_dict:
        hint = "Loop over it, or make a list of it, as in list(d.values())."
        raise KernelError(f"an array is needed here, but this is {describe(container)}", hint=hint)
    size, dtype = context.settle_number(length(container), "length", span).expr, _type(context, container).value

    def element(at: tuple[Poly, ...]) -> te.Formula:
        return te.Formula(Value(read(container, "list_get", dtype, *map(to_expr, at), span=span)))

    return Computed((size,), ops.Array((as_dim(to_poly(size)),), dtype, element), span)


def clear(context: Context, node: ast.expr, container: Container, /) -> None:
    _change(context, node, container, "dict_clear" if container.is_dict else "list_clear")


def append(context: Context, node: ast.expr, container: Container, thing: object, /) -> None:
    _change(context, node, container, "list_append", _element(context, node, container, thing))


def _insert(context: Context, node: ast.expr, container: Container, place: object, thing: object, /) -> None:
    at = _place(context, node, container, place)
    _change(context, node, container, "list_insert", at, _element(context, node, container, thing))


def extend(context: Context, node: ast.expr, container: Container, items: object, /) -> None:
    span = context.span(node)
    if container.is_dict:
        if not isinstance(items, Container) or not items.is_dict:
            raise KernelError(f"a dict takes its items from a dict, but this is {describe(items)}")
        loops.for_each(
            context, node, _part("items", context, node, items), lambda pair: put(context, node, container, *pair)
        )
    elif isinstance(items, tuple):
        for item in [context.settle(item, "item", span) for item in items]:
            append(context, node, container, item)
    else:  # A list that is added to itself must not chase its own end.
        items = as_computed(context, items, span) if isinstance(items, Container) and not items.is_dict else items
        if isinstance(items, Computed) and len(items.shape) == 1:
            formula = items.formula
            items = sequences.Items(items.shape[0], lambda position: formula[(to_poly(position),)].value)
        loops.for_each(context, node, items, partial(append, context, node, container))


def _copy(context: Context, node: ast.expr, container: Container, /) -> Container:
    known = _type(context, container)
    copy = new(context, node, known.kind, known)
    extend(context, node, copy, container)
    return copy


def _pop(
    context: Context, node: ast.expr, container: Container, place: object = None, default: object = None, /
) -> object:
    if (place is None and container.is_dict) or (default is not None and not container.is_dict):
        raise KernelError("a list's pop takes an index or nothing, and a dict's takes a key and perhaps a default")
    span = context.span(node)
    at, default = context.settle(place or literal(-1), "place", span), context.settle(default, "default", span)

    def take() -> object:
        value = context.settle(get(context, node, container, at), "popped", span)
        delete(context, node, container, at)
        return value

    return (
        take()
        if default is None
        else expressions.choose(context, contains(context, node, container, at), take, lambda: default)
    )


def _get(context: Context, node: ast.expr, container: Container, key: object, default: object = None, /) -> object:
    if default is None:
        raise KernelError("a kernel has no None, so get needs a default", hint="Write d.get(key, 0), or `key in d`.")
    fallback, dtype = as_number(default), _type(context, container).value
    if promotion.join([Value(Var("", dtype)), fallback]) == (dtype, False):
        at = _place(context, node, container, key)
        return Value(read(container, "dict_lookup", dtype, at, promotion.coerce(fallback, dtype)))
    key, fallback = context.settle(key, "key"), context.settle_number(fallback, "default")
    return promotion.select(contains(context, node, container, key), get(context, node, container, key), fallback)


def _set_default(context: Context, node: ast.expr, container: Container, key: object, default: object, /) -> object:
    key, default = context.settle(key, "key"), context.settle(default, "default")
    with context.nested() as storing:
        put(context, node, container, key, default)
    context.emit(If(promotion.logical_not(contains(context, node, container, key)).expr, tuple(storing)))
    return get(context, node, container, key)


def _part(part: str, _: Context, node: ast.expr, container: Container, /) -> Container:
    return Container(container.buffer, container.inferred, part)


def _at_place(name: str, context: Context, node: ast.expr, container: Container, place: object, /) -> Value:
    known = _type(context, container)
    dtype = {"dict_next": INT64, "dict_key": known.key or INT64, "dict_value": known.value}[name]
    return Value(read(container, name, dtype, as_integer(place, "a place")), weak=name == "dict_next")


def next_entry(context: Context, node: ast.expr, container: Container, cursor: Buffer) -> object:
    """Leave the loop if `cursor` has passed the dict's last entry. Otherwise give the next one, and move on."""
    place = context.settle_number(_at_place("dict_next", context, node, container, weak(Load(cursor, ()))), "place")
    context.emit(If(Compare("lt", place.expr, ZERO), (Jump("break"),)))
    context.emit(Store(cursor, (), promotion.binary("add", place, literal(1)).expr))
    key, value = (_at_place(name, context, node, container, place) for name in ("dict_key", "dict_value"))
    return {"values": value, "items": (key, value)}.get(container.part, key)


def construct(
    kind: str, declared: ContainerType | None, context: Context, node: ast.Call, items: object = None, /
) -> Container:
    container = new(context, node, kind, declared)
    if items is not None:
        extend(context, node, container, items)
    return container


def _empty_list(context: Context, node: ast.Call, item_type: object) -> Container:
    return new(context, node, "List", ContainerType(as_element_type(item_type)))


def _empty_dict(context: Context, node: ast.Call, key_type: object, value_type: object) -> Container:
    return new(context, node, "Dict", ContainerType(as_element_type(value_type), as_element_type(key_type)))


def comprehension(context: Context, node: ast.ListComp) -> Container:
    container, outer = new(context, node, "List"), dict(context.frame.scope)

    def run(clauses: Sequence[ast.comprehension | ast.expr]) -> None:
        if not clauses:
            append(context, node.elt, container, expressions.evaluate(context, node.elt))
        elif isinstance(clause := clauses[0], ast.comprehension):

            def with_item(item: object) -> None:
                assignments.assign(context, clause.target, item)
                run([*clause.ifs, *clauses[1:]])

            loops.for_each(context, clause.iter, ranges.as_items(context, clause.iter), with_item)
        else:
            test = expressions.condition(context, clause)
            with context.known.assuming(test.expr), context.nested() as then:
                run(clauses[1:])
            context.emit(If(test.expr, tuple(then)))

    run(node.generators)
    context.frame.scope = outer
    return container


def repeated(context: Context, node: ast.expr, items: object, count: object) -> Container:
    """`[0] * n`."""
    times = context.settle_number(weak(as_integer(count, "the number of repeats")), "repeats").expr
    container, values = new(context, node, "List"), context.settle(items, "item", context.span(node))
    loops.for_each(context, node, sequences.Items(times, weak), lambda _: extend(context, node, container, values))
    return container


def display(context: Context, node: ast.List | ast.Dict) -> Container:
    """`[1, 2]` or `{1: 2.0}`."""
    if isinstance(node, ast.List):
        items = tuple(expressions.evaluate_all(context, node.elts))
        extend(context, node, container := new(context, node, "List"), items)
        return container
    container = new(context, node, "Dict")
    for key, value in zip(node.keys, node.values, strict=True):
        if key is None:
            raise KernelError("a kernel cannot hold `**`", hint="Write d.update(other).")
        put(context, node, container, *expressions.evaluate_all(context, (key, value)))
    return container


CONSTRUCTORS: dict[str, Callable[..., object]] = {"empty_list": _empty_list, "empty": _empty_dict}
LIST_METHODS: dict[str, Callable[..., object]] = {
    **{"append": append, "extend": extend, "insert": _insert, "pop": _pop, "clear": clear, "copy": _copy},
}
DICT_METHODS: dict[str, Callable[..., object]] = {
    **{"get": _get, "setdefault": _set_default, "update": extend, "pop": _pop, "clear": clear, "copy": _copy},
    **{part: partial(_part, part) for part in ("keys", "values", "items")},
    **{"_next_place": partial(_at_place, "dict_next"), "_key_at": partial(_at_place, "dict_key")},
    "_value_at": partial(_at_place, "dict_value"),
}
