"""Finds the updates that are reductions, and with them the kind of each axis."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from kscript.analysis.accesses import Access, accesses, writes
from kscript.analysis.conflicts import free_loops
from kscript.analysis.normalize.blocking import is_plain
from kscript.analysis.rewrite import Loops, map_blocks
from kscript.analysis.sites import CACHE_SIZE, root_context, site_of
from kscript.analysis.touches import touches
from kscript.arith.convert import to_poly
from kscript.arith.intervals import Context
from kscript.ir.equality import equal
from kscript.ir.nodes import (
    AxisKind,
    Block,
    Body,
    Buffer,
    Cast,
    For,
    Function,
    If,
    Load,
    Reduce,
    Stmt,
    Store,
    Var,
)
from kscript.ir.traverse import bodies, expressions, rewrite_statements, subexpressions, variables, written_buffers
from kscript.ir.updates import as_update


@lru_cache(CACHE_SIZE)
def _update(stmt: Stmt) -> Reduce | None:
    return stmt if isinstance(stmt, Reduce) else as_update(stmt)


@lru_cache(CACHE_SIZE)
def _reducers(stmt: Stmt) -> dict[Buffer, str]:
    """For each buffer in the statement, its reducer if it is only ever updated with one, or else nothing."""
    found: dict[Buffer, str] = {}

    def note(pairs: Iterable[tuple[Buffer, str]]) -> None:
        for buffer, reducer in pairs:
            found[buffer] = reducer if found.get(buffer, reducer) == reducer else ""

    if update := _update(stmt):
        note((cell.buffer, update.reducer) for cell in update.cells)
        roots = (*update.values, *(index for cell in update.cells for index in cell.indices))
    else:
        note([(stmt.buffer, "")] if isinstance(stmt, Store) else [])
        for child in (child for body in bodies(stmt) for child in body):
            note(_reducers(child).items())
        roots = expressions(stmt)
    note((expr.buffer, "") for expr in subexpressions(*roots) if isinstance(expr, Load))
    return found


def _only_updated(buffer: Buffer, within: Stmt) -> bool:
    return bool(_reducers(within).get(buffer))


def _as_arg_update(stmt: Stmt, loop: For) -> Reduce | None:
    """`if x > best: best = x; where = i`, with `i` counting up in `loop`."""
    if not isinstance(stmt, If) or stmt.otherwise or len(stmt.then) != 2:
        return None
    for best, where in (stmt.then, stmt.then[::-1]):
        update = as_update(If(stmt.condition, (best,)))
        if update is None or not isinstance(where, Store) or not where.buffer.dtype.is_integer:
            continue
        position = where.value.value if isinstance(where.value, Cast) and where.value.dtype.bits >= 32 else where.value
        cells = (*update.cells, Load(where.buffer, where.indices, where.span))
        if position is loop.var and loop.var not in variables(*cells) and cells[0].buffer is not where.buffer:
            return Reduce(update.reducer, cells, (*update.values, where.value))
    return None


def _starts_low(cell: Load, loop: For, earlier: Body) -> bool:
    """Whether `cell` is set to no more than the loop's start, so that preferring the lower index never changes it."""
    setter = next((stmt for stmt in reversed(earlier) if cell.buffer in written_buffers([stmt])), None)
    store = setter.body[0] if isinstance(setter, Block) and is_plain(setter) and len(setter.body) == 1 else None
    if not isinstance(store, Store) or not equal(Load(store.buffer, store.indices), cell):
        return False
    first = to_poly(store.value.value if isinstance(store.value, Cast) else store.value)
    lead = (to_poly(loop.start) - first).constant
    return lead is not None and lead >= 0 and (cell.dtype.kind == "int" or Context().proves(first))


def _mark_in(loop: For, earlier: Body) -> For:
    def mark(stmt: Stmt) -> Stmt:
        update = _as_arg_update(stmt, loop)
        return update if update and _starts_low(update.cells[1], loop, earlier) else stmt

    for position, child in enumerate(loop.body):
        if (
            isinstance(child, Block)
            and is_plain(child)
            and (body := rewrite_statements(child.body, mark)) != child.body
        ):
            marked = replace(loop, body=(*loop.body[:position], replace(child, body=body), *loop.body[position + 1 :]))
            cells = [touch for touch in touches(body) if touch.update and len(touch.update.cells) == 2]
            others = [use for stmt in loop.body if stmt is not child for use in _reducers(stmt)]
            if len(cells) == 2 and all(_only_updated(t.buffer, marked) and t.buffer not in others for t in cells):
                loop = marked
    return loop


def mark_arg_reductions(function: Function) -> Function:
    def visit(body: Body) -> Body:
        done: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, For):
                inner = visit(stmt.body)
                stmt = _mark_in(stmt if inner == stmt.body else replace(stmt, body=inner), tuple(done))
            done.append(stmt)
        return tuple(done)

    return replace(function, body=visit(function.body))


def _repeating(write: Access) -> tuple[Var, ...]:
    """The axes and own loops along which the write may come back to a cell."""
    private = write.touch.private_depth
    return free_loops(write, write, 0 if private is None else len(write.site.path) + private) or ()


def _infer_kind(loop: Stmt, repeated: list[Access]) -> AxisKind:
    updates = [write.touch.buffer for write in repeated if write.touch.update]
    if not repeated:
        return "S"
    return "R" if updates and all(_only_updated(buffer, loop) for buffer in updates) else "O"


def _with_kinds(block: Block, loops: Loops, written: list[Access]) -> Block:
    around = {loop.var: loop for loop in loops if isinstance(loop, For)}
    axes = []
    for axis in block.axes:
        repeated = [write for write in written if axis.var in _repeating(write)]
        if not is_plain(block):  # a declared kind stands unless the axis plainly picks nothing
            repeated = [write for write in repeated if axis.var not in variables(*write.touch.indices)] and repeated
        if axis.kind == "S" and repeated:
            feeding = [loop for var, loop in around.items() if var in variables(axis.binding)]
            kind = _infer_kind(feeding[0] if feeding else block, repeated)
            axis = replace(axis, kind="O" if block.init else kind)
        axes.append(axis)
    return block if tuple(axes) == block.axes else replace(block, axes=tuple(axes))


def with_reductions(block: Block, loops: Loops, root: Context) -> Block:
    originals: dict[Stmt, Stmt] = {}

    def propose(stmt: Stmt) -> Stmt:
        update = _update(stmt)
        if update is None or update is stmt:
            return stmt
        originals[update] = stmt
        return update

    proposed = rewrite_statements(block.body, propose)
    written = writes(accesses(site_of(replace(block, body=proposed), (), root).domain))
    block = _with_kinds(block, loops, written)
    reducing = {axis.var for axis in block.axes if axis.kind == "R"}
    for write in written:
        scopes = [loop for loop in write.touch.place.loops if loop.var in _repeating(write)]
        # A reduction of one term, as rfactor and specialize leave, is known by its init or by a declared axis.
        is_declared = write.touch.buffer in written_buffers(block.init) or (
            not is_plain(block) and reducing - variables(*write.touch.indices)
        )
        over_block: list[Stmt] = (
            [replace(block, init=())] if is_declared or reducing.intersection(_repeating(write)) else []
        )
        if write.touch.update and any(_only_updated(write.touch.buffer, scope) for scope in (*scopes, *over_block)):
            originals.pop(write.touch.update, None)
    body = rewrite_statements(proposed, lambda stmt: originals.get(stmt, stmt)) if originals else proposed
    return block if body == block.body else replace(block, body=body)


def find_reductions(function: Function) -> Function:
    root = root_context(function.requires)
    return replace(function, body=map_blocks(function.body, lambda block, loops: with_reductions(block, loops, root)))
