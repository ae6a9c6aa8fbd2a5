"""Nests in which each iteration of the outer loops gets a thread of its own."""

from collections.abc import Sequence

from kscript.auto.gpu.binding import across_threads, box_among, copies_that_fit, fused, lanes_for, threads_for
from kscript.auto.lanes import by_stride, crossing_loop, flat_suffix
from kscript.auto.nest import Nest, extent_of, names, volume
from kscript.auto.patterns import is_contiguous, step
from kscript.auto.planner import Planner
from kscript.ir.launches import WARP
from kscript.ir.nodes import For

_TILE_BYTES = 256  # in one row of a tile that is transposed
_TILE_ROWS_AT_ONCE = 8
_MOST_SHARED_BYTES = 40 << 10


def coalescing_order(plan: Planner, nest: Nest, loops: Sequence[For]) -> list[For]:
    """Reorder the loops so that the last walks memory most directly. Without those that cannot be fused."""
    order = by_stride(nest, loops)
    if order != list(loops):
        plan.sch.reorder(*names(order))
    return box_among(order)


def thread_for_each(plan: Planner, nest: Nest, loops: Sequence[For], in_one_block: bool = False) -> None:
    sch, order = plan.sch, coalescing_order(plan, nest, loops)
    lanes = lanes_for(nest, order[-1]) if len(nest.loops) == len(order) else 1
    threads = plan.knob(f"{nest.sites[0].block.name}.threads", threads_for(volume(order) // lanes), (64, 128, 256, 512))
    if lanes == 1 or len(flat_suffix(nest, order)) == len(order):
        outer = across_threads(plan, fused(plan, names(order)), threads, lanes)
    else:
        vectors, lane = sch.split(order[-1].name, lanes)
        sch.vectorize(lane)
        outer = across_threads(plan, fused(plan, [*names(order[:-1]), vectors]), threads)
    if not in_one_block:
        sch.bind(outer, "blockIdx.x")


def transposes(plan: Planner, nest: Nest) -> bool:
    """If the nest reads along one loop and writes along another, turn tiles in shared memory."""
    stores = [access for access in nest.arrays if access.touch.writes]
    along = [loop for loop in nest.chain if all(is_contiguous(store, loop.var) for store in stores)]
    crossing = crossing_loop(nest, nest.chain, along[-1]) if along and len(nest.sites) == 1 else None
    if crossing is None or any((extent_of(loop).constant or WARP) < WARP // 2 for loop in (along[-1], crossing)):
        return False
    sch, block, columns = plan.sch, nest.sites[0].block.name, along[-1]
    turned = {
        access.touch.buffer: None
        for access in nest.arrays
        if is_contiguous(access, crossing.var) and (step(access, columns.var) or 0) != 0
    }
    side = plan.knob(f"{block}.side", min(max(_TILE_BYTES // nest.element_bytes // len(turned), WARP), 64), (32, 64))
    with plan.all_or_nothing():
        others = names(loop for loop in by_stride(nest, nest.chain) if loop not in (columns, crossing))
        row_tile, row, row_thread = sch.split(crossing.name, [None, side // _TILE_ROWS_AT_ONCE, _TILE_ROWS_AT_ONCE])
        column_tile, column, column_thread = sch.split(columns.name, [None, max(side // WARP, 1), WARP])
        sch.reorder(*others, row_tile, column_tile, row_thread, column_thread, row, column)
        sch.bind(row_thread, "threadIdx.y")
        sch.bind(column_thread, "threadIdx.x")
        tiles = [sch.cache_read(block, buffer.name, "shared") for buffer in turned]
        for buffer, tile in zip(turned, tiles, strict=True):
            sch.compute_at(tile, column_thread)
            reads = [access for access in nest.arrays if access.touch.buffer is buffer]
            axis = next(axis for axis, index in enumerate(reads[0].indices) if columns.var in index.variables)
            # An odd number of words between rows puts the cells of a column in different banks.
            word = max(4 // buffer.dtype.bytes, 1)
            sch.storage_align(tile, tile, axis, 2 * word, word)
        sch.unroll(row)
        sch.unroll(column)
        sch.bind(fused(plan, [*others, row_tile, column_tile]), "blockIdx.x")
        copies_that_fit(plan, tiles, _MOST_SHARED_BYTES)
        return True
    return False
