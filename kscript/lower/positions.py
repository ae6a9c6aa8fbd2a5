"""A vectorized search for the best value and its position counts positions in 32 bits, a stretch at a time.

With 64 bits the positions would take twice the registers of the values, and each step would have to widen its mask.
"""

from dataclasses import replace

from kscript.arith.convert import is_pure, to_expr, to_poly
from kscript.arith.poly import Poly, ceil_div
from kscript.ir.build import ZERO
from kscript.ir.dtypes import INT32, INT64
from kscript.ir.nodes import (
    Allocate,
    Binary,
    Body,
    Buffer,
    Cast,
    Compare,
    Const,
    For,
    If,
    Load,
    LoopKind,
    Reduce,
    Select,
    Stmt,
    Store,
    Var,
)
from kscript.ir.reducers import REDUCERS
from kscript.ir.traverse import bound_inside, find, jumps, rewrite_statements
from kscript.lower.queries import allocated, is_spelled_out, uses
from kscript.lower.scopes import Scope, rewrite_loops

_STRETCH = 1 << 23


def narrow_positions(body: Body, scope: Scope) -> Body:
    has_search = any(len(update.cells) == 2 for update in find(Reduce, body))
    return rewrite_loops(body, scope, _narrowed) if has_search else body


def _narrowed(loop: For, scope: Scope) -> Stmt | Body:
    is_in_lanes = scope.vector_loop is not None
    if not (is_in_lanes or loop.kind is LoopKind.VECTORIZED) or (extent := scope.gap(loop.stop, loop.start)) is None:
        return loop
    if jumps(loop.body) or (not is_in_lanes and is_spelled_out(loop) and scope.proves(-extent + 64)):
        return loop
    search = next((update for update in find(Reduce, loop.body) if _is_search(update, loop, scope)), None)
    if search is None:
        return loop
    stretch = Var(f"{loop.name}_stretch")
    is_short = scope.proves(-extent + _STRETCH)
    first = loop.start if is_short else Binary("add", loop.start, Binary("mul", stretch, Const(_STRETCH)))
    last = loop.stop if is_short else Binary("min", Binary("add", first, Const(_STRETCH)), loop.stop)
    cells = tuple(
        Load(Buffer(name, dtype, ()), ()) for name, dtype in (("best", search.values[0].dtype), ("place", INT32))
    )
    identity = REDUCERS[search.reducer].identity([cell.dtype for cell in cells])
    narrow = Reduce(search.reducer, cells, (search.values[0], Cast(INT32, Binary("sub", loop.var, first))))
    step = _in_order(narrow, identity) if is_in_lanes else (narrow,)
    inner = rewrite_statements(loop.body, lambda stmt: step if stmt is search else stmt)
    offset = Binary("add", first, to_expr(to_poly(search.values[1]) - Poly.of(loop.var)))
    joined = replace(search, values=(cells[0], Binary("add", Cast(INT64, cells[1]), offset)))
    body: Body = (
        *(Store(cell.buffer, (), item) for cell, item in zip(cells, identity, strict=True)),
        replace(loop, start=first, stop=last, body=inner),
        If(Compare("ne", cells[1], identity[1]), (joined,)),
    )
    for cell in cells:
        body = (Allocate(cell.buffer, body),)
    return body if is_short else For(stretch, ZERO, to_expr(ceil_div(extent, _STRETCH)), body)


def _in_order(update: Reduce, identity: tuple[Const, ...]) -> Body:
    """A lane that meets its positions in rising order need not wait for a comparison of them."""
    (best, place), (value, position) = update.cells, update.values
    beats = Compare("gt" if update.reducer == "greatest" else "lt", value, best)
    first_tie = Binary("min", place, Select(Compare("eq", value, identity[0]), position, identity[1]))
    return Store(place.buffer, (), Select(beats, position, first_tie)), Store(
        best.buffer, (), Select(beats, value, best)
    )


def _is_search(update: Reduce, loop: For, scope: Scope) -> bool:
    """Whether the position rises with the loop, and nothing else in the loop has a say in the cells."""
    if len(update.cells) != 2 or update.values[0].dtype.bytes > INT32.bytes:
        return False
    position, buffers = scope.exact(update.values[1]), {cell.buffer for cell in update.cells}
    changing = {loop.var, *bound_inside(loop.body)}
    if position is None or not changing.isdisjoint((position - Poly.of(loop.var)).variables):
        return False
    touching = [use for use in uses(loop.body) if use.cell.buffer in buffers]
    return buffers.isdisjoint(allocated(loop.body)) and all(
        use.stmt is update and use.writes and is_pure(*use.cell.indices) and changing.isdisjoint(use.variables)
        for use in touching
    )
