"""Loops whose iterations are independent: which runs across the lanes of a vector, and which on threads."""

from collections.abc import Sequence
from itertools import pairwise

from kscript.analysis.accesses import uses_by_buffer
from kscript.analysis.inits import hoist_inits
from kscript.analysis.regions import unclamped
from kscript.analysis.touches import touches
from kscript.arith.convert import to_poly
from kscript.arith.poly import Atom, Poly, product
from kscript.auto.nest import Nest, extent_of, is_box, names, volume
from kscript.auto.patterns import SCATTERED, distance, is_contiguous, is_costly, is_window, lane_cost, mentions, step
from kscript.auto.planner import TASK_OPERATIONS, Planner
from kscript.ir.nodes import Block, For, Function, Load, Reduce, Store, While
from kscript.ir.traverse import all_expressions, find, operands, variables, written_buffers
from kscript.schedule.handles import outputs

_UNROLLED_OPERATIONS = 120
_LIGHT_OPERATIONS = 4
_ROWS_PER_TASK = 16
_SCALAR_COPIES = 4
_MANY_TAPS = 8
_JAMMED_ROWS = 4  # of a stencil, which then share their loads
_SHORTEST_STREAM = 4096  # bytes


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
    guarded = variables(*(condition for site in nest.sites for condition in site.block.guard))
    is_whole = guarded.isdisjoint(loop.var for loop in loops)
    # A scalar may be negative, so its fused loop has a clamp that no stride cancels.
    is_whole &= len(loops) == 1 or all(var.role != "scalar" for var in volume(loops).variables)
    return is_box(loops) and is_whole and not any(_uses_position(site.block) for site in nest.sites)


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


def unroll_inside(plan: Planner, nest: Nest, outside: Sequence[For]) -> None:
    """Unroll short loops inside a vector loop, innermost first, while the code stays small."""
    for loop in reversed([loop for loop in nest.loops.values() if loop not in outside]):
        inner = plan.nest(loop.name) if any(site.depth_of(loop.var) for site in nest.sites) else None
        if inner and all(extent_of(each).constant is not None for each in inner.loops.values()):
            plan.unroll_if_short(loop.name, 16 if inner.work() <= _UNROLLED_OPERATIONS else 1)


def _gains_from_lanes(plan: Planner, nest: Nest, vector: For) -> bool:
    """Scattered accesses cost as much in a vector as one by one, so they need arithmetic to pay for the packing."""
    scattered = [access for access in nest.arrays if lane_cost(access, vector.var) == SCATTERED]
    if scattered and (searches := find(While, [nest.loop])):  # Each of their steps costs a whole vector's accesses.
        moves_cells = not {access.touch.buffer for access in scattered}.isdisjoint(written_buffers(searches))
        if moves_cells or not plan.at_least(extent_of(vector), SCATTERED):
            return False
    return nest.work() >= sum(map(nest.repeats, scattered)) * _LIGHT_OPERATIONS


def crossing_loop(nest: Nest, loops: Sequence[For], vector: For) -> For | None:
    """The loop along which an array is contiguous that `vector` crosses, as in a transpose."""
    crossed = [access for access in nest.arrays if lane_cost(access, vector.var) == SCATTERED]
    along = (
        loop for loop in loops for access in crossed if is_contiguous(access, loop.var) and step(access, vector.var)
    )
    return next((loop for loop in along if loop is not vector), None) if is_box(loops) else None


def best_lanes(nest: Nest, loops: Sequence[For]) -> For:
    """The loop to run across a vector: the cheapest for memory, unless it is too short to fill one."""
    movable = [loop for n, loop in enumerate(loops) if is_box(loops[n:]) or loop is loops[-1]]
    written = {
        loop for loop in loops for access in nest.arrays if access.touch.writes and is_contiguous(access, loop.var)
    }
    return min(reversed(movable), key=lambda lp: (extent_of(lp) == 1, cost_across(nest, lp), lp not in written))


def cost_across(nest: Nest, loop: For, is_fused: bool = False) -> float:
    """The cost of the nest with `loop` across the lanes."""
    extent = extent_of(loop).constant
    filled = 1.0 if extent is None or is_fused else min(max(extent, 1) / SCATTERED, 1.0)
    return (nest.lane_cost(loop) + nest.work() / 2) / filled


def _outgrows_cache(plan: Planner, function: Function) -> bool:
    sizes = (product([to_poly(n) for n in buffer.shape]) * buffer.dtype.bytes for buffer in function.arguments)
    return plan.at_least(sum(sizes, Poly.of(0)), plan.target.cache_bytes[-1], usually=False)


def stream_outputs(plan: Planner, nest: Nest, vector: For, run: Poly) -> None:
    """Write past the cache where the arrays are too large for it, and nothing reads the results again.

    Each `run` of elements has to be long, because the lines at its ends are written the ordinary way.
    """
    uses = uses_by_buffer(hoist_inits(nest.function))
    for store in nest.arrays:
        touch, block = store.touch, store.site.block
        is_final = touch.writes and touch.buffer in nest.function.arguments and len(uses[touch.buffer]) == 1
        is_dense = step(store, vector.var) == 1 and touch.place.certain and not touch.place.conditions
        if is_final and is_dense and not touch.reads and outputs(nest.function, block) == [touch.buffer]:
            is_large = _outgrows_cache(plan, nest.function)
            pays = is_large and plan.at_least(run * touch.buffer.dtype.bytes, _SHORTEST_STREAM)
            if plan.knob(f"{block.name}.stream", pays, (0, 1)):
                plan.sch.stream(block.name)


def _shares_loads(nest: Nest, rows: For) -> bool:
    """Whether neighbouring rows read some of the same cells, as a stencil's do."""
    for buffer in dict.fromkeys(access.touch.buffer for access in nest.arrays if not access.touch.writes):
        reads = [access for access in nest.arrays if access.touch.buffer is buffer]
        moving = {index for access in reads for index in access.indices if rows.var in index.variables}
        if len(moving) > 1 or any(is_window(unclamped(index)) for index in moving):
            return True
    return False


def _repeats_work(nest: Nest, rows: For, vector: For) -> bool:
    """Whether each row works out something costly that depends on the column alone."""
    for site in nest.sites:
        along, across = (
            {a for a, value in site.bindings.items() if lp.var in value.variables} for lp in (vector, rows)
        )
        for expr in filter(is_costly, all_expressions(site.block.body)):
            if (used := variables(expr)) & along and not used & across:
                return True
    return False


def unroll_scalars(plan: Planner, nest: Nest, loop: str) -> None:
    """A tiny scalar body, such as a gather's, would spend as long on its loop as on its work."""
    if (
        not nest.children
        and nest.work(nest.chain) <= 2 * _LIGHT_OPERATIONS
        and extent_of(nest.chain[-1]).constant is None
    ):
        if (copies := plan.knob(f"{nest.sites[0].block.name}.unroll", _SCALAR_COPIES, (1, 2, 8))) > 1:
            plan.sch.unroll(plan.sch.split(loop, copies)[1])


def run_across(plan: Planner, nest: Nest, loops: Sequence[For], vector: For, threads: bool) -> None:
    """Vectorize one of the independent outer `loops`, and share the others among threads."""
    sch, name = plan.sch, nest.sites[0].block.name
    order = [*(loop for loop in by_stride(nest, loops) if loop is not vector), vector]
    if order != list(loops):
        sch.reorder(*names(order))
    unroll_inside(plan, nest, loops)
    inner = [loop for loop in nest.loops.values() if loop not in loops]
    flat = flat_suffix(nest, order) if is_box([*order, *inner]) else [vector]
    rows, lanes = order[: len(order) - len(flat)], sch.fuse(*names(flat)) if len(flat) > 1 else vector.name
    tasks = names(rows)
    threads = threads and is_worth_threads(nest)
    if threads and not (rows and plan.has_tasks(volume(rows) // (_ROWS_PER_TASK if rows[1:] else 1))):
        chunks, lanes = sch.split(lanes, _chunk(plan, nest, loops))
        tasks.append(chunks)
    elif rows and is_box(order):
        is_stencil = _shares_loads(nest, rows[-1]) and len(nest.children) < 2 and not any(map(nest.is_ordered, inner))
        jam = _JAMMED_ROWS if inner or len(nest.arrays) > _MANY_TAPS else 1
        is_stencil &= all(is_contiguous(access, vector.var) for access in nest.arrays if access.touch.writes)
        is_stencil &= sum(access.touch.writes for access in nest.arrays) <= _MANY_TAPS  # else the body is long already
        if is_stencil and (jam := plan.knob(f"{name}.jam", jam, (1, 2, 3, 4))) > 1:
            tasks[-1], row = sch.split(tasks[-1], jam)
            sch.reorder(lanes, *names(inner), row)
            sch.unroll(row)
        elif not inner and _repeats_work(nest, rows[-1], vector):
            tasks[-1], row = sch.split(tasks[-1], _ROWS_PER_TASK // 2)
            sch.reorder(lanes, row)
        if threads and rows[1:] and extent_of(plan.loop(tasks[-1])).constant not in range(2 * _ROWS_PER_TASK):
            # Finding a task's place in the fused loops takes divisions, which a short row would feel.
            tasks[-1] = sch.split(tasks[-1], _ROWS_PER_TASK)[0]
    if _gains_from_lanes(plan, nest, vector):
        sch.vectorize(lanes)
        stream_outputs(plan, nest, vector, volume(flat))
    else:
        unroll_scalars(plan, nest, lanes)
    if threads:
        plan.spread(tasks)
