"""Changes to a blocked kernel as a whole."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache

from kscript.analysis.sites import CACHE_SIZE
from kscript.ir.dtypes import INT64
from kscript.ir.evaluate import evaluate
from kscript.ir.nodes import Binary, Block, Body, Buffer, Compare, Const, Expr, For, Function, Stmt, Unary, Unravel, Var
from kscript.ir.scalars import convert_number
from kscript.ir.traverse import (
    bodies,
    bottom_up,
    operands,
    replace_buffers,
    rewrite_expressions,
    rewrite_statements,
    substitute,
    substitution,
    variables,
)

Loops = tuple[For | Unravel, ...]


def map_blocks(body: Body, change: Callable[[Block, Loops], Stmt | Body | None], loops: Loops = ()) -> Body:
    """Replace each block, given the loops around it. Loops that are left empty go too."""
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, Block):
            new = change(stmt, loops)
            result += () if new is None else new if isinstance(new, tuple) else (new,)
        else:
            assert isinstance(stmt, (For, Unravel))
            if inner := map_blocks(stmt.body, change, (*loops, stmt)):
                result.append(stmt if inner == stmt.body else replace(stmt, body=inner))
    return tuple(result)


def replace_blocks(function: Function, blocks: Mapping[Block, Stmt | Body | None]) -> Function:
    return replace(function, body=map_blocks(function.body, lambda block, _: blocks.get(block, block)))


@lru_cache(CACHE_SIZE)
def _outline(stmt: Stmt) -> tuple[For | Unravel | Block, ...]:
    inner = tuple(each for body in bodies(stmt) for child in body for each in _outline(child))
    return (stmt, *inner) if isinstance(stmt, (For, Unravel, Block)) else inner


def blocks_in(body: Iterable[Stmt]) -> list[Block]:
    """In source order. Unlike `find`, this remembers the statements that a step leaves alone."""
    return [each for stmt in body for each in _outline(stmt) if isinstance(each, Block)]


def loops_in(body: Iterable[Stmt]) -> list[For]:
    return [each for stmt in body for each in _outline(stmt) if isinstance(each, For)]


def loop_variables(body: Body) -> list[Var]:
    """Of the loops at any depth and the parts of fused ones, in source order."""
    headers = (each for stmt in body for each in _outline(stmt) if not isinstance(each, Block))
    return [var for each in headers for var in ((each.var,) if isinstance(each, For) else each.parts)]


def rename_loops(body: Body, renamed: Mapping[Var, Var]) -> Body:
    def redeclare(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and stmt.var in renamed:
            return replace(stmt, var=renamed[stmt.var])
        if isinstance(stmt, Unravel) and any(part in renamed for part in stmt.parts):
            return replace(stmt, parts=tuple(renamed.get(part, part) for part in stmt.parts))
        return stmt

    return rewrite_statements(substitute(body, renamed), redeclare)


def fixed_names(function: Function) -> set[str]:
    """The names of the parameters and sizes."""
    lengths = (length for buffer in function.arguments for length in buffer.shape)
    return {param.name for param in function.params} | {size.name for size in variables(*lengths)}


def with_buffers(function: Function, buffers: Mapping[Buffer, Buffer]) -> Function:
    """Swap buffers for others of the same rank, wherever they are declared and used."""
    params = tuple(
        replace(param, value=buffers.get(param.value, param.value)) if isinstance(param.value, Buffer) else param
        for param in function.params
    )
    return replace(
        function,
        params=params,
        body=replace_buffers(function.body, buffers),
        temporaries=tuple(buffers.get(buffer, buffer) for buffer in function.temporaries),
        results=tuple(replace(result, buffer=buffers.get(result.buffer, result.buffer)) for result in function.results),
    )


def _fold(expr: Expr) -> Expr:
    is_exact = isinstance(expr, (Binary, Unary, Compare)) and operands(expr)[0].dtype is INT64
    if is_exact and all(isinstance(operand, Const) for operand in operands(expr)):
        return Const(convert_number(evaluate(expr, {}), expr.dtype), expr.dtype)
    return expr


def with_sizes(function: Function, sizes: Mapping[Var, int]) -> Function:
    """Fix some sizes, folding the arithmetic on them as the parser would have."""
    values: dict[Var, Expr] = {size: Const(value) for size, value in sizes.items()}
    fold = bottom_up(_fold)

    def fix(expr: Expr) -> Expr:
        return fold(substitution(values)(expr))

    resized = {
        buffer: replace(buffer, shape=tuple(map(fix, buffer.shape)))
        for buffer in (*function.arguments, *function.temporaries)
        if not variables(*buffer.shape).isdisjoint(sizes)
    }
    requires = tuple(replace(check, condition=fix(check.condition)) for check in function.requires)
    body = rewrite_expressions(substitute(function.body, values), fold)
    return with_buffers(replace(function, body=body, requires=requires), resized)
