"""Loops, and the jumps in them."""

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from kscript.errors import KernelError
from kscript.ir import promotion
from kscript.ir.build import ONE, TRUE, ZERO, is_const, negate
from kscript.ir.dtypes import INT64
from kscript.ir.nodes import (
    Assert,
    Binary,
    Body,
    Compare,
    Const,
    Expr,
    For,
    If,
    Jump,
    Load,
    LoopKind,
    Stmt,
    Store,
    Unravel,
    Var,
    While,
)
from kscript.ir.promotion import Operator
from kscript.script import functions
from kscript.script.parser import assignments, calls, expressions, sequences, statements
from kscript.script.parser.context import Context, OpenBlock, OpenLoop
from kscript.script.parser.flow import Merge, Scope, assigned_names, merge_scopes
from kscript.script.parser.jumps import resolve_jumps
from kscript.script.parser.sequences import Items
from kscript.script.parser.values import as_integer, as_text, weak

_THREAD_AXES = [f"{group}.{axis}" for group in ("blockIdx", "threadIdx", "vthread") for axis in "xyz"]


@dataclass(frozen=True, slots=True)
class _Counter:
    """A loop from `start` up to `stop`. With a `first`, its variable is `first + step * count`."""

    start: Expr
    stop: Expr
    kind: LoopKind = LoopKind.SERIAL
    thread_axis: str = ""
    first: Expr | None = None
    step: Expr = ONE


@dataclass(frozen=True, slots=True)
class _Iteration:
    """Nested counters, or with an `index` the one iteration in which they are its digits."""

    counters: tuple[_Counter, ...]
    index: Expr | None = None
    as_tuple: bool = False


def _compute(op: Operator, left: Expr, right: Expr) -> Expr:
    """Arithmetic on a loop's bounds, without the terms that change nothing."""
    if is_const(right, 0 if op in ("add", "sub") else 1):
        return left
    if op == "add" and is_const(left, 0):
        return right
    if op in ("add", "sub") and isinstance(right, Const) and right.value < 0:
        op, right = "sub" if op == "add" else "add", Const(-right.value)
    return promotion.concrete(promotion.binary(op, weak(left), weak(right)))


def _stepped(first: Expr, step: Expr, count: Expr) -> Expr:
    if isinstance(step, Const) and step.value < 0:
        return _compute("sub", first, _compute("mul", count, Const(-step.value)))
    return _compute("add", first, _compute("mul", count, step))


def _trip_count(start: Expr, stop: Expr, step: Expr) -> Expr:
    if not isinstance(step, Const):
        return promotion.negative(weak(_compute("floordiv", _compute("sub", start, stop), step))).expr
    distance = _compute("sub", stop, start) if step.value > 0 else _compute("sub", start, stop)
    stride = abs(step.value)
    return _compute("floordiv", _compute("add", distance, Const(stride - 1)), Const(stride))


def _bounds(args: Sequence[object]) -> list[Expr]:
    return [as_integer(arg, "a loop's bound") for arg in args]


def _once(context: Context, node: ast.expr, bound: Expr, name: str) -> Expr:
    return context.settle_number(weak(bound), name, context.span(node)).expr


def _range(
    context: Context, node: ast.Call, first: object, second: object = None, step: object = None, /
) -> _Iteration:
    start, stop = [ZERO, *_bounds([first])] if second is None else _bounds([first, second])
    stride = ONE if step is None else as_integer(step, "a loop's step")
    if is_const(stride, 1):
        return _Iteration((_Counter(start, stop),))
    if is_const(stride, 0):
        raise KernelError("a loop's step cannot be zero")
    start, stride = _once(context, node, start, "start"), _once(context, node, stride, "step")
    if not isinstance(stride, Const):
        message = "a loop's step cannot be zero"
        context.require(Assert(Compare("ne", stride, ZERO), message, "value", span=context.span(node)))
    return _Iteration((_Counter(ZERO, _trip_count(start, stop, stride), first=start, step=stride),))


def _marked(kind: LoopKind, context: Context, node: ast.Call, /, start: object, stop: object = None) -> _Iteration:
    return _Iteration((replace(_range(context, node, start, stop).counters[0], kind=kind),))


def _thread_binding(
    context: Context, node: ast.Call, start: object, stop: object = None, thread: object = ""
) -> _Iteration:
    stop, thread = (None, stop) if isinstance(stop, str) else (stop, thread)
    if as_text(thread, "a thread axis") not in _THREAD_AXES:
        raise KernelError(f"{thread!r} is not a thread axis; the axes are {', '.join(_THREAD_AXES)}")
    (counter,) = _marked(LoopKind.THREAD, context, node, start, stop).counters
    return _Iteration((replace(counter, thread_axis=str(thread)),))


def _grid(context: Context, node: ast.Call, first: object, /, *others: object) -> _Iteration:
    statements.check_nesting(len(others))
    inner = [_once(context, node, extent, "extent") for extent in _bounds(others)]
    return _Iteration(tuple(_Counter(ZERO, extent) for extent in (*_bounds([first]), *inner)))


def _unravel(context: Context, node: ast.Call, index: object, /, *extents: object) -> _Iteration:
    bounds = _bounds((index, *extents))
    if not extents or context.reads_memory(*bounds):
        raise KernelError("ks.unravel takes an index and its extents, made of sizes and loop variables")
    return _Iteration(tuple(_Counter(ZERO, extent) for extent in bounds[1:]), bounds[0])


def _ndindex(context: Context, node: ast.Call, first: object, /, *others: object) -> _Iteration:
    extents = first if isinstance(first, tuple) and first and not others else (first, *others)
    return replace(_grid(context, node, *extents), as_tuple=True)


_ITERATORS: dict[int, Callable[..., _Iteration]] = {
    id(range): _range,
    id(np.ndindex): _ndindex,
    id(functions.grid): _grid,
    id(functions.parallel): partial(_marked, LoopKind.PARALLEL),
    id(functions.vectorized): partial(_marked, LoopKind.VECTORIZED),
    id(functions.unroll): partial(_marked, LoopKind.UNROLLED),
    id(functions.thread_binding): _thread_binding,
    id(functions.unravel): _unravel,
}


def _counting_function(callee: object) -> Callable[..., _Iteration] | None:
    """Numba's prange is a range here, since the automatic schedule finds the loops that can run in parallel."""
    is_prange = isinstance(callee, type) and (callee.__name__, callee.__module__.split(".")[0]) == ("prange", "numba")
    return _ITERATORS.get(id(range if is_prange else callee))


def is_iterator(callee: object) -> bool:
    return _counting_function(callee) is not None or id(callee) in sequences.COMBINATORS


def _as_items(context: Context, node: ast.expr) -> object:
    """An argument of enumerate, zip or reversed."""
    iteration = _iterable(context, node)
    if not isinstance(iteration, _Iteration):
        return iteration
    counter, *others = iteration.counters
    if others or iteration.index is not None or iteration.as_tuple or counter.kind is not LoopKind.SERIAL:
        raise context.error("this kind of loop cannot be enumerated, zipped or reversed", node, hint="Use range.")
    first = _once(context, node, counter.first or counter.start, "start")
    count = counter.stop if counter.first else _compute("sub", counter.stop, first)
    return Items(count, lambda position: weak(_stepped(first, counter.step, position)))


def _iterable(context: Context, node: ast.expr) -> object:
    try:
        named = isinstance(node, ast.Call) and isinstance(node.func, (ast.Name, ast.Attribute))
        with context.nested():
            callee = expressions.evaluate(context, node.func) if isinstance(node, ast.Call) and named else None
        if not isinstance(node, ast.Call) or not is_iterator(callee):
            return expressions.evaluate(context, node)
        if counting := _counting_function(callee):
            return calls.apply(counting, context, node)
        given = context.in_order([partial(_as_items, context, arg) for arg in node.args])
        return calls.apply(
            sequences.COMBINATORS[id(callee)],
            context,
            ast.copy_location(ast.Call(node.func, [], node.keywords), node),
            *given,
        )
    except KernelError as error:
        context.locate(error, node)
        raise


class _LoopFlow:
    """The bindings of the locals that a loop assigns: at its head, around its back edge, and after it."""

    def __init__(self, context: Context, stmt: ast.For | ast.While, marked: str = "") -> None:
        self.context, self.stmt = context, stmt
        self.loop = OpenLoop(Jump("break"), marked)
        self.names = assigned_names([stmt])
        frame = context.frame
        self.head = frame.scope = merge_scopes(context.key(stmt, "head"), [frame.scope], self.names)
        frame.scope = dict(self.head)

    def body(self) -> list[Scope]:
        """Translate the body, and give the bindings at each end of an iteration."""
        frame = self.context.frame
        frame.enclosing.append(self.loop)
        statements.translate(self.context, self.stmt.body)
        frame.enclosing.pop()
        ends = [*self.loop.continues, *([frame.scope] if frame.reachable else [])]
        for name in self.names:
            merge = self.head[name]
            assert isinstance(merge, Merge)
            merge.inputs += [scope.get(name) for scope in ends]
        return ends

    def finish(self, nest: Body, finished: list[Scope], levels: int) -> None:
        """Emit the loop and its else clause. `finished` are the bindings where it can run to its end."""
        context, frame, stmt = self.context, self.context.frame, self.stmt
        frame.reachable = bool(finished)
        frame.scope = merge_scopes(context.key(stmt, "end"), finished or [self.head], self.names)
        with context.nested() as otherwise:
            statements.translate(context, stmt.orelse)
        if self.loop.breaks:
            ends = [*self.loop.breaks, *([frame.scope] if frame.reachable else [])]
            frame.scope, frame.reachable = merge_scopes(context.key(stmt, "after"), ends, self.names), True
        whole = (*nest, *otherwise)
        if self.loop.breaks and (otherwise or levels > 1):
            whole = resolve_jumps(context, whole, self.loop.leave, "stopped")
        for part in whole:
            context.emit(part)


def _variable_names(context: Context, target: ast.expr, iteration: _Iteration) -> list[str]:
    count, elements = len(iteration.counters), target.elts if isinstance(target, (ast.Tuple, ast.List)) else [target]
    if iteration.as_tuple and isinstance(target, ast.Name):
        return [f"{target.id}{axis}" for axis in range(count)]
    names = [element.id for element in elements if isinstance(element, ast.Name)]
    if (
        len(names) != len(elements)
        or len(names) != count
        or (elements[0] is target) != (count == 1 and not iteration.as_tuple)
    ):
        raise context.error(f"this loop needs {count} plain name{'s' * (count > 1)} before `in`", target)
    return names


def _always_runs(counter: _Counter) -> bool:
    start, stop = counter.start, counter.stop
    return isinstance(start, Const) and isinstance(stop, Const) and start.value < stop.value


@contextmanager
def _each(context: Context, node: ast.expr, items: Items, name: str, nest: list[Stmt]) -> Iterator[object]:
    """Gives the item of the iteration whose statements are emitted meanwhile, and adds the loop to `nest`."""
    span = context.span(node)
    if not items.may_stop and items.length is not None:
        var = Var(name)
        context.bounds[var] = ZERO, items.length
        with context.known.assuming((var, ZERO, items.length)), context.nested() as body:
            yield items.item(var)
        nest.append(For(var, ZERO, items.length, tuple(body), span=span))
        return
    count = Load(context.new_scalar("count", INT64), ())
    more = TRUE if items.length is None else Compare("lt", count, _once(context, node, items.length, "length"))
    context.emit(Store(count.buffer, (), ZERO))
    with context.nested() as body:
        position = _once(context, node, count, name)
        context.emit(Store(count.buffer, (), Binary("add", count, ONE)))
        yield items.item(position)
    nest.append(While(more, tuple(body), span))


def for_each(context: Context, node: ast.expr, things: object, use: Callable[[Any], None]) -> None:
    """A loop that the source does not spell out."""
    nest: list[Stmt] = []
    with _each(context, node, sequences.items_of(context, node, things), "i", nest) as item:
        use(item)
    context.emit(*nest)


def _over_items(context: Context, stmt: ast.For, items: Items) -> None:
    first = stmt.target.elts[0] if isinstance(stmt.target, ast.Tuple) and stmt.target.elts else None
    counts = isinstance(stmt.iter, ast.Call) and getattr(stmt.iter.func, "id", "") == "enumerate"
    flow = _LoopFlow(context, stmt)
    nest: list[Stmt] = []
    with _each(context, stmt.iter, items, first.id if counts and isinstance(first, ast.Name) else "i", nest) as item:
        assignments.assign(context, stmt.target, item)
        ends = flow.body()
    if flow.loop.stores:
        raise KernelError("ks.store_at belongs in a loop over a range")
    runs = not items.may_stop and items.length is not None and _always_runs(_Counter(ZERO, items.length))
    flow.finish(tuple(nest), ends if runs else [flow.head], 1)


def for_loop(context: Context, stmt: ast.For) -> None:
    iteration = _iterable(context, stmt.iter)
    if isinstance(iteration, _Iteration):
        _over_counters(context, stmt, iteration)
        return
    try:
        items = sequences.items_of(context, stmt.iter, iteration)
    except KernelError as error:
        context.locate(error, stmt.iter)
        raise
    _over_items(context, stmt, items)


def _over_counters(context: Context, stmt: ast.For, iteration: _Iteration) -> None:
    counters, span = iteration.counters, context.span(stmt.iter)
    variables = tuple(map(Var, _variable_names(context, stmt.target, iteration)))
    ranges = [(var, counter.start, counter.stop) for var, counter in zip(variables, counters, strict=True)]
    plain = iteration.index is None and counters[0].kind in (LoopKind.SERIAL, LoopKind.UNROLLED)
    assert isinstance(stmt.iter, ast.Call)
    flow = _LoopFlow(context, stmt, "" if plain else ast.unparse(stmt.iter.func))
    context.bounds.update({var: (start, stop) for var, start, stop in ranges})
    with context.known.assuming(*ranges), context.nested(len(counters)) as body:
        values = tuple(
            weak(var if counter.first is None else _stepped(counter.first, counter.step, var))
            for var, counter in zip(variables, counters, strict=True)
        )
        assignments.assign(context, stmt.target, values if values[1:] or iteration.as_tuple else values[0])
        ends = flow.body()

    def wrap(inner: Body, level: tuple[Var, _Counter]) -> Body:
        var, counter = level
        loop, marks = (
            For(var, counter.start, counter.stop, inner, counter.kind, counter.thread_axis, span=span),
            flow.loop,
        )
        if var is variables[-1]:
            loop = replace(loop, stores=tuple(marks.stores), stages=marks.stages, intrinsic=marks.intrinsic)
        return (loop,)

    if iteration.index is None:
        nest = reduce(wrap, reversed(list(zip(variables, counters, strict=True))), tuple(body))
    elif flow.loop.stores:
        raise KernelError("ks.store_at belongs in a loop, not in ks.unravel")
    else:
        nest = (Unravel(iteration.index, variables, tuple(counter.stop for counter in counters), tuple(body)),)
    runs = iteration.index is None and all(map(_always_runs, counters))
    flow.finish(nest, ends if runs else [flow.head], len(counters))


def while_loop(context: Context, stmt: ast.While) -> None:
    flow = _LoopFlow(context, stmt)
    with context.nested() as body:
        test = expressions.condition(context, stmt.test)
        condition = test.expr
        if body:  # the condition calls a helper with statements, which must run before each test
            context.emit(If(negate(condition), (Jump("break"),)))
            condition = TRUE
        flow.body()
    if flow.loop.stores:
        raise KernelError("ks.store_at belongs in a for loop")
    flow.finish((While(condition, tuple(body), context.span(stmt.test)),), [] if test.constant else [flow.head], 1)


def jump(context: Context, stmt: ast.Break | ast.Continue) -> None:
    frame, word = context.frame, "break" if isinstance(stmt, ast.Break) else "continue"
    loop = frame.enclosing[-1] if frame.enclosing else None
    if loop is None:
        raise KernelError(f"this {word} is not in a loop")
    if isinstance(loop, OpenBlock):
        raise KernelError(f"a {word} cannot leave a block", hint="Put the whole loop inside the block, or use if.")
    if isinstance(stmt, ast.Continue):
        loop.continues.append(frame.scope)
        context.emit(Jump("continue"))
    elif loop.marked:
        raise KernelError(
            f"a break cannot leave a {loop.marked} loop, whose iterations have no order", hint="Use range."
        )
    else:
        loop.breaks.append(frame.scope)
        context.emit(loop.leave)
    frame.reachable = False
