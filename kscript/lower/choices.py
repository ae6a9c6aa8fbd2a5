"""In vector code a choice between values is a blend, which is much cheaper than the masks that a branch needs."""

from dataclasses import replace

from kscript.arith.convert import is_pure, to_poly
from kscript.ir.nodes import Body, For, If, Let, Load, Prefetch, Reduce, Select, Stmt, Store, Var, While
from kscript.ir.traverse import (
    bottom_up,
    bound_inside,
    expressions,
    jumps,
    map_expressions,
    reads_memory,
    rewrite_expressions,
    rewrite_statements,
    subexpressions,
    variables,
    written_buffers,
)
from kscript.lower.queries import allocated, is_in_range, uses
from kscript.lower.scopes import Scope, descend


def merge_branches(body: Body) -> Body:
    """`if c: x = a` with `else: x = b` becomes `x = a if c else b`."""

    def merge(stmt: Stmt) -> Stmt:
        match stmt:
            case If(condition, (Store() as first,), (Store() as second,)) if first.buffer is second.buffer:
                is_same = list(map(to_poly, first.indices)) == list(map(to_poly, second.indices))
                if is_same and is_pure(*first.indices, *second.indices):
                    return replace(first, value=Select(condition, first.value, second.value))
        return stmt

    return rewrite_statements(body, merge)


def load_eagerly(body: Body, scope: Scope) -> Body:
    """Read cells ahead of the data that decides whether they are wanted, where they exist whatever it decides."""
    result: list[Stmt] = []
    for stmt in body:
        if scope.vector_loop:
            values = {load: Var(load.buffer.name, load.dtype) for load in _masked(stmt) if is_in_range(load, scope)}
            if values:
                result += [Let(var, load) for load, var in values.items()]
                stmt = _with_values(stmt, values)
        result.append(descend(stmt, scope, load_eagerly))
    return tuple(result)


def _masked(stmt: Stmt) -> list[Load]:
    """The loads that data would mask, and that give the same value just before the statement."""
    fixed: Body
    if isinstance(stmt, While) or (isinstance(stmt, For) and jumps(stmt.body)):
        found, fixed = [use.cell for use in uses([stmt]) if not isinstance(use.stmt, Prefetch)], (stmt,)
    elif isinstance(stmt, (Store, Reduce, If)):
        choices = [expr for expr in subexpressions(*expressions(stmt)) if isinstance(expr, Select)]
        sides = [side for each in choices if reads_memory(each.condition) for side in (each.then, each.otherwise)]
        found, fixed = [expr for expr in subexpressions(*sides) if isinstance(expr, Load)], ()
        fixed += (stmt,) if isinstance(stmt, Reduce) else ()
    else:
        return []
    changing = {*bound_inside(fixed), *written_buffers(fixed), *allocated(fixed)}
    return [load for load in found if is_pure(*load.indices) and changing.isdisjoint({load.buffer, *variables(load)})]


def _with_values(stmt: Stmt, values: dict[Load, Var]) -> Stmt:
    change = bottom_up(lambda expr: values.get(expr, expr) if isinstance(expr, Load) else expr)
    return map_expressions(stmt, change) if isinstance(stmt, If) else rewrite_expressions((stmt,), change)[0]
