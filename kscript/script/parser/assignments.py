"""Assignments to names, cells and tuples of them."""

import ast
from functools import partial

from kscript.ir import promotion
from kscript.ir.equality import equal
from kscript.ir.nodes import Assert, Compare, Const, Load, Reduce, Store
from kscript.ir.promotion import Value
from kscript.ir.traverse import subexpressions
from kscript.script import functions
from kscript.script.containers import is_container_class
from kscript.script.parser import (
    array_calls,
    arrays,
    calls,
    containers,
    expressions,
    indexing,
    rebinding,
    refusals,
    sums,
)
from kscript.script.parser.context import Context
from kscript.script.parser.flow import Definition
from kscript.script.parser.values import (
    Array,
    ArrayType,
    Cell,
    Container,
    as_array,
    as_number,
    as_scalar_type,
    describe,
)


def _store(context: Context, place: object, thing: object, target: ast.expr) -> None:
    match place:
        case Cell(cell):
            value = promotion.coerce(as_number(thing), cell.dtype)
            context.emit(Store(cell.buffer, cell.indices, value, context.span(target)))
        case Array():
            arrays.assign(context, place, thing, context.span(target))
        case (Container() as container, key):
            containers.put(context, target, container, key, thing)
        case (Array() as array, mask):
            array_calls.assign_where(context, target, array, mask, thing)


def _assign_name(context: Context, target: ast.Name, thing: object) -> None:
    before = context.frame.scope.get(target.id)
    array = before.value if isinstance(before, Definition) and isinstance(thing, Value) else None
    if isinstance(array, Array) and array.buffer in context.parameters and not array.locate:
        cell = "[i]" if array.shape else "[()]"
        hint = f"To write into the array, assign to an element: {target.id}{cell} = ..."
        raise context.error(f"this makes {target.id} a number, and leaves the array as it is", target, hint)
    context.define(target.id, target, thing)


def _may_change(context: Context, targets: list[ast.expr], thing: object) -> bool:
    """Whether assigning to `targets` could change what `thing` evaluates to."""
    if not isinstance(thing, Value) or not all(isinstance(target, ast.Name) for target in targets):
        return bool(targets)
    slots = (context.plan.slots.get(context.key(target, ast.unparse(target))) for target in targets)
    written = {slot.buffer for slot in slots if slot}
    return any(isinstance(expr, Load) and expr.buffer in written for expr in subexpressions(thing.expr))


def _rows(context: Context, target: ast.Tuple | ast.List, array: Array) -> tuple[object, ...]:
    count, span = len(target.elts), context.span(target)
    if isinstance(length := array.shape[0], Const):
        context.spend(count := int(length.value))
    else:
        message = f"{count} targets need {count} values to unpack"
        context.require_of_shapes(Assert(Compare("eq", length, Const(count)), message, "value", span=span))
    return tuple(indexing.row(array, Const(position), span) for position in range(count))


def _unpack(context: Context, target: ast.Tuple | ast.List, thing: object) -> None:
    if starred := [element for element in target.elts if isinstance(element, ast.Starred)]:
        raise refusals.unsupported(starred[0])
    if arrays.is_array(thing):
        thing = _rows(context, target, as_array(context.settle(thing, "unpacked")))
    if not isinstance(thing, tuple):
        raise context.error(f"only a tuple or an array can be unpacked, but this gets {describe(thing)}", target)
    if len(thing) != len(target.elts):
        raise context.error(f"{len(target.elts)} targets cannot take {len(thing)} values", target)
    thing = rebinding.swapped(context, target.elts, thing)
    parts = [
        context.settle(part, "saved", context.span(element))
        if _may_change(context, target.elts[:position], part)
        else part
        for position, (element, part) in enumerate(zip(target.elts, thing, strict=True))
    ]
    parts = [rebinding.kept_from(context, target.elts[:n], target.elts[n], part) for n, part in enumerate(parts)]
    for element, part in zip(target.elts, parts, strict=True):
        assign(context, element, part)


def assign(context: Context, target: ast.expr, thing: object) -> None:
    match target:
        case ast.Name():
            _assign_name(context, target, thing)
        case ast.Subscript():
            thing, place = context.in_order([lambda: thing, partial(indexing.target, context, target)])
            _store(context, place, thing, target)
        case ast.Tuple() | ast.List():
            _unpack(context, target, thing)
        case ast.Attribute():
            raise context.error("a kernel cannot assign to an attribute", target, "Write the value into an array.")
        case _:
            raise refusals.unsupported(target)


def _as_best_update(context: Context, target: ast.expr, value: ast.expr) -> bool:
    """Emit `m[i] = ks.greatest(m[i], v)`, or the same on pairs, as a reduction. False if it is anything else."""
    targets = target.elts if isinstance(target, ast.Tuple) else [target]
    if not isinstance(value, ast.Call) or not isinstance(value.func, (ast.Name, ast.Attribute)):
        return False
    if len(value.args) != 2 or value.keywords or not all(isinstance(part, ast.Subscript) for part in targets):
        return False
    with context.nested() as effects:
        callee = expressions.evaluate(context, value.func)
        if callee is not functions.greatest and callee is not functions.least:
            return False
        sides = [side if isinstance(side, tuple) else (side,) for side in calls.arguments(context, value)[0]]
        places = [indexing.target(context, part) for part in targets if isinstance(part, ast.Subscript)]
    cells = tuple(place.load for place in places if isinstance(place, Cell))
    if effects or len(cells) < len(places) or len(cells) > 2 or any(len(side) != len(cells) for side in sides):
        return False
    values = []
    for cell, current, candidate in zip(cells, map(as_number, sides[0]), map(as_number, sides[1]), strict=True):
        if not equal(cell, current.expr) or promotion.common_type(current, candidate) is not cell.dtype:
            return False
        values.append(promotion.coerce(candidate, cell.dtype))
    inputs = subexpressions(*values, *(index for cell in cells for index in cell.indices))
    if any(isinstance(expr, Load) and expr.buffer in [cell.buffer for cell in cells] for expr in inputs):
        return False
    context.emit(Reduce("greatest" if callee is functions.greatest else "least", cells, tuple(values)))
    return True


def _is_changed(tree: ast.FunctionDef, name: str) -> bool:
    """Whether a name is used as only a list can be. Otherwise `[1, 2]` is a tuple, whose items are known."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(ast.Name(used))
                | ast.Subscript(ast.Name(used), ctx=ast.Store() | ast.Del())
                | ast.Assign([ast.Name(used)], ast.Name() | ast.ListComp())
                | ast.AugAssign(ast.Name(used), ast.Add())
            ) if used == name:
                return True
    return False


def _assignment(context: Context, targets: list[ast.expr], value: ast.expr) -> None:
    first = targets[0]
    if len(targets) == 1 and _as_best_update(context, first, value):
        return
    pairs = [(first, value)]
    if isinstance(first, ast.Tuple) and isinstance(value, ast.Tuple):
        pairs = list(zip(first.elts, value.elts, strict=False))
    for target, part in pairs:
        sums.find_totals(context, target, part)
        if isinstance(target, ast.Name):
            context.target_names[part] = (target.id,)
            if isinstance(part, ast.List) and (not part.elts or _is_changed(context.frame.source.tree, target.id)):
                context.elements.annotated.setdefault(part, None)
        elif isinstance(target, (ast.Tuple, ast.List)) and target.elts:
            context.target_names[part] = tuple(getattr(element, "id", "") for element in target.elts)
    thing = expressions.evaluate(context, value)
    if len(targets) > 1:
        thing = context.settle(thing, "value", context.span(value))
        thing = rebinding.kept_from(context, targets[:-1], value, thing)
    for target in targets:
        assign(context, target, thing)


def plain(context: Context, stmt: ast.Assign) -> None:
    _assignment(context, stmt.targets, stmt.value)


def annotated(context: Context, stmt: ast.AnnAssign) -> None:
    """A local with an element type keeps it: what is assigned later is cast."""
    annotation = expressions.evaluate(context, stmt.annotation)
    if stmt.value and is_container_class(annotation):
        context.elements.annotated[stmt.value] = getattr(annotation, "declared", None)
    if (
        isinstance(stmt.target, ast.Name)
        and not isinstance(annotation, ArrayType)
        and not is_container_class(annotation)
    ):
        context.frame.declared[stmt.target.id] = as_scalar_type(annotation)
    if stmt.value:
        _assignment(context, [stmt.target], stmt.value)


def _current(context: Context, target: ast.expr, place: object) -> object:
    match place:
        case Cell(cell):
            return Value(cell)
        case (Container() as container, key) if isinstance(target, ast.Subscript):
            return containers.get(context, target, container, key)
        case (Array() as array, chooser):
            return (
                array if array_calls.is_mask_of(array, chooser) else array_calls.pick(context, target, array, chooser)
            )
    return Value(place.load((), context.span(target))) if isinstance(place, Array) and not place.shape else place


def augmented(context: Context, stmt: ast.AugAssign) -> None:
    target = stmt.target
    operation = ast.copy_location(ast.BinOp(target, stmt.op, stmt.value), stmt)
    if isinstance(stmt.op, (ast.Add, ast.Sub)):
        context.totals[operation] = 0
    place = (
        indexing.target(context, target) if isinstance(target, ast.Subscript) else expressions.evaluate(context, target)
    )
    current = _current(context, target, place)
    right = partial(expressions.evaluate, context, stmt.value)
    place, current, operand = context.in_order([lambda: place, lambda: current, right])
    if isinstance(current, Container) and not current.is_dict and isinstance(stmt.op, ast.Add):
        containers.extend(context, target, current, operand)
    elif isinstance(place, tuple) and isinstance(target, ast.Subscript) and array_calls.is_mask_of(*place):
        updated = expressions.arithmetic(context, operation, current, as_number(operand))
        array_calls.assign_masked(context, target, place[0], place[1], updated)
    elif isinstance(target, ast.Subscript) or isinstance(place, Array):
        _store(context, place, expressions.arithmetic(context, operation, current, operand), target)
    else:
        assign(context, target, expressions.arithmetic(context, operation, current, operand))


def delete(context: Context, stmt: ast.Delete) -> None:
    for target in stmt.targets:
        match indexing.target(context, target) if isinstance(target, ast.Subscript) else None:
            case (Container() as container, key):
                containers.delete(context, target, container, key)
            case _:
                raise refusals.unsupported(stmt)
