"""Sliding windows: a temporary that `store_at` keeps across a loop is a ring of rows, of which only new ones are made.

Where that cannot be shown to give the same cells, each iteration goes on computing its whole window.
"""

from collections.abc import Iterator
from dataclasses import replace

from kscript.arith.convert import is_pure, to_condition, to_facts, to_poly
from kscript.arith.poly import Poly, minimum
from kscript.ir.build import all_of, is_const
from kscript.ir.nodes import Allocate, Binary, Block, Body, Buffer, Const, For, Load, LoopKind, Stmt, Var
from kscript.ir.traverse import (
    bodies,
    expressions,
    find,
    map_bodies,
    read_buffers,
    rewrite_accesses,
    rewrite_statements,
    variables,
    written_buffers,
)
from kscript.lower.queries import allocated, uses
from kscript.lower.temporaries import allocate_around_users

Path = tuple[Stmt, ...]


def slide_windows(body: Body, kept: frozenset[Buffer] = frozenset()) -> Body:
    """`body` is in blocks, with its temporaries allocated. `kept` are those that a loop around it stores."""

    def visit(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, For):
            return stmt if isinstance(stmt, Block) else map_bodies(stmt, lambda inner: slide_windows(inner, kept))
        loop = replace(stmt, body=slide_windows(stmt.body, kept | set(stmt.stores)), stores=())
        rings, unsteady = [], _unsteady(loop) if kept else set()
        for buffer in _allocated_here(loop.body) if loop.kind is LoopKind.SERIAL else ():
            if buffer in kept - unsteady and (slid := _slid(loop, buffer)):
                loop = slid
                rings.append(buffer)
        return allocate_around_users((loop,), rings)[0]

    return tuple(map(visit, body)) if kept or any(loop.stores for loop in find(For, body)) else body


def _allocated_here(body: Body) -> list[Buffer]:
    return [each for stmt in body if isinstance(stmt, Allocate) for each in (stmt.buffer, *_allocated_here(stmt.body))]


def _unsteady(loop: For) -> set[Buffer]:
    """The buffers for which a later iteration may compute a cell differently, as the loop changes what it is from."""
    blocks = find(Block, loop.body)
    repeating = (block for block in blocks if any(axis.kind == "O" for axis in block.axes))
    found = set(written_buffers(loop.body)) - allocated(loop.body) | set(written_buffers(repeating))
    while more := set(written_buffers(block for block in blocks if found & set(read_buffers([block])))) - found:
        found |= more
    return found


def _writers(body: Body, buffer: Buffer, path: Path) -> Iterator[tuple[Block, Path]]:
    for stmt in body:
        if not isinstance(stmt, Block):
            yield from (found for inner in bodies(stmt) for found in _writers(inner, buffer, (*path, stmt)))
        elif buffer in written_buffers(stmt.body):
            yield stmt, path


def _slid(loop: For, buffer: Buffer) -> For | None:
    """The loop without the buffer's `Allocate`, if every writer slides along the same axis by the same step."""
    writers = list(_writers(loop.body, buffer, ()))
    for axis, size in enumerate(buffer.shape):
        slides = {block: _slide_of(block, path, loop, buffer, axis) for block, path in writers}
        steps = {slide and slide[1] for slide in slides.values()}
        if isinstance(size, Const) and len(steps) == 1 and (step := steps.pop()) and step < size.value:
            break
    else:
        return None
    known_rows = minimum(Poly.of(loop.var) - to_poly(loop.start), Poly.of(1)) * (int(size.value) - step)

    def rewrite(stmt: Stmt) -> Stmt | Body:
        if isinstance(stmt, Block) and (slide := slides.get(stmt)):
            return replace(stmt, guard=(*stmt.guard, to_condition(Poly.of(slide[0]) - known_rows)))
        return stmt.body if isinstance(stmt, Allocate) and stmt.buffer is buffer else stmt

    def in_ring(cell: Load) -> Load:
        if cell.buffer is not buffer:
            return cell
        row = Binary("mod", Binary("add", cell.indices[axis], Binary("mul", loop.var, Const(step))), size)
        return Load(buffer, (*cell.indices[:axis], row, *cell.indices[axis + 1 :]), cell.span)

    return replace(loop, body=rewrite_accesses(rewrite_statements(loop.body, rewrite), in_ring))


def _slide_of(block: Block, path: Path, loop: For, buffer: Buffer, axis: int) -> tuple[Var, int] | None:
    """The loop over the rows that `block` writes, and the step, if its row `n` was row `n + step` an iteration ago."""
    bindings = {each.var: to_poly(each.binding) for each in block.axes}
    written = [use.cell for use in uses(block.body) if use.writes and use.cell.buffer not in allocated(block.body)]
    cells = {tuple(to_poly(index).substitute(bindings) for index in cell.indices) for cell in written}
    if len(cells) != 1 or any(cell.buffer is not buffer or not is_pure(*cell.indices) for cell in written):
        return None
    cell = cells.pop()
    rows = next((stmt for stmt in path if isinstance(stmt, For) and cell[axis] == Poly.of(stmt.var)), None)
    if rows is None or rows.kind is LoopKind.VECTORIZED or not is_const(rows.start, 0):
        return None
    moving = {loop.var, rows.var}
    others = (*cell[:axis], *cell[axis + 1 :], *(to_poly(expr) for stmt in path for expr in expressions(stmt)))
    if to_poly(rows.stop) != to_poly(buffer.shape[axis]) or any(moving & other.variables for other in others):
        return None
    step = next((value.terms.get((loop.var,), 0) for value in bindings.values() if rows.var in value.variables), 0)
    earlier = {loop.var: Poly.of(loop.var) - 1, rows.var: Poly.of(rows.var) + step}
    facts = to_facts(all_of(condition for condition in block.guard if moving & variables(condition)))
    if step <= 0 or facts is None or any(value.substitute(earlier) != value for value in bindings.values()):
        return None
    margins = [(fact.substitute(earlier) - fact).constant for fact in facts]
    return (rows.var, step) if all(margin is not None and margin >= 0 for margin in margins) else None
