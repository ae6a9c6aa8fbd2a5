"""Loops whose iterations are independent: which runs across the lanes of a vector, and which on threads."""

from collections.abc import Sequence
from itertools import pairwise

from kscript.analysis.accesses import uses_by_buffer
from kscript.analysis.inits import hoist_inits
from kscript.analysis.touches import touches
from kscript.arith.convert import to_poly
from kscript.arith.poly import Atom, Poly, product
from kscript.auto.nest import Nest, extent_of, is_box, names, volume
from kscript.auto.patterns import SCATTERED, distance, is_contiguous, lane_cost, mentions, step
from kscript.auto.planner import TASK_OPERATIONS, Planner
from kscript.ir.nodes import Block, For, Load, Reduce, Store, While
from kscript.ir.traverse import all_expressions, find, operands

_UNROLLED_OPERATIONS = 200
_TRANSPOSE_BLOCK = 64
_LIGHT_OPERATIONS = 4


def by_stride(nest: Nest, loops: Sequence[For]) -> list[For]:
    """In the order that walks memory most directly: longest steps first."""

    def reach(loop: For) -> tuple[bool, float]:
        moving = [access for access in nest.arrays if mentions(access, loop.var)]
        weights = [nest.repeats(access) * (2 if access.touch.writes else 1) for access in moving]
        total = sum(weight * distance(access, loop.var) for weight, access in zip(weights, moving, strict=True))
        return extent_of(loop) == 1, total / sum(weights) if moving else float("inf")

    return sorted(loops, key=reach, reverse=True) if is_box(loops) else list(loops)


def is_flat(nest: Nest, loops: Sequence[For]) -> bool:
    """Whether the loops walk every array as one long loop would, and nothing else needs their separate values."""
    for outer, inner in pairwise(loops):
        for access in nest.arrays:
            steps = step(access, outer.var), step(access, inner.var)
            is_clamped = any(isinstance(factor, Atom) for index in access.indices for factor in index.factors())
            if steps[0] is None or steps[1] is None or is_clamped or steps[0] != steps[1] * extent_of(inner):
                return False
    return is_box(loops) and not any(_uses_position(site.block) for site in nest.sites)


def _uses_position(block: Block) -> bool:
    """Whether the block uses its axes other than as indices."""
    axes = {axis.var for axis in block.axes}
    indices = {index for touch in touches(block.body) for index in touch.indices}
    nodes = (expr for expr in all_expressions(block.body) if not isinstance(expr, Load) and expr not in indices)
    values = (stmt.value for stmt in find(Store, block.body))
    reduced = (value for stmt in find(Reduce, block.body) for value in stmt.values)
    return any(operand in axes for expr in nodes for operand in operands(expr)) or not axes.isdisjoint(
        [*values, *reduced]
    )


def flat_suffix(nest: Nest, loops: Sequence[For]) -> list[For]:
    return next(list(loops[n:]) for n in range(len(loops)) if n == len(loops) - 1 or is_flat(nest, loops[n:]))


def _chunk(plan: Planner, nest: Nest, outside: Sequence[For]) -> int:
    """How many iterations of the vector loop make one task."""
    lanes = plan.lanes(min((access.touch.buffer.dtype.bytes for access in nest.arrays), default=4))
    wanted = max(TASK_OPERATIONS // nest.work(outside), 4 * lanes)
    return plan.knob(f"{nest.sites[0].block.name}.chunk", 1 << wanted.bit_length() - 1, (64, 256, 1024, 4096, 16384))


def is_worth_threads(nest: Nest) -> bool:
    is_known = all(extent_of(loop).constant is not None for loop in nest.loops.values())
    return not is_known or nest.work() > 2 * TASK_OPERATIONS or bool(find(While, [nest.loop]))


def stream_outputs(plan: Planner, nest: Nest, vector: For) -> None:
    """Write past the cache where the arrays are too large for it, and nothing reads the results again."""
    uses = uses_by_buffer(hoist_inits(nest.function))
    buffers = dict.fromkeys(
        access.touch.buffer for access in nest.arrays if access.touch.buffer in nest.function.arguments
    )
    size = sum((product([to_poly(n) for n in buffer.shape]) * buffer.dtype.bytes for buffer in buffers), Poly.of(0))
    for site in nest.sites:
        stores = [access for access in nest.arrays if access.site is site and access.touch.writes]
        if len(stores) == 1 and (store := stores[0]).touch.buffer in buffers and len(uses[store.touch.buffer]) == 1:
            place = store.touch.place
            if step(store, vector.var) == 1 and place.certain and not (place.conditions or store.touch.reads):
                if plan.knob(
                    f"{site.block.name}.stream", plan.at_least(size, plan.target.cache_bytes[-1], False), (0, 1)
                ):
                    plan.sch.stream(site.block.name)


def unroll_inside(plan: Planner, nest: Nest, outside: Sequence[For]) -> None:
    """Unroll short loops inside a vector loop, innermost first, while the code stays small."""
    for loop in reversed([loop for loop in nest.loops.values() if loop not in outside]):
        inner = plan.nest(loop.name) if any(site.depth_of(loop.var) for site in nest.sites) else None
        if inner and all(extent_of(each).constant is not None for each in inner.loops.values()):
            plan.unroll_if_short(loop.name, 16 if inner.work() <= _UNROLLED_OPERATIONS else 1)


def run_across(plan: Planner, nest: Nest, loops: Sequence[For], vector: For, threads: bool) -> None:
    """Vectorize one of the independent outer `loops`, and share the others among threads."""
    sch = plan.sch
    order = [*(loop for loop in by_stride(nest, loops) if loop is not vector), vector]
    if order != list(loops):
        sch.reorder(*names(order))
    unroll_inside(plan, nest, loops)
    flat = flat_suffix(nest, order) if len(nest.loops) == len(loops) else [vector]
    rows, lanes = order[: len(order) - len(flat)], sch.fuse(*names(flat)) if len(flat) > 1 else vector.name
    tasks = names(rows)
    threads = threads and is_worth_threads(nest)
    if threads and not (rows and plan.has_tasks(volume(rows))):
        chunks, lanes = sch.split(lanes, _chunk(plan, nest, loops))
        tasks.append(chunks)
    if _gains_from_lanes(nest, vector):
        sch.vectorize(lanes)
        if threads:
            stream_outputs(plan, nest, vector)
    if threads:
        plan.spread(tasks)


def _gains_from_lanes(nest: Nest, vector: For) -> bool:
    """Scattered accesses cost as much in a vector as one by one, so they need arithmetic to pay for the packing."""
    scattered = sum(nest.repeats(a) for a in nest.arrays if lane_cost(a, vector.var) == SCATTERED)
    return nest.work() >= scattered * _LIGHT_OPERATIONS


def crossing_loop(nest: Nest, loops: Sequence[For], vector: For) -> For | None:
    """The loop along which an array is contiguous that `vector` crosses, as in a transpose."""
    crossed = [access for access in nest.arrays if lane_cost(access, vector.var) == SCATTERED]
    along = (
        loop for loop in loops for access in crossed if is_contiguous(access, loop.var) and step(access, vector.var)
    )
    return next((loop for loop in along if loop is not vector), None) if is_box(loops) else None


def transpose(plan: Planner, nest: Nest, loops: Sequence[For], vector: For, crossing: For, threads: bool) -> None:
    """Square tiles that are turned in registers, inside blocks that use whole cache lines of both arrays."""
    sch, side = plan.sch, min(plan.lanes(nest.element_bytes), 16)
    size = plan.knob(f"{nest.sites[0].block.name}.block", _TRANSPOSE_BLOCK, (16, 32, 128, 256))
    others = names(loop for loop in by_stride(nest, loops) if loop not in (vector, crossing))
    rows, columns = (sch.split(loop.name, [None, max(size // side, 1), side]) for loop in (crossing, vector))
    sch.reorder(*others, rows[0], columns[0], rows[1], columns[1], rows[2], columns[2])
    sch.unroll(rows[2])
    sch.vectorize(columns[2])
    if threads and is_worth_threads(nest):
        plan.spread([*others, rows[0], columns[0]])
