"""Loops, and the jumps in them."""

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import Any

from kscript.errors import KernelError
from kscript.ir.build import ONE, TRUE, ZERO, negate
from kscript.ir.dtypes import INT64
from kscript.ir.nodes import (
    Binary,
    Body,
    Compare,
    Const,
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
from kscript.script.parser import assignments, expressions, ranges, rebinding, sequences, statements
from kscript.script.parser.context import Context, OpenBlock, OpenLoop
from kscript.script.parser.flow import Merge, Scope, assigned_names, merge_scopes
from kscript.script.parser.jumps import resolve_jumps
from kscript.script.parser.sequences import Items
from kscript.script.parser.values import weak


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
        rebinding.note_copies(self.context)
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


def _variable_names(context: Context, target: ast.expr, iteration: "ranges.Iteration") -> list[str]:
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


def _always_runs(counter: "ranges.Counter") -> bool:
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
    more = TRUE if items.length is None else Compare("lt", count, ranges.once(context, node, items.length, "length"))
    context.emit(Store(count.buffer, (), ZERO))
    with context.nested() as body:
        position = ranges.once(context, node, count, name)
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
    runs = not items.may_stop and items.length is not None and _always_runs(ranges.Counter(ZERO, items.length))
    flow.finish(tuple(nest), ends if runs else [flow.head], 1)


def for_loop(context: Context, stmt: ast.For) -> None:
    iteration = ranges.iterable(context, stmt.iter)
    if isinstance(iteration, ranges.Iteration):
        _over_counters(context, stmt, iteration)
        return
    try:
        items = sequences.items_of(context, stmt.iter, iteration)
    except KernelError as error:
        context.locate(error, stmt.iter)
        raise
    _over_items(context, stmt, items)


def _over_counters(context: Context, stmt: ast.For, iteration: "ranges.Iteration") -> None:
    counters, span = iteration.counters, context.span(stmt.iter)
    variables = tuple(map(Var, _variable_names(context, stmt.target, iteration)))
    bounds = [(var, counter.start, counter.stop) for var, counter in zip(variables, counters, strict=True)]
    plain = iteration.index is None and counters[0].kind in (LoopKind.SERIAL, LoopKind.UNROLLED)
    assert isinstance(stmt.iter, ast.Call)
    flow = _LoopFlow(context, stmt, "" if plain else ast.unparse(stmt.iter.func))
    context.bounds.update({var: (start, stop) for var, start, stop in bounds})
    with context.known.assuming(*bounds), context.nested(len(counters)) as body:
        values = tuple(
            weak(var if counter.first is None else ranges.stepped(counter.first, counter.step, var))
            for var, counter in zip(variables, counters, strict=True)
        )
        assignments.assign(context, stmt.target, values if values[1:] or iteration.as_tuple else values[0])
        ends = flow.body()

    def wrap(inner: Body, level: tuple[Var, "ranges.Counter"]) -> Body:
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
