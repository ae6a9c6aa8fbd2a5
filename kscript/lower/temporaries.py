"""Each temporary shrinks to the part that is needed at a time, and is allocated around the statements that use it."""

from collections.abc import Sequence
from dataclasses import replace

from kscript.analysis.storage import Placement, placements
from kscript.arith.convert import is_pure
from kscript.ir.build import is_const
from kscript.ir.nodes import Allocate, Binary, Body, Buffer, For, Function, Let, Load, Stmt, Unravel, Var
from kscript.ir.traverse import replace_buffers, rewrite_accesses, rewrite_statements
from kscript.lower.queries import uses


def allocate_temporaries(function: Function) -> Body:
    """The kernel's body, still in blocks. Its inits must have been hoisted."""
    placed = placements(function)
    body = rewrite_statements(function.body, _with_sizes_bound)
    if not placed:
        return body
    checked = {use.cell.buffer for use in uses(body) if not is_pure(*use.cell.indices)}
    axes = {buffer: _kept_axes(buffer, place, buffer in checked) for buffer, place in placed.items()}
    shrunk = {buffer: _shrunk(buffer, place, axes[buffer]) for buffer, place in placed.items()}
    homes: dict[Var | None, list[Buffer]] = {}
    for buffer, place in placed.items():
        homes.setdefault(place.loop.var if place.loop else None, []).append(shrunk[buffer])

    def redirect(cell: Load) -> Load:
        if cell.buffer not in placed:
            return cell
        pairs = [(cell.indices[axis], placed[cell.buffer].starts[axis]) for axis in axes[cell.buffer]]
        indices = tuple(index if is_const(start, 0) else Binary("sub", index, start) for index, start in pairs)
        return Load(shrunk[cell.buffer], indices, cell.span)

    def house(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and (stmt.var in homes or stmt.stores):
            stores = tuple(shrunk[buffer] for buffer in stmt.stores if buffer in shrunk)
            return replace(stmt, body=allocate_around_users(stmt.body, homes.get(stmt.var, [])), stores=stores)
        return stmt

    body = rewrite_statements(rewrite_accesses(body, redirect), house)
    return allocate_around_users(body, homes.get(None, []))


def _with_sizes_bound(stmt: Stmt) -> Stmt | Body:
    """A size that comes from data is read once, so that no shape mentions memory."""
    if not isinstance(stmt, Allocate) or is_pure(*stmt.buffer.shape):
        return stmt
    sizes = [Let(Var(f"{stmt.buffer.name}_size"), extent) for extent in stmt.buffer.shape]
    buffer = replace(stmt.buffer, shape=tuple(size.var for size in sizes))
    return *sizes, Allocate(buffer, replace_buffers(stmt.body, {stmt.buffer: buffer}))


def _kept_axes(buffer: Buffer, place: Placement, is_checked: bool) -> list[int]:
    """An axis of one cell goes, unless its index has a check to make or its stride an alignment to keep."""
    keep_all = is_checked or bool(buffer.alignments)
    return [axis for axis, extent in enumerate(place.extents) if keep_all or not is_const(extent, 1)]


def _shrunk(buffer: Buffer, place: Placement, axes: Sequence[int]) -> Buffer:
    return replace(buffer, shape=tuple(place.extents[axis] for axis in axes))


def allocate_around_users(body: Body, buffers: Sequence[Buffer]) -> Body:
    """Wrap each buffer's `Allocate` around the run of statements from its first user to its last."""
    groups = [(stmt, {use.cell.buffer for use in uses([stmt])}) for stmt in body] if buffers else []

    def users(buffer: Buffer) -> slice:
        positions = [position for position, (_, used) in enumerate(groups) if buffer in used]
        return slice(positions[0], positions[-1] + 1) if positions else slice(0, 0)

    for buffer in sorted(buffers, key=lambda buffer: len(groups[users(buffer)])):
        if run := groups[where := users(buffer)]:
            allocation = _allocation(buffer, tuple(stmt for stmt, _ in run))
            groups[where] = [(allocation, set().union(*(used for _, used in run)))]
    return tuple(stmt for stmt, _ in groups) if buffers else body


def _allocation(buffer: Buffer, users: Body) -> Stmt:
    match users:
        case (Unravel() as unravel,):
            return replace(unravel, body=allocate_around_users(unravel.body, [buffer]))
    return Allocate(buffer, users)
