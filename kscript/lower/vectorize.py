"""Cuts each vectorized loop into single vector operations, each with a power of two as its number of lanes."""

from dataclasses import replace

from kscript.ir.build import ONE, ZERO, is_const
from kscript.ir.nodes import (
    Binary,
    BinaryOp,
    Body,
    Buffer,
    Call,
    Compare,
    Const,
    Expr,
    For,
    If,
    Let,
    LoopKind,
    Reduce,
    Select,
    Store,
    Var,
)
from kscript.ir.traverse import substitute, substitution
from kscript.lower.costs import best_lanes, constant_bound, instructions, is_tile, least_lanes, most_lanes
from kscript.lower.flatten import step_of
from kscript.lower.guards import Limits, trim
from kscript.lower.interior import lifted_facts, strongest
from kscript.lower.memory import picks_register, register_tiles
from kscript.lower.queries import LANE, allocated, extent_of, repeats, uses
from kscript.lower.scopes import Scope, rewrite_loops
from kscript.lower.simplify import simplify
from kscript.target import Target

_MOST_SCALAR_INSTRUCTIONS = 40  # in a body that may run one lane at a time at the ends of its loop


def vectorize(body: Body, scope: Scope, target: Target, may_alias: frozenset[Buffer]) -> Body:
    in_registers = register_tiles(body, target)

    def cut(loop: For, scope: Scope) -> Body:
        if loop.kind is not LoopKind.VECTORIZED:
            return (loop,)
        partials = _partial_lanes(loop.body)
        if is_tile(loop, target) and (extent := extent_of(loop)):
            lanes = min(extent & -extent, partials or most_lanes(loop.body, target))
            if lanes == extent:
                return (replace(loop, body=substitute(loop.body, {LANE: loop.var})) if partials else loop,)
            if picks_register(loop, in_registers):
                chunk = Var(f"{loop.name}_chunk")
                vector = _vector(loop.var, _op("mul", chunk, lanes), lanes, loop.body)
                return (For(chunk, ZERO, Const(extent // lanes), vector, LoopKind.UNROLLED),)
        return _Strips(trim(loop, scope), scope, target, partials).build(may_alias)

    return rewrite_loops(body, scope, cut)


def _partial_lanes(body: Body) -> int | None:
    """How many lanes the partial results in `body` have room for."""
    rooms = [use.cell.buffer.shape[-1] for use in uses(body) if LANE in use.variables]
    return min((int(room.value) for room in rooms if isinstance(room, Const)), default=None)


def _op(op: BinaryOp, left: Expr, right: Expr | int) -> Expr:
    right = Const(right) if isinstance(right, int) else right
    if op in ("add", "sub") and is_const(right, 0):
        return left
    return right if op == "add" and is_const(left, 0) else Binary(op, left, right)


def _ceil_div(value: Expr, divisor: int) -> Expr:
    return value if divisor == 1 else _op("floordiv", _op("add", value, divisor - 1), divisor)


def _vector(var: Var, first: Expr, lanes: int, body: Body, count: Expr | None = None) -> Body:
    """`body` for `lanes` values of `var` from `first` on, or for `count` of them if that is fewer."""
    if lanes == 1:
        return substitute(body, {var: first, LANE: ZERO})
    lane = Var(f"{var.name}_lane")
    body = substitute(body, {var: _op("add", first, lane), LANE: lane})
    body = body if count is None else (If(Compare("lt", lane, count), body),)
    return (For(lane, ZERO, Const(lanes), body, LoopKind.VECTORIZED),)


class _Strips:
    """A loop of any length as whole vectors over its interior, and then narrow ones over what is left at both ends."""

    def __init__(self, loop: For, scope: Scope, target: Target, lanes: int | None) -> None:
        self._loop, self._scope, self._target = loop, scope, target
        self._lanes = lanes or best_lanes(loop, target)
        self._lets: list[Let] = []
        inner = scope.inside(loop)
        usual = [each for each in lifted_facts(loop.body, inner) if loop.var in each.fact.variables]
        facts = strongest([each.fact for each in usual], inner)
        self._limits = Limits.on(loop.var, facts)
        facts = [fact for fact in facts if fact not in self._limits.others]
        self._interior = simplify(loop.body, inner.given(facts)) if facts else loop.body
        self._edge_lanes = self._lanes_at_edges(any(each.is_clamp for each in usual))

    def _lanes_at_edges(self, has_clamps: bool) -> int:
        """Single lanes beat a clamp's gathers, and the masks that a machine has to imitate."""
        body, target = self._loop.body, self._target
        moving = [use.cell for use in uses(body) if self._loop.var in use.variables]
        is_awkward = has_clamps or not all(target.masks(cell.dtype.bytes) for cell in moving)
        if is_awkward and not repeats(body) and (has_clamps or instructions(body, target) <= _MOST_SCALAR_INSTRUCTIONS):
            return 1
        return min(least_lanes(body, target), self._lanes)

    def _let(self, role: str, value: Expr) -> Expr:
        if isinstance(value, (Var, Const)):
            return value
        self._lets.append(Let(Var(f"{self._loop.name}_{role}"), value))
        return self._lets[-1].var

    def build(self, may_alias: frozenset[Buffer]) -> Body:
        loop, lanes = self._loop, self._lanes
        start, stop = self._let("start", loop.start), self._let("stop", loop.stop)
        bounds, self._lets = self._lets, []
        extent = self._scope.gap(loop.stop, loop.start)
        longest = None if extent is None else constant_bound(extent)
        if longest is not None and longest <= lanes and extent_of(loop) != lanes:
            body = self._edges(start, start, start, stop)
        else:
            first, last = self._limits.narrow(start, stop, self._scope)
            first = self._let("first", self._aligned(first, start, stop))
            length = self._let("length", _op("max", _op("sub", last, first), 0))
            step = Var(f"{loop.name}_vector")
            offset = _op("mul", step, lanes)
            if self._edge_lanes == 1 and self._may_repeat(may_alias):  # The last vector steps back to end in place.
                length = self._let("length", Select(Compare("lt", length, Const(lanes)), ZERO, length))
                offset, count = _op("min", offset, _op("sub", length, lanes)), _ceil_div(length, lanes)
            else:
                count = self._let("vectors", _op("floordiv", length, lanes))
                length = _op("mul", count, lanes)
            main = For(step, ZERO, count, _vector(loop.var, _op("add", first, offset), lanes, self._interior))
            body = (main, *self._edges(start, first, self._let("done", _op("add", first, length)), stop))
        runs = Compare("lt", *((start, stop) if extent is None else (loop.start, loop.stop)))
        return *bounds, If(runs, (*self._lets, *body))

    def _aligned(self, first: Expr, start: Expr, stop: Expr) -> Expr:
        """Where the whole vectors begin: on a cache line for a streaming store, or else after whole narrow vectors."""
        loop, inner = self._loop, self._scope.inside(self._loop)
        for use in uses(loop.body):
            is_stream = isinstance(use.stmt, Store) and use.writes and use.stmt.streaming and not use.loops
            if is_stream and step_of(use.cell, loop.var, inner) == 1:
                address = Call("address", (substitution({loop.var: first})(use.cell),), ONE.dtype)
                skipped = _op("mod", _op("sub", ZERO, address), self._target.line_bytes)
                return _op("min", _op("add", first, _op("floordiv", skipped, use.cell.dtype.bytes)), stop)
        if first is start:
            return start
        skipped = _op("mul", _ceil_div(_op("sub", first, start), self._edge_lanes), self._edge_lanes)
        return _op("min", _op("add", start, skipped), stop)

    def _may_repeat(self, may_alias: frozenset[Buffer]) -> bool:
        """Whether running an iteration twice does no harm."""
        own = allocated(self._loop.body)
        outer = [use for use in uses(self._loop.body) if use.cell.buffer not in own]
        written = {use.cell.buffer for use in outer if use.writes}
        written |= may_alias if written & may_alias else set()
        return not any(isinstance(use.stmt, Reduce) if use.writes else use.cell.buffer in written for use in outer)

    def _edges(self, start: Expr, first: Expr, done: Expr, stop: Expr) -> Body:
        """One loop over `range(start, first)` and `range(done, stop)`."""
        loop, lanes = self._loop, self._edge_lanes
        if lanes == self._lanes and first is start and not self._limits.stops:  # One vector at most is left.
            return (If(Compare("lt", done, stop), _vector(loop.var, done, lanes, loop.body, _op("sub", stop, done))),)
        step, position = Var(f"{loop.name}_edge"), Var(f"{loop.name}_at")
        count, end = _ceil_div(_op("sub", stop, done), lanes), stop
        place = _op("add", done, _op("mul", step, lanes))
        if first is not start:
            leading = self._let("leading", _ceil_div(_op("sub", first, start), lanes))
            is_leading = Compare("lt", step, leading)
            base = Select(is_leading, start, _op("sub", done, _op("mul", leading, lanes)))
            count, end = _op("add", count, leading), Select(is_leading, first, stop)
            place = _op("add", base, _op("mul", step, lanes))
        vector = _vector(loop.var, position, lanes, loop.body, _op("sub", end, position))
        return (For(step, ZERO, count, (Let(position, Call("opaque", (place,), place.dtype)), *vector)),)
