"""Where a CPU keeps temporaries: small ones on the stack, and the others on the heap, allocated outside loops."""

from dataclasses import replace

from kscript.arith.convert import is_pure, to_poly
from kscript.ir.build import ZERO
from kscript.ir.nodes import Allocate, Binary, Body, Buffer, Const, For, Load, LoopKind, Stmt, While
from kscript.ir.traverse import find, has_fixed_shape, map_bodies, replace_buffers, rewrite_accesses
from kscript.lower.costs import is_tile
from kscript.lower.flatten import size_of
from kscript.lower.queries import LANE, allocated, constant_bytes, uses
from kscript.lower.scopes import Scope
from kscript.target import Target

_STACK_BYTES = 192 << 10  # in all; threads of the caller's may have little more than twice this
_LARGEST_ON_STACK = 64 << 10
_ALWAYS_ON_STACK = 64  # bytes, as in a scalar or a vector of them
_CONFLICTING_STRIDE = 1024  # bytes; rows this far apart share a few sets of the first cache


def lay_out_temporaries(body: Body, target: Target) -> Body:
    """A tile gets rows of whole registers. The rows of a larger buffer are kept from evicting each other."""
    buffers = allocated(body)
    orders = _lane_axes_last(body, {each for each in buffers if is_tile_sized(each, target) and not each.alignments})
    turned = {old: replace(old, shape=tuple(old.shape[axis] for axis in order)) for old, order in orders.items()}
    changed = {old: new for old in buffers if (new := _padded(turned.get(old, old), target)) is not old}

    def reorder(cell: Load) -> Load:
        if cell.buffer not in orders:
            return cell
        return Load(cell.buffer, tuple(cell.indices[axis] for axis in orders[cell.buffer]), cell.span)

    return replace_buffers(rewrite_accesses(body, reorder) if orders else body, changed) if changed else body


def _lane_axes_last(body: Body, tiles: set[Buffer]) -> dict[Buffer, list[int]]:
    """A new order of axes for each tile whose most deeply nested vector access runs along another than its last."""
    deepest: dict[Buffer, tuple[int, int]] = {}
    for use in uses(body) if tiles else ():
        lanes = {loop.var for loop in use.loops if loop.kind is LoopKind.VECTORIZED}
        if use.cell.buffer in tiles and lanes & use.variables:
            axis = max(axis for axis, index in enumerate(use.cell.indices) if lanes & to_poly(index).variables)
            deepest[use.cell.buffer] = max(deepest.get(use.cell.buffer, (0, 0)), (len(use.loops), axis))
    return {
        buffer: [*(other for other in range(len(buffer.shape)) if other != axis), axis]
        for buffer, (_, axis) in deepest.items()
        if axis != len(buffer.shape) - 1
    }


def is_tile_sized(buffer: Buffer, target: Target) -> bool:
    size = constant_bytes(buffer)
    return size is not None and size <= 2 * target.vector_registers * target.vector_bytes


def register_tiles(body: Body, target: Target) -> set[Buffer]:
    """The temporaries that can live in registers, because every index of theirs is a literal in the machine code."""
    tiles = {buffer for buffer in allocated(body) if is_tile_sized(buffer, target)}
    for use in uses(body) if tiles else ():
        if use.cell.buffer in tiles:
            literals = {LANE, *(loop.var for loop in use.loops if is_tile(loop, target))}
            if not use.variables <= literals or not is_pure(*use.cell.indices):
                tiles.remove(use.cell.buffer)
    return tiles


def picks_register(loop: For, tiles: set[Buffer]) -> bool:
    return any(use.cell.buffer in tiles and loop.var in use.variables for use in uses(loop.body))


def _padded(buffer: Buffer, target: Target) -> Buffer:
    if buffer.alignments or not buffer.shape or not isinstance(last := buffer.shape[-1], Const) or last.value < 1:
        return buffer
    row = int(last.value)
    if is_tile_sized(buffer, target):
        row = whole_registers(row, target.vector_bytes // buffer.dtype.bytes)
    elif len(buffer.shape) > 1 and row * buffer.dtype.bytes % _CONFLICTING_STRIDE == 0:
        row += target.line_bytes // buffer.dtype.bytes
    return buffer if row == last.value else replace(buffer, shape=(*buffer.shape[:-1], Const(row)))


def whole_registers(count: int, lanes: int) -> int:
    """`count` rounded up to a multiple of `lanes`, or to a power of two if it is less."""
    step = min(lanes, 1 << (count - 1).bit_length())
    return -(-count // step) * step


def place_temporaries(body: Body, scope: Scope) -> Body:
    """Afterwards the scope "local" means the stack."""
    buffers = dict.fromkeys(each.buffer for each in find(Allocate, body))
    sizes = {buffer: (to_poly(size_of(buffer)) * buffer.dtype.bytes).constant for buffer in buffers}
    stacked, room = set(), _STACK_BYTES
    for buffer, size in sorted(((b, size) for b, size in sizes.items() if size is not None), key=lambda pair: pair[1]):
        if size >= 0 and size <= max(min(room, _LARGEST_ON_STACK), _ALWAYS_ON_STACK):
            stacked.add(buffer)
            room -= size
    placed = {
        buffer: replace(buffer, scope="local") if buffer in stacked else _on_heap(buffer, scope) for buffer in buffers
    }
    return _allocated_early(replace_buffers(body, placed)) if placed else body


def _on_heap(buffer: Buffer, scope: Scope) -> Buffer:
    """A negative size belongs to code that does not run."""
    shape = tuple(
        extent if not is_pure(extent) or scope.proves(to_poly(extent)) else Binary("max", extent, ZERO)
        for extent in buffer.shape
    )
    return replace(buffer, scope="global", shape=shape)


def _allocated_early(body: Body) -> Body:
    """Move the heap's allocations out of the loops in `body`, or to the top of a parallel one."""

    def outermost(stmt: Stmt) -> Body:
        if not isinstance(stmt, (For, While)):
            return (map_bodies(stmt, _allocated_early),)
        return _without_allocations((stmt,), {}) if _is_parallel(stmt) else _with_allocations_around((stmt,))

    return tuple(new for stmt in body for new in outermost(stmt))


def _is_parallel(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL


def _with_allocations_around(body: Body) -> Body:
    moved: dict[Buffer, None] = {}
    body = _without_allocations(body, moved)
    for buffer in moved:
        body = (Allocate(buffer, body),)
    return body


def _without_allocations(body: Body, moved: dict[Buffer, None]) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, Allocate) and stmt.buffer.scope != "local" and has_fixed_shape(stmt.buffer):
            moved[stmt.buffer] = None
            result += _without_allocations(stmt.body, moved)
        elif _is_parallel(stmt):
            result.append(map_bodies(stmt, _with_allocations_around))
        else:
            result.append(map_bodies(stmt, lambda inner: _without_allocations(inner, moved)))
    return tuple(result)
