"""Loops, and the jumps in them."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from kscript.errors import KernelError
from kscript.ir import promotion
from kscript.ir.build import ONE, TRUE, ZERO, is_const, negate
from kscript.ir.nodes import Assert, Body, Compare, Const, Expr, For, If, Jump, LoopKind, Unravel, Var, While
from kscript.ir.promotion import Operator
from kscript.script import functions
from kscript.script.parser import assignments, calls, expressions, statements
from kscript.script.parser.context import Context, OpenBlock, OpenLoop
from kscript.script.parser.flow import Merge, Scope, assigned_names, merge_scopes
from kscript.script.parser.jumps import resolve_jumps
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


def _once(context: Context, node: ast.Call, bound: Expr, name: str) -> Expr:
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


def _reversed(context: Context, node: ast.Call) -> _Iteration:
    if len(node.args) != 1 or not _calls(context, node.args[0], range):
        raise KernelError("in a kernel, reversed takes a range")
    (counter,) = _iteration(context, node.args[0]).counters
    stop = _once(context, node, counter.stop, "stop")
    last = _compute("sub", stop, ONE)
    if counter.first is None:
        return _Iteration((_Counter(ZERO, _compute("sub", stop, counter.start), first=last, step=Const(-1)),))
    backwards = promotion.negative(weak(counter.step)).expr
    return _Iteration((_Counter(ZERO, stop, first=_stepped(counter.first, counter.step, last), step=backwards),))


_ITERATORS: dict[int, Callable[..., _Iteration]] = {
    id(range): _range,
    id(functions.grid): _grid,
    id(functions.parallel): partial(_marked, LoopKind.PARALLEL),
    id(functions.vectorized): partial(_marked, LoopKind.VECTORIZED),
    id(functions.unroll): partial(_marked, LoopKind.UNROLLED),
    id(functions.thread_binding): _thread_binding,
    id(functions.unravel): _unravel,
}


def is_iterator(callee: object) -> bool:
    return id(callee) in _ITERATORS


def _calls(context: Context, node: ast.expr, function: object) -> bool:
    return isinstance(node, ast.Call) and expressions.evaluate(context, node.func) is function


def _iteration(context: Context, node: ast.expr) -> _Iteration:
    try:
        if isinstance(node, ast.Call):
            callee = expressions.evaluate(context, node.func)
            if is_iterator(callee):
                iteration: _Iteration = calls.apply(_ITERATORS[id(callee)], context, node)
                return iteration
            if callee is reversed:
                return _reversed(context, node)
        raise KernelError(
            "a for loop runs over range, ks.grid, ks.parallel, ks.vectorized, ks.unroll or ks.thread_binding",
            hint="Count the positions and index: `for i in range(len(x)):`, then x[i].",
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


def _loop_variables(context: Context, target: ast.expr, count: int) -> list[ast.Name]:
    elements = target.elts if isinstance(target, (ast.Tuple, ast.List)) else [target]
    names = [element for element in elements if isinstance(element, ast.Name)]
    if len(names) != len(elements) or len(names) != count or (count == 1 and names[0] is not target):
        raise context.error(f"this loop needs {count} plain name{'s' * (count > 1)} before `in`", target)
    return names


def _always_runs(counter: _Counter) -> bool:
    start, stop = counter.start, counter.stop
    return isinstance(start, Const) and isinstance(stop, Const) and start.value < stop.value


def for_loop(context: Context, stmt: ast.For) -> None:
    iteration = _iteration(context, stmt.iter)
    counters, span = iteration.counters, context.span(stmt.iter)
    names = _loop_variables(context, stmt.target, len(counters))
    variables = tuple(Var(name.id) for name in names)
    plain = iteration.index is None and counters[0].kind in (LoopKind.SERIAL, LoopKind.UNROLLED)
    assert isinstance(stmt.iter, ast.Call)
    flow = _LoopFlow(context, stmt, "" if plain else ast.unparse(stmt.iter.func))
    with context.nested(len(counters)) as body:
        for name, var, counter in zip(names, variables, counters, strict=True):
            context.bounds[var] = counter.start, counter.stop
            value = var if counter.first is None else _stepped(counter.first, counter.step, var)
            assignments.assign(context, name, weak(value))
        ends = flow.body()

    def wrap(inner: Body, level: tuple[Var, _Counter]) -> Body:
        var, counter = level
        stores = tuple(flow.loop.stores) if var is variables[-1] else ()
        return (For(var, counter.start, counter.stop, inner, counter.kind, counter.thread_axis, stores, span=span),)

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
