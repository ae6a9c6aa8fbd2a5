"""Vectorizes and unrolls the unmarked inner loops for which that is plainly right and pays.

LLVM's own optimiser would do the same, but it takes several times as long as all the rest of a build.
"""

from dataclasses import replace

from kscript.arith.convert import is_pure, to_expr, to_poly
from kscript.arith.poly import Atom, Factor, Poly, ceil_div
from kscript.ir.build import ZERO
from kscript.ir.nodes import Binary, Body, Buffer, Const, For, LoopKind, Reduce, Var
from kscript.ir.traverse import find
from kscript.lower.costs import instructions
from kscript.lower.flatten import offset_of
from kscript.lower.kinds import why_scalar
from kscript.lower.queries import Use, allocated, extent_of, is_regular, jumps, repeats, uses
from kscript.lower.scopes import Scope, rewrite_loops
from kscript.target import Target

_LEAST_LANES = 4
_LEAST_REDUCED_LANES = 16  # a shorter sum is better left to each lane of an outer loop
_MOST_UNROLLED_INSTRUCTIONS = 200
_MOST_UNROLLED_TRIPS = 16
_INSTRUCTIONS_PER_CHUNK = 8192  # of a parallel loop that is also vectorized


def infer_kinds(body: Body, scope: Scope, target: Target) -> Body:
    def infer(loop: For, scope: Scope) -> For:
        if loop.kind not in (LoopKind.SERIAL, LoopKind.PARALLEL) or repeats(loop.body):
            return loop
        if _suits_vectors(loop, scope):
            vectorized = replace(loop, kind=LoopKind.VECTORIZED)
            return _in_chunks(vectorized, scope, target) or loop if loop.kind is LoopKind.PARALLEL else vectorized
        trips = extent_of(loop)
        if loop.kind is LoopKind.SERIAL and trips is not None and trips <= _MOST_UNROLLED_TRIPS:
            if trips * instructions(loop.body, target) <= _MOST_UNROLLED_INSTRUCTIONS and not jumps(loop.body):
                return replace(loop, kind=LoopKind.UNROLLED) if scope.exact(loop.start) is not None else loop
        return loop

    return rewrite_loops(body, scope, infer)


def _suits_vectors(loop: For, scope: Scope) -> bool:
    trips = extent_of(loop)
    if scope.vector_loop or (trips is not None and trips < _LEAST_LANES):
        return False
    if not is_regular(loop.body) or why_scalar(loop):
        return False
    private, inner = allocated(loop.body), scope.inside(loop)
    by_buffer: dict[Buffer, list[Use]] = {}
    for use in uses(loop.body):
        if use.cell.buffer not in private:
            by_buffer.setdefault(use.cell.buffer, []).append(use)
            if step_of(use, loop.var, inner) not in (0, 1, -1):
                return False
    for group in by_buffer.values():
        if not any(use.writes for use in group) or _keep_apart(group, loop, inner):
            continue
        if not _only_reduce(group, loop) or (trips is not None and trips < _LEAST_REDUCED_LANES):
            return False
    return True


def step_of(use: Use, var: Var, scope: Scope) -> int | None:
    """How many elements the access moves on when `var` does, if that is a constant. A clamp counts as open."""
    if not is_pure(*use.cell.indices):
        return None
    form = _unclamped(offset_of(use.cell, scope), var).linear_in(var)
    return form and form[0].constant


def _unclamped(offset: Poly, var: Var) -> Poly:
    def opened(factor: Factor) -> Poly | None:
        if isinstance(factor, Var) or factor.kind not in ("min", "max"):
            return None
        moving = [arg for arg in factor.args if var in arg.variables]
        return _unclamped(moving[0], var) if len(moving) == 1 else None

    return offset.map_factors(opened) if any(isinstance(each, Atom) for each in offset.factors()) else offset


def _keep_apart(group: list[Use], loop: For, scope: Scope) -> bool:
    """Whether each iteration has cells of its own: one index, or else the offset, is the same rising one in all."""
    inner = {each.var for each in find(For, loop.body)}
    axes = [{to_poly(index) for index in axis} for axis in zip(*(use.cell.indices for use in group), strict=True)]
    for first, *others in (*axes, {offset_of(use.cell, scope) for use in group}):
        form = first.linear_in(loop.var)
        if not others and form and form[0].constant and first.variables.isdisjoint(inner):
            return not any(isinstance(use.stmt, Reduce) and use.stmt.atomic for use in group)
    return False


def _only_reduce(group: list[Use], loop: For) -> bool:
    reducers = {use.stmt.reducer if isinstance(use.stmt, Reduce) and use.writes else None for use in group}
    return len(reducers) == 1 and None not in reducers and not any(loop.var in use.variables for use in group)


def _in_chunks(loop: For, scope: Scope, target: Target) -> For | None:
    """A parallel loop over stretches of `loop`."""
    start, stop = scope.exact(loop.start), scope.exact(loop.stop)
    if start is None or stop is None:
        return None
    length = 1 << max((_INSTRUCTIONS_PER_CHUNK // max(instructions(loop.body, target), 4)).bit_length() - 1, 6)
    chunk = Var(f"{loop.name}_chunk")
    first = to_expr(start + Poly.of(chunk) * length)
    stretch = replace(loop, start=first, stop=Binary("min", Binary("add", first, Const(length)), loop.stop))
    return For(chunk, ZERO, to_expr(ceil_div(stop - start, length)), (stretch,), LoopKind.PARALLEL)
