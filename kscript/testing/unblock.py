"""Blocks written back as plain statements, with each init in front of its reduction loops."""

from dataclasses import replace

from kscript.ir.build import ZERO, all_of
from kscript.ir.nodes import Block, Body, Expr, For, If, Stmt, Unravel, Var
from kscript.ir.traverse import map_bodies, substitute, variables

_Path = tuple[For | Unravel, ...]


def without_blocks(body: Body) -> Body:
    inits: dict[Stmt, list[Stmt]] = {}

    def visit(inner: Body, path: _Path) -> Body:
        result: list[Stmt] = []
        for stmt in inner:
            if isinstance(stmt, Block):
                start, init = _init(stmt, path)
                inits.setdefault(start, []).extend(init)
                plain = _bound(stmt, stmt.body, stmt.guard)
            else:
                below = (*path, stmt) if isinstance(stmt, (For, Unravel)) else path
                plain = (map_bodies(stmt, lambda nested: visit(nested, below)),)  # noqa: B023
            result += (*inits.pop(stmt, ()), *plain)
        return tuple(result)

    return visit(body, ())


def _bound(block: Block, body: Body, guard: tuple[Expr, ...]) -> Body:
    plain = substitute(without_blocks(body), {axis.var: axis.binding for axis in block.axes})
    return (If(all_of(guard), plain),) if guard else plain


def _init(block: Block, path: _Path) -> tuple[Stmt, Body]:
    """The statement that the block's init goes in front of, and the init inside the loops that it still needs."""
    if not block.init:
        return block, ()
    reducing: set[Var] = variables(*(axis.binding for axis in block.axes if axis.kind == "R"))
    for loop in reversed(path):
        if isinstance(loop, Unravel) and reducing.intersection(loop.parts):
            reducing |= variables(loop.index)
    reducing &= {var for loop in path for var in _defined(loop)}
    init = _bound(block, block.init, tuple(term for term in block.guard if not variables(term) & reducing))
    first = next((n for n, loop in enumerate(path) if reducing.intersection(_defined(loop))), len(path))
    for loop in reversed(path[first:]):
        if not reducing.intersection(_defined(loop)):
            init = (replace(loop, body=init),)
        elif isinstance(loop, Unravel):
            for part, extent in reversed(list(zip(loop.parts, loop.extents, strict=True))):
                init = init if part in reducing else (For(part, ZERO, extent, init),)
    return (*path, block)[first], init


def _defined(loop: For | Unravel) -> tuple[Var, ...]:
    return (loop.var,) if isinstance(loop, For) else loop.parts
