"""Until threads are placed, a launch is a tree of loops and allocations whose leaves are blocks with no axes.

Every condition from the schedule is in a leaf's guard, so that a barrier can stand between any two statements.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from kscript.ir.build import conjuncts, is_const
from kscript.ir.nodes import Allocate, Block, Body, Buffer, Const, Expr, For, Load, LoopKind, Stmt, Unravel, Var
from kscript.ir.traverse import (
    all_expressions,
    map_bodies,
    replace_buffers,
    rewrite_accesses,
    rewrite_statements,
    substitute,
    variables,
    written_buffers,
)
from kscript.lower.queries import allocated
from kscript.lower.scopes import Scope, descend
from kscript.lower.simplify import simplify, simplify_expression
from kscript.lower.unblock import digits_of, in_range

Path = tuple[For | Allocate, ...]


def leaf(*body: Stmt, guard: Iterable[Expr] = ()) -> Block:
    return Block("", (), body, guard=tuple(guard))


def allocating(buffers: Iterable[Buffer], *body: Stmt) -> Body:
    for buffer in buffers:
        body = (Allocate(buffer, body),)
    return body


def open_blocks(body: Body) -> Body:
    """Inside a block, only `unroll` and `vectorize` keep their effect: it runs on one thread.

    A GPU has no use for `stream`, and from here on a streaming store is one that a pipeline fetches ahead.
    """

    def in_one_thread(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and stmt.kind in (LoopKind.THREAD, LoopKind.PARALLEL):
            return serial(stmt)
        return stmt

    def opened(stmt: Stmt) -> Stmt | Body:
        if isinstance(stmt, Block):
            inner = substitute(stmt.body, {axis.var: axis.binding for axis in stmt.axes})
            guard = tuple(term for condition in stmt.guard for term in conjuncts(condition))
            return replace(stmt, axes=(), body=rewrite_statements(inner, in_one_thread), guard=guard, streaming=False)
        if isinstance(stmt, Unravel):
            return guarded(substitute(stmt.body, digits_of(stmt)), in_range(stmt))
        return stmt

    return rewrite_statements(body, opened)


def serial(loop: For) -> For:
    return replace(loop, kind=LoopKind.SERIAL, thread_axis="")


def is_counted(loop: For) -> bool:
    return isinstance(loop.start, Const) and isinstance(loop.stop, Const)


def leaves(body: Body, path: Path = ()) -> Iterator[tuple[Block, Path]]:
    """Each leaf, with the loops and allocations around it."""
    for stmt in body:
        if isinstance(stmt, Block):
            yield stmt, path
        elif isinstance(stmt, (For, Allocate)):
            yield from leaves(stmt.body, (*path, stmt))


def map_leaves(body: Body, change: Callable[[Block, Path], Stmt | Body], path: Path = ()) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, (For, Allocate)):
            inner = map_leaves(stmt.body, change, (*path, stmt))
            result.append(stmt if inner == stmt.body else replace(stmt, body=inner))
        else:
            new = change(stmt, path) if isinstance(stmt, Block) else stmt
            result += new if isinstance(new, tuple) else (new,)
    return tuple(result)


def map_allocations(body: Body, change: Callable[[Allocate, Path], Stmt | Body], path: Path = ()) -> Body:
    """Those outside the leaves, inner ones first."""
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, (For, Allocate)):
            inside = (*path, stmt)
            stmt = map_bodies(stmt, lambda inner, inside=inside: map_allocations(inner, change, inside))  # type: ignore[misc]
        new = change(stmt, path) if isinstance(stmt, Allocate) else stmt
        result += new if isinstance(new, tuple) else (new,)
    return tuple(result)


def guarded(body: Body, conditions: Sequence[Expr]) -> Body:
    return map_leaves(body, lambda block, _: replace(block, guard=(*conditions, *block.guard))) if conditions else body


def loops_in(path: Path) -> list[For]:
    return [each for each in path if isinstance(each, For)]


def below(path: Path, buffer: Buffer) -> Path:
    """The part of `path` that is inside the allocation of `buffer`, which is all of it for a buffer from outside."""
    found = [depth for depth, each in enumerate(path) if isinstance(each, Allocate) and each.buffer is buffer]
    return path[found[0] + 1 :] if found else path


def scope_at(path: Path, scope: Scope, guard: Iterable[Expr] = ()) -> Scope:
    for loop in loops_in(path):
        scope = scope.inside(loop)
    for condition in guard:
        scope = scope.assuming(condition)
    return scope


def outputs(block: Block) -> list[Buffer]:
    own = allocated(block.body)
    return [buffer for buffer in written_buffers(block.body) if buffer not in own]


def depends_on(block: Block, path: Path) -> set[Var]:
    """The variables in a leaf's body and in the bounds of the loops of `path`."""
    bounds = (bound for loop in loops_in(path) for bound in (loop.start, loop.stop))
    return {expr for expr in all_expressions(block.body) if isinstance(expr, Var)} | variables(*bounds)


def with_leading_axes(body: Body, buffer: Buffer, axes: Sequence[tuple[Expr, Expr]]) -> tuple[Buffer, Body]:
    """Give `buffer` a copy for each value of some indices, each of which comes with its extent."""
    if not axes:
        return buffer, body
    alignments = tuple((axis + len(axes), factor, offset) for axis, factor, offset in buffer.alignments)
    wider = replace(buffer, shape=(*(extent for _, extent in axes), *buffer.shape), alignments=alignments)
    leading = tuple(index for index, _ in axes)

    def redirect(cell: Load) -> Load:
        return Load(wider, (*leading, *cell.indices), cell.span) if cell.buffer is buffer else cell

    return wider, replace_buffers(rewrite_accesses(body, redirect), {buffer: wider})


def tidy(body: Body, scope: Scope) -> Body:
    """Simplify, and drop the guards that always hold and the leaves that never run."""

    def prune(inner: Body, within: Scope) -> Body:
        result: list[Stmt] = []
        for stmt in inner:
            if not isinstance(stmt, Block):
                result.append(descend(stmt, within, prune))
                continue
            guard, known = [], within
            for condition in stmt.guard:
                if not is_const(condition := simplify_expression(condition, known), True):
                    guard.append(condition)
                    known = known.assuming(condition)
            if not any(is_const(condition, False) for condition in guard):
                result.append(replace(stmt, guard=tuple(guard)))
        return tuple(result)

    return simplify(prune(body, scope), scope)
