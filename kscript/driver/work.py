"""How much a kernel does at given sizes. Both arms of a branch count, and a loop counts as its middle iteration."""

from collections.abc import Callable, Collection, Mapping

from kscript.ir.evaluate import evaluate
from kscript.ir.nodes import Binary, Block, Body, Call, For, Reduce, Stmt, Var, While
from kscript.ir.traverse import bodies, expressions, subexpressions


def _total(body: Body, values: dict[Var, float], cost: Callable[[Stmt], int]) -> float:
    total = 0.0
    for stmt in body:
        repeats = 1
        if isinstance(stmt, While):
            raise KeyError(stmt)
        if isinstance(stmt, For):
            start, stop = evaluate(stmt.start, values), evaluate(stmt.stop, values)
            repeats, values[stmt.var] = max(stop - start, 0), (start + stop - 1) / 2
        if isinstance(stmt, Block):
            values.update({axis.var: evaluate(axis.binding, values) for axis in stmt.axes})
        total += cost(stmt) + repeats * sum(_total(inner, values, cost) for inner in bodies(stmt))
    return total


def _count(body: Body, sizes: Mapping[Var, int], cost: Callable[[Stmt], int]) -> float | None:
    try:
        return _total(body, dict(sizes), cost)
    except (KeyError, TypeError):  # a bound that comes from data, or that needs a whole index, as a shift does
        return None


def statements_run(body: Body, sizes: Mapping[Var, int]) -> float | None:
    """None where it depends on more than the sizes."""
    return _count(body, sizes, lambda stmt: 1)


def block_runs(body: Body, sizes: Mapping[Var, int], blocks: Collection[Block]) -> float | None:
    return _count(body, sizes, lambda stmt: stmt in blocks)


def _float_operations(stmt: Stmt) -> int:
    operations = [expr for expr in subexpressions(*expressions(stmt)) if isinstance(expr, (Binary, Call))]
    updates = stmt.cells if isinstance(stmt, Reduce) else ()
    return sum(expr.dtype.is_float for expr in (*operations, *updates))


def float_operations(body: Body, sizes: Mapping[Var, int]) -> float | None:
    """Each operator and each math function is one."""
    return _count(body, sizes, _float_operations)
