"""Calls of `@ks.inline` helpers and of other kernels, which are written out where they stand."""

import ast
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeAlias

from kscript.errors import KernelError
from kscript.ir import promotion
from kscript.ir.build import ZERO
from kscript.ir.equality import equal
from kscript.ir.limits import MAX_INLINE_DEPTH
from kscript.ir.nodes import (
    Allocate,
    Assert,
    Binary,
    Block,
    Buffer,
    Compare,
    Expr,
    For,
    Function,
    Load,
    Param,
    Stmt,
    Unravel,
    Var,
)
from kscript.ir.printer import expression
from kscript.ir.promotion import Value
from kscript.ir.traverse import (
    find,
    replace_buffers,
    rewrite_accesses,
    rewrite_statements,
    substitute,
    substitution,
    variables,
    written_buffers,
)
from kscript.script.functions import inline
from kscript.script.parser import calls, signature, statements, temporaries
from kscript.script.parser.context import Context, Frame
from kscript.script.parser.values import Array, Computed, Container, as_number, describe, weak, whole
from kscript.script.source import Source

Arguments: TypeAlias = tuple[Sequence[object], Mapping[str, object]]

_MAX_REPEATED_NODES = 12  # an argument that a one-expression helper uses twice is stored if it is larger


def can_inline(callee: object) -> bool:
    """Helpers, and kernels, whose class is defined further down the pipeline."""
    return isinstance(callee, inline) or (hasattr(type(callee), "py_func") and hasattr(callee, "source"))


def _bind(name: str, slots: Sequence[tuple[str, bool, bool]], arguments: Arguments) -> dict[str, object]:
    """The arguments by parameter. Each slot is a name, whether it is keyword-only, and whether it has a default."""
    args, keywords = arguments
    positional = [slot for slot, keyword_only, _ in slots if not keyword_only]
    if len(args) > len(positional):
        raise KernelError(f"{name} takes {len(positional)} arguments by position, but gets {len(args)}")
    given = dict(zip(positional, args, strict=False))
    for keyword in keywords:
        if keyword in given or keyword not in [slot for slot, _, _ in slots]:
            raise KernelError(
                f"{name} gets {keyword} twice" if keyword in given else f"{name} has no parameter {keyword}"
            )
    given |= keywords
    if missing := [slot for slot, _, has_default in slots if slot not in given and not has_default]:
        raise KernelError(f"this call of {name} lacks {', '.join(missing)}")
    return given


def _enter(context: Context, node: ast.Call, source: Source, sizes: dict[str, Expr]) -> Frame:
    if len(context.frames) > MAX_INLINE_DEPTH:
        raise KernelError(
            f"calls nest more than {MAX_INLINE_DEPTH} deep at this call of {source.name}",
            hint="A helper is written out at each call, so write recursion as a loop.",
        )
    return Frame(source, sizes, (*context.frame.path, node))


def _run(context: Context, node: ast.Call, frame: Frame, given: Mapping[str, object], repeated: set[str]) -> object:
    """Translate a callee's body. The arguments in `repeated` are written out at each use."""
    call_span = context.span(node)
    context.frames.append(frame)
    try:
        for formal in signature.formals(frame.source):
            name = formal.node.arg
            context.define(name, formal.node, given[name], substitute=name in repeated)
        return statements.function_body(context)
    except KernelError as error:
        context.locate(error, frame.source.tree)
        if len(context.frames) == 2:
            error.spans = (*error.spans, call_span)
        raise
    finally:
        context.frames.pop()


@lru_cache(maxsize=256)
def _uses_in_only_expression(source: Source) -> Counter[str] | None:
    match [
        stmt
        for stmt in source.tree.body
        if not isinstance(getattr(stmt, "value", None), ast.Constant) or not isinstance(stmt, ast.Expr)
    ]:
        case [ast.Return(ast.expr() as value)]:
            return Counter(node.id for node in ast.walk(value) if isinstance(node, ast.Name))
    return None


def _bind_source(context: Context, source: Source, arguments: Arguments) -> dict[str, object]:
    formals = signature.formals(source)
    slots = [(formal.node.arg, formal.keyword_only, formal.default is not None) for formal in formals]
    given = _bind(source.name, slots, arguments)
    for formal in formals:
        if formal.node.arg not in given:
            given[formal.node.arg] = signature.default_of(context, source, context.frame.sizes, formal)
    return given


def call_helper(context: Context, node: ast.Call, source: Source, arguments: Arguments) -> object:
    given = _bind_source(context, source, arguments)
    key, uses = context.key(node), _uses_in_only_expression(source)
    repeated = set()
    if uses is not None and key not in context.eager:
        repeated = {
            name
            for name, thing in given.items()
            if isinstance(thing, Value) and (uses[name] < 2 or context.measure(thing.expr).nodes <= _MAX_REPEATED_NODES)
        }
    start = len(context.body)
    result = _run(context, node, _enter(context, node, source, context.frame.sizes), given, repeated)
    if repeated and context.writes_arrays(context.body[start:]):
        context.eager.add(key)
    return result


def _solve(formula: Expr, actual: Expr, known: dict[Var, Expr]) -> None:
    """If `formula` has one unknown size and can be undone, find the value at which it is `actual`."""
    if isinstance(formula, Var):
        known.setdefault(formula, actual)
    if not isinstance(formula, Binary) or formula.op not in ("add", "sub", "mul"):
        return
    open_sides = [side for side in (formula.left, formula.right) if not variables(side) <= known.keys()]
    if len(open_sides) == 1:
        on_left = open_sides[0] is formula.left
        other = weak(substitution(known)(formula.right if on_left else formula.left))
        if formula.op == "sub":
            undone = (
                promotion.binary("add", weak(actual), other)
                if on_left
                else promotion.binary("sub", other, weak(actual))
            )
        else:
            undone = promotion.binary("sub" if formula.op == "add" else "floordiv", weak(actual), other)
        _solve(open_sides[0], undone.expr, known)


def _check(context: Context, node: ast.Call, condition: Compare, message: str) -> None:
    if equal(condition.left, condition.right):
        return
    outcome = promotion.compare(condition.op, weak(condition.left), weak(condition.right)).constant
    if outcome is None:
        context.require_of_shapes(Assert(condition, message, "value", span=context.span(node)))
    elif not outcome:
        raise KernelError(message)


def _match_shapes(
    context: Context, node: ast.Call, name: str, pairs: Sequence[tuple[Buffer, Array]]
) -> dict[Var, Expr]:
    """The callee's sizes in the caller's terms. What is not plainly equal is checked when the kernel is called."""
    axes = [
        (buffer, axis, *sizes)
        for buffer, array in pairs
        for axis, sizes in enumerate(zip(buffer.shape, array.shape, strict=True))
    ]
    known: dict[Var, Expr] = {}
    for _, _, formula, actual in reversed(axes):
        if isinstance(formula, Var):
            known[formula] = actual
    given = set(known)
    for _, _, formula, actual in axes * 2:
        _solve(formula, actual, known)
    for buffer, axis, formula, actual in axes:
        if unknown := variables(formula) - known.keys():
            raise KernelError(f"this call does not tell the size {min(size.name for size in unknown)} of {name}")
        expected = substitution(known)(formula)
        message = f"{name} needs size {expression(expected)} on axis {axis} of {buffer.name}, not {expression(actual)}"
        _check(context, node, Compare("eq", actual, expected), message)
    for size, value in known.items():
        if size not in given:
            _check(context, node, Compare("ge", value, ZERO), f"the size {size.name} of {name} would be negative")
    return known


def _type_arguments(
    context: Context, node: ast.Call, name: str, params: Sequence[Param], given: dict[str, object]
) -> dict[Var, Expr]:
    """Check and convert what is `given` for a kernel's parameters, and work out its sizes."""
    arrays = []
    for param in params:
        thing, wanted = given.get(param.name), param.value
        if isinstance(thing, Computed):
            thing = given[param.name] = context.settle(thing, param.name)
        if isinstance(wanted, Var):
            value = Value(param.default) if param.default and param.name not in given else as_number(thing)
            if value.dtype.is_float and not wanted.dtype.is_float:
                raise KernelError(f"{name} takes {param.name} as {wanted.dtype}, but gets a {value.dtype}")
            given[param.name] = promotion.cast(value, wanted.dtype, param.weak)
        elif wanted.container:
            if not isinstance(thing, Container) or thing.is_dict != (wanted.container.key is not None):
                raise KernelError(f"{name} takes {param.name} as a {wanted.container}, but gets {describe(thing)}")
        elif isinstance(thing, Array) and (thing.dtype, len(thing.shape)) == (wanted.dtype, len(wanted.shape)):
            arrays.append((wanted, thing))
        else:
            got = describe(thing) + (f" of {thing.dtype}" if isinstance(thing, Array) else "")
            raise KernelError(
                f"{name} takes {param.name} as an array of rank {len(wanted.shape)} of {wanted.dtype}, but gets {got}"
            )
    return _match_shapes(context, node, name, arrays)


def _call_source(context: Context, node: ast.Call, source: Source) -> object:
    """A parameter without an annotation takes whatever it is given, as a helper's does."""
    own_sizes: dict[str, Expr] = {}
    given = _bind_source(context, source, calls.arguments(context, node))
    params = context.callees[(*context.frame.path, node)] = signature.parameters(context, source, own_sizes)
    known = _type_arguments(context, node, source.name, params, given)
    sizes = {name: substitution(known)(size) for name, size in own_sizes.items()}
    return _run(context, node, _enter(context, node, source, sizes), given, set())


def _with_fresh_names(stmt: Stmt) -> Stmt:
    """The same statement with variables and buffers of its own, since a callee may be written out twice."""
    match stmt:
        case For():
            var = replace(stmt.var)
            return replace(stmt, var=var, body=substitute(stmt.body, {stmt.var: var}))
        case Unravel():
            parts = {part: replace(part) for part in stmt.parts}
            return replace(stmt, parts=tuple(parts.values()), body=substitute(stmt.body, parts))
        case Block():
            fresh = {axis.var: replace(axis.var) for axis in stmt.axes}
            renamed = replace(stmt, axes=tuple(replace(axis, var=fresh[axis.var]) for axis in stmt.axes))
            return substitute((renamed,), fresh)[0]
        case Allocate():
            buffer = replace(stmt.buffer)
            return Allocate(buffer, replace_buffers(stmt.body, {stmt.buffer: buffer}))
    return stmt


def _call_function(context: Context, node: ast.Call, function: Function) -> object:
    """Write out a kernel that has no source: one made by formula, or by a schedule."""
    if function.handed_back or any(getattr(param.value, "container", None) for param in function.params):
        raise KernelError(f"{function.name} has no source, so it can be called here only if it works on arrays alone")
    slots = [(param.name, param.keyword_only, param.default is not None) for param in function.params]
    given = _bind(function.name, slots, calls.arguments(context, node))
    known = _type_arguments(context, node, function.name, function.params, given)
    arrays: dict[Buffer, Array] = {}
    for param in function.params:
        thing = context.settle(given[param.name], param.name, context.span(node))
        if isinstance(param.value, Var):
            known[param.value] = as_number(thing).expr
        elif isinstance(thing, Array):
            arrays[param.value] = thing
            if param.value in written_buffers(function.body):
                context.check_writable(thing)
    if context.reads_memory(*(value for value in known.values() if not value.dtype.is_float)):
        raise KernelError(f"{function.name} has no source, so its sizes and integers cannot come from data")
    in_caller = substitution(known)
    own = {
        buffer: replace(buffer, shape=tuple(map(in_caller, buffer.shape)))
        for buffer in (*function.temporaries, *(result.buffer for result in function.results))
    }
    for check in function.requires:
        context.require(replace(check, condition=in_caller(check.condition)))
    for buffer in own.values():
        temporaries.declare(context, buffer)

    def redirect(cell: Load) -> Load:
        array = arrays.get(cell.buffer)
        return array.load(cell.indices, cell.span) if array else cell

    body = replace_buffers(substitute(rewrite_statements(function.body, _with_fresh_names), known), own)
    context.spend(len(find(object, body)))
    context.body += rewrite_accesses(body, redirect)
    results = tuple(
        Value(Load(own[result.buffer], ()), result.weak) if result.scalar else whole(own[result.buffer])
        for result in function.results
    )
    return results if function.returns_tuple else next(iter(results), None)


def call(context: Context, node: ast.Call, callee: Any) -> object:
    context.spend(1)
    if isinstance(callee, inline):
        return call_helper(context, node, callee.source, calls.arguments(context, node))
    if isinstance(callee.source, Source):
        return _call_source(context, node, callee.source)
    return _call_function(context, node, callee.function)
