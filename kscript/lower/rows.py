"""An innermost loop whose indices divide its variable, as after `fuse` or a blocked layout, runs row by row."""

from dataclasses import replace

from kscript.arith.convert import is_pure, to_expr, to_poly
from kscript.arith.poly import Atom, Poly
from kscript.arith.simplify import simplify as simplify_poly
from kscript.ir.build import ONE, ZERO
from kscript.ir.nodes import Binary, For, Var
from kscript.ir.traverse import bound_inside, jumps, substitute
from kscript.lower.flatten import offset_of
from kscript.lower.guards import guard_of, hoist_guards, trim, under
from kscript.lower.interior import wrapped_index
from kscript.lower.queries import extent_of, uses
from kscript.lower.scopes import Scope
from kscript.lower.simplify import simplify

_SHORTEST_ROW = 8  # shorter constant ones are cheap to divide by, and their lanes can be shuffled into place


def row_division(loop: For, scope: Scope) -> Atom | None:
    """A division of `loop.var + offset` by a row's length that is left in an address."""
    if scope.gap(loop.stop, loop.start) is None or jumps(loop.body):
        return None
    inner = scope.inside(loop)
    inner = inner.given(guard_of(loop.body, inner)[0])
    changing = set(bound_inside(loop.body))
    for use in uses(loop.body):
        pending = list(offset_of(use.cell, inner).factors()) if is_pure(*use.cell.indices) else []
        while pending:
            atom = pending.pop()
            if isinstance(atom, Atom) and loop.var in atom.variables:
                pending += (factor for arg in atom.args for factor in arg.factors())
                if atom.kind in ("floordiv", "mod") and changing.isdisjoint(atom.variables):
                    if _is_row_division(atom, loop, inner):
                        return atom
    return None


def _is_row_division(atom: Atom, loop: For, scope: Scope) -> bool:
    value, length = atom.args
    form = value.linear_in(loop.var)
    if form is None or form[0] != 1 or loop.var in length.variables or scope.exact(to_expr(Poly.of(atom))) is None:
        return False
    if wrapped_index(value, length, scope):
        return False
    if length.constant is None:
        return scope.proves(length - 1)
    return length.constant >= _SHORTEST_ROW and (extent_of(loop) or length.constant) >= _SHORTEST_ROW


def by_rows(loop: For, division: Atom, scope: Scope) -> tuple[For, For]:
    """The loop over rows, and the loop over one row's columns that is to be its body."""
    value, length = division.args
    offset = value - Poly.of(loop.var)
    loop = trim(loop, scope)
    start, stop = to_poly(loop.start), to_poly(loop.stop)
    row, column = Var(f"{loop.name}_row"), Var(f"{loop.name}_column")
    position = Poly.of(row) * length + Poly.of(column) - offset
    body = under([position - start, stop - 1 - position], substitute(loop.body, {loop.var: to_expr(position)}))
    first, last = (to_expr(simplify_poly((end + offset) // length, scope.context)) for end in (start, stop - 1))
    rows = For(row, first, Binary("add", last, ONE), ())
    columns = replace(loop, var=column, start=ZERO, stop=to_expr(length))
    inner = scope.inside(rows).inside(columns)
    return rows, replace(columns, body=hoist_guards(simplify(body, inner), inner))
