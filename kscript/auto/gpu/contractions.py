"""Matrix products, convolutions and their kin: each block computes a tile of results from tiles in shared memory."""

from dataclasses import dataclass

from kscript.analysis.accesses import Access
from kscript.analysis.products import as_matrix, factors_of
from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly
from kscript.auto.contractions import Contraction, epilogues_of, pairings
from kscript.auto.gpu.binding import copies_that_fit, fused, rows_are_aligned
from kscript.auto.nest import Nest, extent_of, is_box, names, volume
from kscript.auto.patterns import distance, is_contiguous, mentions, operations
from kscript.auto.planner import Planner
from kscript.ir.dtypes import FLOAT32
from kscript.ir.launches import WIDEST_ACCESS
from kscript.ir.nodes import Binary, For, Load, Reduce, Var
from kscript.ir.tensor_cores import best_product
from kscript.lower.gpu.pipeline import lower
from kscript.schedule.caches import distinct_reads
from kscript.schedule.edit import site_for

_FEWEST = 8  # rows and columns that are worth a tile
_MANY_RESULTS = 1 << 21  # enough for large tiles to fill a GPU
_LARGEST_WINDOW = 27
_TILE_DEPTH = 48  # at most, counting the cells of a window
_LONGEST_SIDE = 256
_PIECE_DEPTH = 512
_HEAVY_OPERATIONS = 12
_ROOM = 64 << 10  # shared bytes for a block's tiles, which lets a few blocks share a processor


@dataclass(frozen=True, slots=True)
class _Tiling:
    """`rows` and `columns` are each a count of workers and of their cells. A worker is a thread, or a few warps."""

    rows: tuple[int, int]
    columns: tuple[int, int]
    depth: int
    stages: int
    intrinsic: str = ""
    repeats: int = 1  # of a thread's columns, a whole row of threads apart


def find_contraction(nest: Nest) -> Contraction | None:
    def nearness(way: Contraction) -> tuple[float, float]:
        return distance(way.result, way.columns.var), distance(way.result, way.rows.var)

    ways = [way for site in nest.sites if is_box(nest.loops_of(site)) for way in pairings(nest, site)]
    wide = [
        way for way in ways if all((extent_of(lp).constant or _FEWEST) >= _FEWEST for lp in (way.rows, way.columns))
    ]
    return min(wide, key=nearness, default=None)


def _deepest(way: Contraction) -> For:
    """The reduction loop that tiles are cut from: a long one, and if possible one that walks along memory."""

    def merit(loop: For) -> tuple[int, int]:
        return min(extent_of(loop).constant or 64, 64), sum(
            is_contiguous(read, loop.var) for read in way.panels + way.others
        )

    return max(way.reducing, key=merit)


def _window(way: Contraction, depth: For) -> list[For]:
    """The other reduction loops, if they are short enough to run inside a tile."""
    rest = [loop for loop in way.reducing if loop is not depth]
    return rest if (volume(rest).constant or _LARGEST_WINDOW + 1) <= _LARGEST_WINDOW else []


def _fitting(loop: For, most: int, least: int) -> int:
    """A power of two for the side of a tile, halved while that would leave much less of the last tile empty."""
    extent, side = extent_of(loop).constant, most
    while extent is not None and side > least and -extent % side >= side // 2 and extent < 4 * side:
        side //= 2
    return side


def _intrinsic_for(plan: Planner, way: Contraction, depth: For) -> str:
    found = factors_of(way.site.block.body)
    if found is None or found[0].dtype.bits != 32 or (len(way.others), len(way.panels)) != (1, 1):
        return ""
    for read, loop in ((way.others[0], way.rows), (way.panels[0], way.columns)):
        if not as_matrix(Load(read.touch.buffer, tuple(map(to_expr, read.indices))), (loop.var, depth.var)):
            return ""
    return best_product(plan.target)


def _is_plain(way: Contraction) -> bool:
    """Whether it is a product of two float32 matrices, of which the second needs no turning."""
    match way.site.block.body:
        case (Reduce("add", _, (Binary("mul", Load(), Load()) as product,)),) if product.dtype is FLOAT32:
            return len(way.reducing) == 1 and is_contiguous(way.panels[0], way.columns.var)
    return False


def _tiling(plan: Planner, way: Contraction, depth: For, intrinsic: str, is_large: bool) -> _Tiling:
    name, height = way.site.block.name, _fitting(way.rows, 128 if is_large else 64, 16)
    width = _fitting(way.columns, 256 if is_large and intrinsic == "wgmma" else 128 if is_large else 64, 16)
    height, width = plan.knob(f"{name}.rows", height, (64, 128)), plan.knob(f"{name}.columns", width, (64, 128))
    if intrinsic == "wgmma":
        return _Tiling((max(height // 64, 1), 64), (1, max(width, 64)), 64, 4, intrinsic)
    if intrinsic:
        warps = (2, 4) if height * width > 64 * 128 else (min(height // 16, 2), min(width // 16, 2))
        return _Tiling((warps[0], height // warps[0]), (warps[1], width // warps[1]), 32, 4, intrinsic)
    lanes, along = min(WIDEST_ACCESS // way.result.touch.buffer.dtype.bytes, 4), min(height // 2, 16)
    across = min(width // lanes, 16)
    # 16 x 8 sums in a thread take a third fewer reads of shared memory than 8 x 8, but leave few registers spare.
    if _is_plain(way) and (height, width) == (128, 128):
        along = plan.knob(f"{name}.row_threads", 8, (16,))
    deep = _fitting(depth, 1 << min(_TILE_DEPTH // (volume(_window(way, depth)).constant or 1), 16).bit_length() - 1, 1)
    return _Tiling((along, height // along), (across, lanes), deep, 3, repeats=width // lanes // across)


def _fills_tiles(extent: Poly) -> bool:
    """Whether it is a multiple of any tile's side, or a size that may be larger than all of them."""
    return extent % _LONGEST_SIDE == 0 or (isinstance(extent.factor, Var) and extent.factor.role == "size")


def contract_in_pieces(plan: Planner, way: Contraction) -> bool:
    """Make a long sum with too few results to fill a GPU into a batch of short ones, and a nest that adds those up."""
    depth, results = _deepest(way), volume(way.spatial)
    if len(way.reducing) > 1 or _intrinsic_for(plan, way, depth):  # Tensor cores cannot take the last, short piece.
        return False
    if plan.at_least(extent_of(depth) - results // 16, 8 * _PIECE_DEPTH, usually=False):
        with plan.all_or_nothing():
            plan.sch.rfactor(plan.sch.split(depth.name, _PIECE_DEPTH)[0], 0)
            plan.separate(way.site.block.name, 0)
            return True
    return False


def schedule_contraction(plan: Planner, nest: Nest, way: Contraction) -> bool:
    """The nest must hold this block alone."""
    depth, is_light = _deepest(way), operations(way.site.block.body) <= _HEAVY_OPERATIONS
    is_large = (
        is_light and way.result.touch.buffer.dtype.bytes <= 4 and plan.at_least(volume(way.spatial), _MANY_RESULTS)
    )
    best, extents = _intrinsic_for(plan, way, depth), list(map(extent_of, (way.rows, way.columns, depth)))
    for intrinsic in dict.fromkeys((best, best and "mma", "")):
        with plan.all_or_nothing():
            _tile(plan, way, depth, _tiling(plan, way, depth, intrinsic, is_large))
            if intrinsic and (plan.sch.function.requires or not all(map(_fills_tiles, extents))):
                lower(plan.sch.function, plan.target)  # A tile shrinks to a short array, and may then not serve.
            return True
    return False


def _tile(plan: Planner, way: Contraction, depth: For, tiling: _Tiling) -> None:
    sch, block, operands = plan.sch, way.site.block.name, way.others + way.panels
    lanes = WIDEST_ACCESS // min(read.touch.buffer.dtype.bytes for read in operands)
    is_aligned = len(way.reducing) == 1 and rows_are_aligned(plan, [*operands, way.result], min(lanes, 8))
    batch = names(loop for loop in way.spatial if loop not in (way.rows, way.columns))
    rest = [loop for loop in way.reducing if loop is not depth]
    window = [] if tiling.intrinsic else _window(way, depth)

    row_tile, row_worker, row = sch.split(way.rows.name, [None, *tiling.rows])
    column_tile, repeat, column_worker, column = sch.split(way.columns.name, [None, tiling.repeats, *tiling.columns])
    slab, step = sch.split(depth.name, tiling.depth)
    slabs = [*names(loop for loop in rest if loop not in window), slab]
    inner = [row, column, step] if tiling.intrinsic else [step, *names(window), row, column]
    sch.reorder(*batch, row_tile, column_tile, repeat, row_worker, column_worker, *slabs, *inner)
    slab = fused(plan, slabs)
    sch.bind(row_worker, "threadIdx.z" if tiling.intrinsic else "threadIdx.y")
    sch.bind(column_worker, "threadIdx.y" if tiling.intrinsic else "threadIdx.x")
    if tiling.repeats > 1:
        sch.bind(repeat, "vthread.x")

    _write_results(plan, way, column_worker, is_aligned and not tiling.intrinsic)
    tiles = [_fetch(plan, way, read, slab, tiling, is_aligned) for read in operands]
    stages = min(
        copies_that_fit(plan, tiles, plan.target.shared_bytes if tiling.intrinsic == "wgmma" else _ROOM), tiling.stages
    )
    if tiling.intrinsic:
        sch.tensorize(row, tiling.intrinsic)
    else:
        # Four steps at a time read 128 bits of each row, and more would only take longer to compile.
        if not window and tiling.depth > 4:
            step = sch.split(step, 4)[1]
        for loop in (*(names(window[-1:]) or [step]), row, column):
            sch.unroll(loop)
    if (stages := plan.knob(f"{block}.stages", stages, range(1, stages + 1))) > 1:
        sch.pipeline(slab, stages)
    sch.bind(fused(plan, [*batch, row_tile, column_tile]), "blockIdx.x")
    plan.done.add(block)


def _write_results(plan: Planner, way: Contraction, home: str, is_wide: bool) -> None:
    """Keep the sums in registers, and apply from there the elementwise blocks that follow."""
    sch, block, result = plan.sch, way.site.block.name, way.result.touch.buffer
    following = epilogues_of(plan, block)
    is_private = bool(following) and result.scope == "local" and bool(way.site.block.init)
    for name in following if is_private else [sch.cache_write(block, result.name, "local"), *following]:
        if name in following and not plan.attempt("reverse_compute_at", name, home):
            return
        if name not in following:
            sch.reverse_compute_at(name, home)
        if is_wide and sch.get_loops(name)[-1] != home:
            plan.attempt("vectorize", sch.get_loops(name)[-1])
        plan.done.add(name)


def _fetch(plan: Planner, way: Contraction, read: Access, slab: str, tiling: _Tiling, is_aligned: bool) -> str:
    sch, buffer = plan.sch, read.touch.buffer
    block = site_for(sch.function, way.site.block.name).block  # Another read of the buffer may be cached by now.
    which = distinct_reads(block, buffer).index(tuple(map(to_poly, read.touch.indices)))
    tile = sch.cache_read(way.site.block.name, buffer.name, "shared", which)
    plan.done.add(tile)
    columns = [axis for axis, index in enumerate(read.indices) if way.columns.var in index.variables]
    is_turned = not tiling.intrinsic and mentions(read, way.columns.var) and columns[-1] != len(read.indices) - 1
    if is_turned:  # so that adjacent threads read adjacent cells
        cell = [f"i{axis}" for axis in range(len(read.indices))]
        order = sorted(cell, key=lambda name: name == cell[columns[-1]])
        sch.transform_layout(tile, tile, f"lambda {', '.join(cell)}: [{', '.join(order)}]")
        sch.storage_align(tile, tile, len(cell) - 2, 8, 4)
    sch.compute_at(tile, slab)
    last, lanes = sch.get_loops(tile)[-1], min(WIDEST_ACCESS // buffer.dtype.bytes, 8)
    if is_aligned and not is_turned and last != slab and extent_of(plan.loop(last)) % lanes == 0:
        sch.vectorize(sch.split(last, lanes)[1])
    return str(tile)
