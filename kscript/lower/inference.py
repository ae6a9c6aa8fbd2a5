"""Vectorizes and unrolls the unmarked inner loops for which that is plainly right and pays.

LLVM's own optimiser would do the same, but it takes several times as long as all the rest of a build.
"""

from dataclasses import replace

from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly, ceil_div
from kscript.ir.build import ONE, ZERO
from kscript.ir.nodes import Binary, Body, Buffer, Compare, Const, For, If, LoopKind, Reduce, Select, Stmt, Var
from kscript.ir.traverse import bound_inside, jumps, substitute
from kscript.lower.costs import instructions
from kscript.lower.flatten import offset_of, step_of
from kscript.lower.guards import guard_of
from kscript.lower.kinds import why_scalar
from kscript.lower.memory import is_tile_sized
from kscript.lower.queries import Use, allocated, extent_of, is_regular, repeats, uses
from kscript.lower.rows import by_rows, row_division
from kscript.lower.scopes import Scope, rewrite_loops
from kscript.target import Target

_LEAST_LANES = 4
_LEAST_REDUCED_LANES = 16  # a shorter sum is better left to each lane of an outer loop
_MOST_UNROLLED_INSTRUCTIONS = 200
_MOST_UNROLLED_TRIPS = 16
_INSTRUCTIONS_PER_CHUNK = 8192  # of a parallel loop that is also vectorized


def infer_kinds(body: Body, scope: Scope, target: Target) -> Body:
    small = {buffer for buffer in allocated(body) if is_tile_sized(buffer, target)}

    def infer(loop: For, scope: Scope) -> Stmt:
        if loop.kind is LoopKind.UNROLLED or repeats(loop.body):
            return loop
        division = row_division(loop, scope)
        if loop.kind is LoopKind.PARALLEL:
            if (division or _pivots(loop, scope) == set()) and (chunks := _in_chunks(loop, scope, target)):
                return replace(chunks[0], body=(infer(chunks[1], scope.inside(chunks[0])),))
            return loop
        if division:
            rows, columns = by_rows(loop, division, scope)
            runs = Compare("lt", loop.start, loop.stop)
            return If(runs, (replace(rows, body=(infer_plain(columns, scope.inside(rows)),)),))
        return infer_plain(loop, scope)

    def infer_plain(loop: For, scope: Scope) -> For:
        if loop.kind is LoopKind.SERIAL and (pivots := _pivots(loop, scope)) is not None and len(pivots) < 2:
            vector = replace(loop, kind=LoopKind.VECTORIZED)
            return _around(vector, *pivots) if pivots else vector
        if loop.kind is LoopKind.SERIAL and _suits_unrolling(loop, scope, target, small):
            return replace(loop, kind=LoopKind.UNROLLED)
        return loop

    return rewrite_loops(body, scope, infer)


def _suits_unrolling(loop: For, scope: Scope, target: Target, small: set[Buffer]) -> bool:
    trips = extent_of(loop)
    if trips is None or trips > _MOST_UNROLLED_TRIPS or scope.exact(loop.start) is None or jumps(loop.body):
        return False
    if trips * instructions(loop.body, target) > _MOST_UNROLLED_INSTRUCTIONS:
        return False
    # Rows of whole vectors gain nothing, unless that puts them in registers or lets them be transposed there.
    moved = [use for use in uses(loop.body) if loop.var in use.variables]
    has_rows = any(use.writes and any(each.kind is LoopKind.VECTORIZED for each in use.loops) for use in moved)
    inner = scope.inside(loop)
    return not has_rows or any(use.cell.buffer in small or step_of(use.cell, loop.var, inner) == 1 for use in moved)


def _pivots(loop: For, scope: Scope) -> set[Poly] | None:
    """None unless the loop suits vectors. Then the iterations that may write a cell which all the others read."""
    trips = extent_of(loop)
    if scope.vector_loop or (trips is not None and trips < _LEAST_LANES):
        return None
    if not is_regular(loop.body) or why_scalar(loop):
        return None
    private, inner = allocated(loop.body), scope.inside(loop)
    inner = inner.given(guard_of(loop.body, inner)[0])
    by_buffer: dict[Buffer, list[Use]] = {}
    for use in uses(loop.body):
        if use.cell.buffer not in private:
            by_buffer.setdefault(use.cell.buffer, []).append(use)
            if step_of(use.cell, loop.var, inner) not in (0, 1, -1):
                return None
    found: set[Poly] = set()
    for group in by_buffer.values():
        if not any(use.writes for use in group) or _keep_apart(group, loop, inner):
            continue
        if (pivots := _fixed_reads(group, loop, inner)) is not None:
            found |= pivots
        elif not _only_reduce(group, loop) or (trips is not None and trips < _LEAST_REDUCED_LANES):
            return None
    return found


def _keep_apart(group: list[Use], loop: For, scope: Scope) -> bool:
    """Whether each iteration has cells of its own: one index, or else the offset, is the same rising one in all."""
    inner = set(bound_inside(loop.body))
    axes = [{to_poly(index) for index in axis} for axis in zip(*(use.cell.indices for use in group), strict=True)]
    for first, *others in (*axes, {offset_of(use.cell, scope) for use in group}):
        form = first.linear_in(loop.var)
        if not others and form and form[0].constant and first.variables.isdisjoint(inner):
            return not any(isinstance(use.stmt, Reduce) and use.stmt.atomic for use in group)
    return False


def _fixed_reads(group: list[Use], loop: For, scope: Scope) -> set[Poly] | None:
    """The pivots, if the iterations keep apart along the last axis but for reads that stay put, as in elimination."""
    moving = [use for use in group if use.writes or loop.var in use.variables]
    ends = [scope.exact(use.cell.indices[-1]) if use.cell.indices else None for use in group]
    offsets = {end and end - Poly.of(loop.var) for use, end in zip(group, ends, strict=True) if use in moving}
    if (
        None in ends
        or len(offsets) > 1
        or scope.gap(loop.stop, loop.start) is None
        or (offset := offsets.pop()) is None
    ):
        return None
    pivots = {end - offset for use, end in zip(group, ends, strict=True) if end and use not in moving}
    changing = {loop.var, *bound_inside(loop.body)}
    if not _keep_apart(moving, loop, scope) or any(each.variables & changing for each in (offset, *pivots)):
        return None
    position = Poly.of(loop.var)
    return {each for each in pivots if not (scope.proves(position - each - 1) or scope.proves(each - position - 1))}


def _around(loop: For, pivot: Poly) -> For:
    """Three runs of the loop: before the pivot, for the pivot alone, and after it."""
    run, cut = Var(f"{loop.name}_run"), Var(f"{loop.name}_pivot")
    start = Select(Compare("eq", run, ZERO), loop.start, Binary("max", Binary("sub", cut, ONE), loop.start))
    stop = Select(Compare("eq", run, Const(2)), loop.stop, Binary("min", cut, loop.stop))
    (inner,) = substitute((replace(loop, start=start, stop=stop),), {cut: to_expr(pivot + Poly.of(run))})
    return For(run, ZERO, Const(3), (inner,))


def _only_reduce(group: list[Use], loop: For) -> bool:
    reducers = {use.stmt.reducer if isinstance(use.stmt, Reduce) and use.writes else None for use in group}
    return len(reducers) == 1 and None not in reducers and not any(loop.var in use.variables for use in group)


def _in_chunks(loop: For, scope: Scope, target: Target) -> tuple[For, For] | None:
    """A parallel loop over stretches of `loop`, and the loop over one stretch that is to be its body."""
    start, stop = scope.exact(loop.start), scope.exact(loop.stop)
    if start is None or stop is None:
        return None
    length = 1 << max((_INSTRUCTIONS_PER_CHUNK // max(instructions(loop.body, target), 4)).bit_length() - 1, 6)
    chunk = Var(f"{loop.name}_chunk")
    first = to_expr(start + Poly.of(chunk) * length)
    stretch = replace(loop, start=first, stop=Binary("min", Binary("add", first, Const(length)), loop.stop))
    chunks = For(chunk, ZERO, to_expr(ceil_div(stop - start, length)), (), LoopKind.PARALLEL)
    return chunks, replace(stretch, kind=LoopKind.SERIAL)
