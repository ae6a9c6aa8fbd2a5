"""A recurrence that treats its first step apart runs that step in front of its loop.

The other steps are then all alike, and LLVM hands each result to the next in a register.
"""

from dataclasses import replace

from kscript.arith.convert import to_expr
from kscript.arith.poly import Poly
from kscript.ir.nodes import Body, Compare, For, If, LoopKind, Stmt
from kscript.ir.traverse import all_expressions, jumps, substitute, variables
from kscript.lower.queries import repeats, uses
from kscript.lower.scopes import Scope, rewrite_loops
from kscript.lower.simplify import simplify


def peel_first_steps(body: Body, scope: Scope) -> Body:
    def peel(loop: For, scope: Scope) -> Stmt:
        if loop.kind is not LoopKind.SERIAL or scope.vector_loop or repeats(loop.body) or jumps(loop.body):
            return loop
        written = {use.cell.buffer for use in uses(loop.body) if use.writes}
        if not any(not use.writes and use.cell.buffer in written for use in uses(loop.body)):
            return loop
        tests = _tests(loop.body, loop)
        if not tests or (start := scope.exact(loop.start)) is None or scope.exact(loop.stop) is None:
            return loop
        later = simplify(loop.body, scope.inside(loop).given([Poly.of(loop.var) - start - 1]))
        if _tests(later, loop) == tests:
            return loop
        first = substitute(loop.body, {loop.var: loop.start})
        return If(Compare("lt", loop.start, loop.stop), (*first, replace(loop, start=to_expr(start + 1), body=later)))

    return rewrite_loops(body, scope, peel)


def _tests(body: Body, loop: For) -> int:
    """How many comparisons mention the loop's variable."""
    return sum(isinstance(expr, Compare) and loop.var in variables(expr) for expr in all_expressions(body))
