"""The steps that all the rules for a GPU take."""

from collections.abc import Collection, Iterable, Sequence

from kscript.analysis.accesses import Access
from kscript.analysis.inits import hoist_inits
from kscript.analysis.storage import placements
from kscript.arith.convert import to_poly
from kscript.arith.poly import Poly, product
from kscript.auto.nest import Nest, extent_of, is_box
from kscript.auto.patterns import operations, step
from kscript.auto.planner import Planner
from kscript.errors import ScheduleError
from kscript.ir.launches import WARP, WIDEST_ACCESS
from kscript.ir.nodes import For, While
from kscript.ir.traverse import find

THREADS = 256
_PADDING_BYTES = 4 << 10
_HEAVY_OPERATIONS = 120  # past which memory is no longer the limit


def fused(plan: Planner, loops: Sequence[str]) -> str:
    return plan.sch.fuse(*loops) if len(loops) > 1 else loops[0]


def box_among(loops: Sequence[For]) -> list[For]:
    """The outer loops, as far as they can be fused."""
    return next(list(loops[:count]) for count in range(len(loops), -1, -1) if is_box(loops[:count]))


def threads_for(count: Poly, most: int = THREADS) -> int:
    """Whole warps, and no more of them than a known count can use."""
    return most if count.constant is None else min(max(1 << (count.constant - 1).bit_length(), WARP), most)


def lanes_for(nest: Nest, loop: For) -> int:
    """How many adjacent iterations each thread should take, so that its accesses are 128 bits wide."""
    moving = [access for access in nest.arrays if nest.under(access, loop) and step(access, loop.var) == 1]
    bodies = [site.block.body for site in nest.sites]
    if not moving or any(find(For, body) or find(While, body) for body in bodies):
        return 1
    if sum(map(operations, bodies)) > _HEAVY_OPERATIONS or any(access.touch.buffer.strides for access in moving):
        return 1
    lanes = WIDEST_ACCESS // max(access.touch.buffer.dtype.bytes for access in moving)
    extent = extent_of(loop).constant
    return lanes if extent is None else min(lanes, max(extent & -extent, 1 if extent < 64 else lanes))


def rows_are_aligned(plan: Planner, accesses: Iterable[Access], lanes: int) -> bool:
    """Whether each row of these arrays starts at a multiple of `lanes`. Code for such sizes needs no tests for that."""
    buffers = [access.touch.buffer for access in accesses]
    lengths = dict.fromkeys(to_poly(buffer.shape[-1]) for buffer in buffers if buffer.shape)
    excess = sum((length % lanes for length in lengths), Poly.of(0))
    return not any(buffer.strides for buffer in buffers) and plan.at_least(-excess, 0)


def across_threads(plan: Planner, loop: str, threads: int, lanes: int = 1, axis: str = "threadIdx.x") -> str:
    """Give adjacent iterations to adjacent threads, and return the loop that is left around them."""
    if lanes == 1:
        outer, thread = plan.sch.split(loop, threads)
    else:
        outer, thread, lane = plan.sch.split(loop, [None, threads, lanes])
        plan.sch.vectorize(lane)
    plan.sch.bind(thread, axis)
    return str(outer)


def copies_that_fit(plan: Planner, tiles: Collection[str], room: int) -> int:
    """How many times these temporaries fit in `room` bytes. If not once, the rule in progress is given up."""
    placed = placements(hoist_inits(plan.sch.function))
    sizes = (
        product(list(map(to_poly, at.extents))) * each.dtype.bytes for each, at in placed.items() if each.name in tiles
    )
    total = sum(sizes, Poly.of(0)).constant
    usable = min(room, plan.target.shared_bytes - _PADDING_BYTES)
    if total is None or total > usable:
        raise ScheduleError("the tiles do not fit in shared memory")
    return usable // max(total, 1)
