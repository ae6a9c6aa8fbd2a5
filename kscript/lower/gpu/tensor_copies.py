"""Hopper's tensor copies (TMA): in a pipeline, one thread asks for each tile, and a memory barrier says it is there."""

from collections.abc import Sequence
from dataclasses import dataclass

from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly
from kscript.ir.build import TRUE, ZERO, conjuncts
from kscript.ir.dtypes import UINT64
from kscript.ir.launches import WIDEST_ACCESS
from kscript.ir.nodes import Allocate, Block, Body, Buffer, Const, Effect, Expr, For, Load, Select, Stmt, Store, Var
from kscript.ir.traverse import rewrite_statements, written_buffers
from kscript.lower.gpu.asynchronous import Stages, unwrapped
from kscript.lower.gpu.barriers import BARRIER
from kscript.lower.gpu.leaves import leaf, leaves, loops_in, scope_at
from kscript.lower.gpu.multiples import is_multiple
from kscript.lower.gpu.swizzle import Swizzled
from kscript.lower.gpu.threads import Threads
from kscript.lower.queries import constant_bytes
from kscript.lower.scopes import Scope

_MOST_AXES = 5
_TALLEST_BOX = 256


@dataclass(frozen=True, slots=True)
class _Box:
    """A tile is the cells of `source` from `origin` on, with zeros outside it."""

    tile: Swizzled
    source: Buffer
    origin: tuple[Poly, ...]
    extents: tuple[int, ...]


def use_tensor_copies(body: Body, tiles: Sequence[Swizzled], threads: Threads) -> Body:
    """Where the one loop of a launch is a pipeline that fills the tiles with plain copies of aligned arrays."""
    path = next(path for block, path in leaves(body) if tiles[0].buffer in written_buffers(block.body))
    loop = next((loop for loop in loops_in(path) if not threads.is_marker(loop)), None)
    if loop is None or loop.stages < 2:
        return body
    buffers, statements = unwrapped(loop.body)
    scope = scope_at(path[: path.index(loop) + 1], threads.scope)
    fills = [[stmt for stmt in statements if tile.buffer in written_buffers([stmt])] for tile in tiles]
    boxes = [_box(fill[0], tile, scope, threads) for fill, tile in zip(fills, tiles, strict=True) if len(fill) == 1]
    found = [box for box in boxes if box and box.source not in written_buffers(body)]
    if len(found) < len(tiles) or set(buffers) != {tile.buffer for tile in tiles}:
        return body
    compute = tuple(stmt for stmt in statements if [stmt] not in fills)
    pipeline = _pipelined(loop, found, compute, threads)
    return rewrite_statements(body, lambda stmt: pipeline if stmt is loop else stmt)


def _box(fill: Stmt, tile: Swizzled, scope: Scope, threads: Threads) -> _Box | None:
    """If the fill is a plain copy that only the edges of its source cut short."""
    (block, path), *others = leaves((fill,))
    match block:
        case Block(guard=(), body=(Store(indices=places, value=Select(inside, Load() as cell, Const(0))),)):
            pass
        case Block(guard=(), body=(Store(indices=places, value=Load() as cell),)):
            inside = TRUE
        case _:
            return None
    source, inner = cell.buffer, scope_at(path, scope)
    if (
        others
        or len(places) != 2
        or source.scope != "global"
        or source.strides
        or not 2 <= len(source.shape) <= _MOST_AXES
    ):
        return None
    indices, fixed = (
        list(map(to_poly, cell.indices)),
        {loop.var for loop in loops_in(path)} | set(map(threads.id, threads.axes)),
    )
    major = next((axis for axis in range(len(indices) - 1) if not indices[axis].variables.isdisjoint(fixed)), 0)
    offsets = {major: to_poly(places[0]), len(indices) - 1: to_poly(places[1])}
    origin = tuple(index - offsets.get(axis, 0) for axis, index in enumerate(indices))
    edges = [
        fact for index, size in zip(indices, source.shape, strict=True) for fact in (index, to_poly(size) - 1 - index)
    ]
    wanted = [inner.facts(term) for term in conjuncts(inside)]
    is_clipped = all(facts and inner.given(edges).proves(*facts) for facts in wanted)
    is_aligned = (
        is_multiple(to_poly(source.shape[-1]), WIDEST_ACCESS // source.dtype.bytes, scope) and not source.alignments
    )
    is_aligned = is_aligned and origin[-1] % (WIDEST_ACCESS // source.dtype.bytes) == 0
    if not (
        is_clipped
        and is_aligned
        and tile.height <= _TALLEST_BOX
        and all(at.variables.isdisjoint(fixed) and not at.has_data for at in origin)
    ):
        return None
    extents = {major: tile.height, len(indices) - 1: tile.width}
    return _Box(tile, source, origin, tuple(extents.get(axis, 1) for axis in range(len(indices))))


def _pipelined(loop: For, boxes: Sequence[_Box], compute: Body, threads: Threads) -> Body:
    stages = Stages(loop, compute)
    signals = Buffer("arrived", UINT64, (Const(loop.stages),), "shared")
    signal = Load(signals, (stages.slot,))
    size = sum(constant_bytes(box.tile.tile) or 0 for box in boxes)
    requests: list[Stmt] = [Effect("expect_bytes", (signal,), (Const(size),))]
    for box in boxes:
        for column in range(0, box.tile.length, box.tile.width):
            corner = (*box.origin[:-1], box.origin[-1] + column)
            cells = box.tile.start([Poly.of(0), Poly.of(column)]), signal, Load(box.source, (ZERO,) * len(corner))
            values: tuple[Expr, ...] = (*box.source.shape, *map(Const, box.extents), *map(to_expr, corner))
            requests.append(Effect("copy_tensor", cells, values))
    first, each = threads.first(threads.axes), Var("stage")
    start = For(each, ZERO, Const(loop.stages), (Effect("init_barrier", (Load(signals, (each,)),)),))
    parity = to_expr(stages.done // loop.stages % 2)
    arrival = (BARRIER,), (leaf(Effect("wait_barrier", (signal,), (parity,))),)
    body = stages.run([box.tile.tile for box in boxes], (leaf(*requests, guard=first),), (), *arrival, threads)
    threads.copies[signals] = frozenset()
    return (Allocate(signals, (leaf(start, Effect("fence_proxy"), guard=first), BARRIER, *body)),)
