"""Splitting and fusing loops. Both keep every iteration's turn."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from math import prod

from kscript.analysis.inits import init_depth
from kscript.analysis.rewrite import Loops
from kscript.analysis.sites import Unproved, root_context, row_major, sites
from kscript.arith.convert import to_condition, to_expr, to_poly
from kscript.arith.poly import Poly, ceil_div, maximum, product
from kscript.arith.simplify import simplify
from kscript.ir.build import ZERO
from kscript.ir.nodes import Body, Expr, For, Function, LoopKind, Unravel, Var
from kscript.ir.printer import expression
from kscript.ir.traverse import variables
from kscript.schedule.edit import path_to, rebind, replace_loop, whole_number
from kscript.schedule.primitive import Proposal, primitive

_MAX_PIECES = 16
_MAX_TILE = 1 << 40


def _extents(loop: For, factors: int | Sequence[int | None]) -> list[Poly]:
    listed = list(factors) if isinstance(factors, (list, tuple)) else [None, factors]
    if not 1 <= len(listed) <= _MAX_PIECES or listed.count(None) > 1:
        raise Unproved(f"the factors are a list of up to {_MAX_PIECES}, at most one of them None, not {factors!r}")
    known = [None if factor is None else whole_number(factor, "a factor") for factor in listed]
    size = whole_number(prod(filter(None, known)), "the product of the factors", most=_MAX_TILE)
    extent = to_poly(loop.stop) - to_poly(loop.start)
    return [ceil_div(extent, size) if factor is None else Poly.of(factor) for factor in known]


def _is_whole_fuse(loop: For) -> bool:
    """Whether the loop only feeds an `Unravel`, which skips the indices past its end by itself."""
    match loop.body:
        case (Unravel(index, _, extents),) if index is loop.var:
            return to_poly(loop.stop) == product([to_poly(extent) for extent in extents])
    return False


@primitive("split loop {loop}")
def split(kernel: Function, loop: For, factors: int | Sequence[int | None]) -> Proposal:
    """Replace a loop by nested ones with these extents, and return them. `None` stands for whatever is needed.

    A single integer is the inner extent. The factors need not divide the loop's extent.
    """
    path_to(kernel, loop)
    if loop.kind is LoopKind.THREAD:
        raise Unproved(f"it is bound to {loop.thread_axis}", hint="Split it first, and bind one of the pieces.")
    extents, context = _extents(loop, factors), root_context(kernel.requires)
    start, stop = to_poly(loop.start), to_poly(loop.stop)
    spare = product(extents) - (stop - start)
    if None not in (factors if isinstance(factors, (list, tuple)) else [None]) and not context.proves(spare):
        raise Unproved(
            f"the factors cover {product(extents).constant} iterations, but it has {expression(to_expr(stop - start))}",
            hint="Make one factor None.",
        )
    suffixes = ("o", "i") if len(extents) == 2 else range(len(extents))
    pieces = [Var(f"{loop.name}_{suffix}") for suffix in suffixes]
    value = start + row_major((piece, (Poly.of(0), extent)) for piece, extent in zip(pieces, extents, strict=True))
    is_even = context.proves(-spare) or _is_whole_fuse(loop)
    body = rebind(loop.body, {loop.var: to_expr(value)}, [] if is_even else [to_condition(stop - 1 - value)])
    marked = pieces[0 if loop.kind is LoopKind.PARALLEL else -1]
    for piece, extent in reversed(list(zip(pieces, extents, strict=True))):
        kind = loop.kind if piece is marked else LoopKind.SERIAL
        stores = loop.stores if piece is pieces[-1] else ()
        body = (For(piece, ZERO, to_expr(extent), body, kind, stores=stores, span=loop.span),)
    return Proposal(replace_loop(kernel, loop, body), pieces)


def _perfect_nest(kernel: Function, loops: Sequence[For]) -> Loops:
    """The loops from the first to the last, which must follow each other with no statement between."""
    path = path_to(kernel, loops[-1])
    nest = path[path.index(loops[0]) :] if loops[0] in path else ()
    if [stmt for stmt in nest if isinstance(stmt, For)] != list(loops):
        order = ", ".join(stmt.name for stmt in path if isinstance(stmt, For))
        raise Unproved("each must be directly inside the one before it", hint=f"The nest is {order}; reorder it first.")
    for outer, inner in pairwise(nest):
        if outer.body != (inner,):
            name = outer.name if isinstance(outer, For) else loops[0].name
            raise Unproved(f"loop {name} holds other statements too", hint="fission can give a block its own loops.")
    declared = {var for stmt in nest for var in ((stmt.var,) if isinstance(stmt, For) else stmt.parts)}
    for loop in loops:
        if needed := variables(loop.start, loop.stop) & declared:
            raise Unproved(f"the range of {loop.name} depends on {min(var.name for var in needed)}", loop.span)
    return nest


@primitive("fuse loops {loops}")
def fuse(kernel: Function, *loops: For) -> Proposal:
    """Replace directly nested loops, given outermost first, by one, and return it."""
    if not loops:
        raise Unproved("no loop was given")
    nest = _perfect_nest(kernel, loops)
    if len(loops) == 1:
        return Proposal(kernel, loops[0].var)
    kinds = {loop.kind for loop in loops} - {LoopKind.SERIAL}
    if len(kinds) > 1 or LoopKind.THREAD in kinds:
        raise Unproved("they are marked to run in different ways", hint="Fuse first, and mark the fused loop.")
    body: Body = loops[-1].body
    for between in reversed(nest):
        body = (replace(between, body=body),) if isinstance(between, Unravel) else body
    shifted = [loop for loop in loops if to_poly(loop.start).terms]
    offsets: dict[Var, Expr] = {loop.var: to_expr(Poly.of(loop.var) + to_poly(loop.start)) for loop in shifted}
    context = root_context(kernel.requires)
    extents = [simplify(maximum(to_poly(loop.stop) - to_poly(loop.start), Poly.of(0)), context) for loop in loops]
    fused = Var("_".join(loop.name for loop in loops)[:48] + "_fused")
    parts = Unravel(fused, tuple(loop.var for loop in loops), tuple(map(to_expr, extents)), rebind(body, offsets))
    kind = kinds.pop() if kinds else LoopKind.SERIAL
    new = For(fused, ZERO, to_expr(product(extents)), (parts,), kind, stores=loops[-1].stores, span=loops[0].span)
    # An init that ran between the loops now runs before all of them.
    depth = len(path_to(kernel, loops[0]))
    under = [site for site in sites(kernel) if site.block.init and site.depth_of(loops[0].var)]
    moves = any(depth <= init_depth(site) < depth + len(nest) - 1 for site in under)
    return Proposal(replace_loop(kernel, loops[0], new), fused, moves)
