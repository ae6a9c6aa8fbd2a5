"""Rows that each take a lane of a vector although they lie along memory. Lowering turns them in squares."""

from collections.abc import Sequence

from kscript.analysis.accesses import Access
from kscript.analysis.rewrite import loops_in
from kscript.arith.poly import minimum
from kscript.auto.lanes import flat_suffix, is_worth_threads
from kscript.auto.nest import Nest, extent_of, is_box, names, volume
from kscript.auto.patterns import SCATTERED, is_contiguous, lane_cost
from kscript.auto.planner import Planner
from kscript.ir.nodes import For
from kscript.lower.crossings import MOST_ROWS, SHORTEST_SIDE
from kscript.lower.queries import is_regular
from kscript.lower.transposes import LONGEST_SIDE

_SEARCHED_SQUARES, _STAGED_SQUARES = 6, 2  # in the longest row that gains


def _crossed(nest: Nest, rows: For) -> list[Access]:
    return [access for access in nest.arrays if lane_cost(access, rows.var) == SCATTERED]


def _side(plan: Planner, nest: Nest, rows: For) -> int:
    return min(plan.lanes(max(access.touch.buffer.dtype.bytes for access in _crossed(nest, rows))), LONGEST_SIDE)


def _can_turn(nest: Nest, rows: For, inner: Sequence[For]) -> bool:
    crossed, walking = _crossed(nest, rows), 0
    for loop in inner:
        own = [access for access in crossed if nest.under(access, loop)]
        places = {(access.touch.buffer, access.indices) for access in own}
        if extent_of(loop).constant in range(SCATTERED):  # Unrolled, it gets its lanes by shuffles.
            return False
        if loops_in(loop.body) or len(places) > MOST_ROWS or not all(is_contiguous(use, loop.var) for use in own):
            return False
        for store in (access.touch for access in own if access.touch.writes):
            is_alone = sum(buffer is store.buffer for buffer, _ in places) == 1
            if store.place.conditions or not (store.place.certain and is_alone):
                return False
        walking += len(own)
    return 0 < walking >= len(crossed) / 2 and is_box(list(nest.loops.values())) and is_regular((nest.loop,))


def suits_turning(plan: Planner, nest: Nest, order: Sequence[For], inner: Sequence[For]) -> bool:
    """Along a row, a vector cannot follow a recurrence, and after a short row it waits while its lanes are joined."""
    rows = order[-1]
    if not _can_turn(nest, rows, inner):
        return False
    side = _side(plan, nest, rows)
    enough = volume(flat_suffix(nest, order)) - 2 * side
    if not any(map(nest.is_ordered, inner)):
        is_search = any(access.touch.update and len(access.touch.update.cells) > 1 for access in nest.accesses)
        sums = [loop for loop in inner if nest.reduces(loop)]
        if not sums or not (is_search or len(inner) > 1):
            return False
        longest = side * (_SEARCHED_SQUARES if is_search else _STAGED_SQUARES)
        enough = minimum(enough, -extent_of(sums[0]) + longest)
    pays = side >= SHORTEST_SIDE and plan.at_least(enough, 0, usually=any(map(nest.is_ordered, inner)))
    return bool(plan.knob(f"{rows.name}.turn", pays, (0, 1)))


def turn_rows(plan: Planner, nest: Nest, rows: Sequence[For], threads: bool) -> None:
    if len(rows) > 1:
        plan.sch.reorder(*names(rows))
    flat = names(flat_suffix(nest, rows))
    groups, lanes = plan.sch.split(plan.sch.fuse(*flat) if flat[1:] else flat[0], _side(plan, nest, rows[-1]))
    plan.sch.vectorize(lanes)
    if threads and is_worth_threads(nest):
        plan.spread([*names(rows[: -len(flat)]), groups])
