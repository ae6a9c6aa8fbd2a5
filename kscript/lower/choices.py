"""In vector code a choice between values is a blend, which is much cheaper than the masks that a branch needs."""

from dataclasses import replace

from kscript.arith.convert import is_pure, to_poly
from kscript.ir.nodes import Body, If, Let, Load, Reduce, Select, Stmt, Store, Var
from kscript.ir.traverse import (
    bottom_up,
    expressions,
    map_expressions,
    reads_memory,
    rewrite_statements,
    subexpressions,
)
from kscript.lower.queries import is_in_range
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
    """Read the cells on both sides of a choice that depends on data, where they exist whatever it is."""
    result: list[Stmt] = []
    for stmt in body:
        if scope.vector_loop and isinstance(stmt, (Store, Reduce, If)):
            values = {load: Var(load.buffer.name, load.dtype) for load in _lazy_loads(stmt) if is_in_range(load, scope)}
            if values:
                result += [Let(var, load) for load, var in values.items()]
                stmt = _with_values(stmt, values)
        result.append(descend(stmt, scope, load_eagerly))
    return tuple(result)


def _lazy_loads(stmt: Stmt) -> list[Load]:
    choices = [expr for expr in subexpressions(*expressions(stmt)) if isinstance(expr, Select)]
    sides = [side for choice in choices if reads_memory(choice.condition) for side in (choice.then, choice.otherwise)]
    cells = stmt.cells if isinstance(stmt, Reduce) else ()
    loads = (expr for expr in subexpressions(*sides) if isinstance(expr, Load))
    return [load for load in loads if is_pure(*load.indices) and load not in cells]


def _with_values(stmt: Stmt, values: dict[Load, Var]) -> Stmt:
    return map_expressions(stmt, bottom_up(lambda expr: values.get(expr, expr) if isinstance(expr, Load) else expr))
