"""In vector code, a loop over a window that moves with the lanes counts offsets, which are the same in every lane."""

from dataclasses import replace

from kscript.analysis.regions import window_of
from kscript.arith.convert import to_expr
from kscript.arith.poly import Atom, Poly
from kscript.ir.build import ZERO
from kscript.ir.nodes import Body, For, LoopKind, Var
from kscript.ir.traverse import jumps, substitute, variables
from kscript.lower.guards import under
from kscript.lower.scopes import Scope, rewrite_loops
from kscript.lower.simplify import simplify


def count_offsets(body: Body, scope: Scope) -> Body:
    return rewrite_loops(body, scope, _over_offsets)


def _over_offsets(loop: For, scope: Scope) -> For:
    lanes = scope.vector_loop
    if lanes is None or loop.kind is not LoopKind.SERIAL or lanes.var not in variables(loop.start, loop.stop):
        return loop
    start, stop = scope.exact(loop.start), scope.exact(loop.stop)
    if start is None or stop is None or jumps(loop.body) or (window := window_of(start, stop)) is None:
        return loop
    first, length = window
    if not scope.proves(start - first, first + length - stop):
        return loop
    offsets = replace(loop, var=Var(f"{loop.name}_offset"), start=ZERO, stop=to_expr(length))
    position = first + Poly.of(offsets.var)
    limits = [*(position - low for low in _ends(start, "max")), *(high - 1 - position for high in _ends(stop, "min"))]
    body = under(limits, substitute(loop.body, {loop.var: to_expr(position)}))
    return replace(offsets, body=simplify(body, scope.inside(offsets)))


def _ends(bound: Poly, kind: str) -> tuple[Poly, ...]:
    """The limits that a clamped bound stands for."""
    atom = (bound - bound.offset).factor
    return tuple(arg + bound.offset for arg in atom.args) if isinstance(atom, Atom) and atom.kind == kind else (bound,)
