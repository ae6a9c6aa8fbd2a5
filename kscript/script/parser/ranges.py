"""What stands after `in` at the head of a for loop."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kscript.errors import KernelError
from kscript.ir import promotion
from kscript.ir.build import ONE, ZERO, is_const
from kscript.ir.launches import BLOCK_AXES, THREAD_AXES, VIRTUAL_AXES
from kscript.ir.nodes import Assert, Compare, Const, Expr, LoopKind
from kscript.ir.promotion import Operator
from kscript.script import functions
from kscript.script.parser import calls, expressions, sequences, statements
from kscript.script.parser.context import Context
from kscript.script.parser.sequences import Items
from kscript.script.parser.values import as_integer, as_text, weak

_THREAD_AXES = (*BLOCK_AXES, *THREAD_AXES, *VIRTUAL_AXES)


@dataclass(frozen=True, slots=True)
class Counter:
    """A loop from `start` up to `stop`. With a `first`, its variable is `first + step * count`."""

    start: Expr
    stop: Expr
    kind: LoopKind = LoopKind.SERIAL
    thread_axis: str = ""
    first: Expr | None = None
    step: Expr = ONE


@dataclass(frozen=True, slots=True)
class Iteration:
    """Nested counters, or with an `index` the one iteration in which they are its digits."""

    counters: tuple[Counter, ...]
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


def stepped(first: Expr, step: Expr, count: Expr) -> Expr:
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


def once(context: Context, node: ast.expr, bound: Expr, name: str) -> Expr:
    return context.settle_number(weak(bound), name, context.span(node)).expr


def _range(context: Context, node: ast.Call, first: object, second: object = None, step: object = None, /) -> Iteration:
    start, stop = [ZERO, *_bounds([first])] if second is None else _bounds([first, second])
    stride = ONE if step is None else as_integer(step, "a loop's step")
    if is_const(stride, 1):
        return Iteration((Counter(start, stop),))
    if is_const(stride, 0):
        raise KernelError("a loop's step cannot be zero")
    start, stride = once(context, node, start, "start"), once(context, node, stride, "step")
    if not isinstance(stride, Const):
        message = "a loop's step cannot be zero"
        context.require(Assert(Compare("ne", stride, ZERO), message, "value", span=context.span(node)))
    return Iteration((Counter(ZERO, _trip_count(start, stop, stride), first=start, step=stride),))


def _marked(kind: LoopKind, context: Context, node: ast.Call, /, start: object, stop: object = None) -> Iteration:
    return Iteration((replace(_range(context, node, start, stop).counters[0], kind=kind),))


def _thread_binding(
    context: Context, node: ast.Call, start: object, stop: object = None, thread: object = ""
) -> Iteration:
    stop, thread = (None, stop) if isinstance(stop, str) else (stop, thread)
    if as_text(thread, "a thread axis") not in _THREAD_AXES:
        raise KernelError(f"{thread!r} is not a thread axis; the axes are {', '.join(_THREAD_AXES)}")
    (counter,) = _marked(LoopKind.THREAD, context, node, start, stop).counters
    return Iteration((replace(counter, thread_axis=str(thread)),))


def _grid(context: Context, node: ast.Call, first: object, /, *others: object) -> Iteration:
    statements.check_nesting(len(others))
    inner = [once(context, node, extent, "extent") for extent in _bounds(others)]
    return Iteration(tuple(Counter(ZERO, extent) for extent in (*_bounds([first]), *inner)))


def _unravel(context: Context, node: ast.Call, index: object, /, *extents: object) -> Iteration:
    bounds = _bounds((index, *extents))
    if not extents or context.reads_memory(*bounds):
        raise KernelError("ks.unravel takes an index and its extents, made of sizes and loop variables")
    return Iteration(tuple(Counter(ZERO, extent) for extent in bounds[1:]), bounds[0])


def _ndindex(context: Context, node: ast.Call, first: object, /, *others: object) -> Iteration:
    extents = first if isinstance(first, tuple) and first and not others else (first, *others)
    return replace(_grid(context, node, *extents), as_tuple=True)


_ITERATORS: dict[int, Callable[..., Iteration]] = {
    id(range): _range,
    id(np.ndindex): _ndindex,
    id(functions.grid): _grid,
    id(functions.parallel): partial(_marked, LoopKind.PARALLEL),
    id(functions.vectorized): partial(_marked, LoopKind.VECTORIZED),
    id(functions.unroll): partial(_marked, LoopKind.UNROLLED),
    id(functions.thread_binding): _thread_binding,
    id(functions.unravel): _unravel,
}


def _counting_function(callee: object) -> Callable[..., Iteration] | None:
    """Numba's prange is a range here, since the automatic schedule finds the loops that can run in parallel."""
    is_prange = isinstance(callee, type) and (callee.__name__, callee.__module__.split(".")[0]) == ("prange", "numba")
    return _ITERATORS.get(id(range if is_prange else callee))


def is_iterator(callee: object) -> bool:
    return _counting_function(callee) is not None or id(callee) in sequences.COMBINATORS


def as_items(context: Context, node: ast.expr) -> object:
    """What a comprehension, enumerate, zip or reversed runs over."""
    iteration = iterable(context, node)
    if not isinstance(iteration, Iteration):
        return iteration
    counter, *others = iteration.counters
    if others or iteration.index is not None or iteration.as_tuple or counter.kind is not LoopKind.SERIAL:
        raise context.error("this kind of loop cannot be enumerated, zipped or reversed", node, hint="Use range.")
    first = once(context, node, counter.first or counter.start, "start")
    count = counter.stop if counter.first else _compute("sub", counter.stop, first)
    return Items(count, lambda position: weak(stepped(first, counter.step, position)))


def iterable(context: Context, node: ast.expr) -> object:
    try:
        named = isinstance(node, ast.Call) and isinstance(node.func, (ast.Name, ast.Attribute))
        with context.nested():
            callee = expressions.evaluate(context, node.func) if isinstance(node, ast.Call) and named else None
        if not isinstance(node, ast.Call) or not is_iterator(callee):
            return expressions.evaluate(context, node)
        if counting := _counting_function(callee):
            return calls.apply(counting, context, node)
        given = context.in_order([partial(as_items, context, arg) for arg in node.args])
        return calls.apply(
            sequences.COMBINATORS[id(callee)],
            context,
            ast.copy_location(ast.Call(node.func, [], node.keywords), node),
            *given,
        )
    except KernelError as error:
        context.locate(error, node)
        raise
