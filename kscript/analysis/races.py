"""That the iterations of parallel, vector and thread loops leave each other's cells alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from kscript.analysis.accesses import Access, Uses, changed_uses, commute, conflicting_pairs, uses_by_buffer
from kscript.analysis.conflicts import add_conflict, describe, free_loops, precedes
from kscript.analysis.sites import CACHE_SIZE, Level, Unproved, feeding, shared_depth, whatever_the_marks
from kscript.analysis.storage import sharing_depth
from kscript.arith.poly import Poly
from kscript.arith.sets import System, Undecided
from kscript.ir.launches import can_be_gathered
from kscript.ir.nodes import For, Function, LoopKind, Stmt, Var
from kscript.ir.traverse import rewrite_statements, variables

CONCURRENT = (LoopKind.PARALLEL, LoopKind.VECTORIZED, LoopKind.THREAD)


@dataclass(frozen=True, slots=True)
class Race:
    loop: Var
    reason: Unproved


def _is_combined(first: Access, second: Access, kind: LoopKind) -> bool:
    """Whether lowering merges these updates from concurrent iterations."""
    updates = first.touch.update, second.touch.update
    return commute(first, second) and (kind is LoopKind.VECTORIZED or all(u is not None and u.atomic for u in updates))


def _is_cross_thread(first: Access, second: Access, level: Level) -> bool:
    """Whether a block's threads all update one cell, whose parts lowering gathers from them."""
    update, block = first.touch.update, first.site.block
    if first is not second or update is None or not level.thread_axis.startswith("threadIdx"):
        return False
    used = variables(*update.cells)
    bindings = (binding for axis, binding in first.site.bindings.items() if axis in used)
    return level.var not in feeding(first.path, bindings) and can_be_gathered(update, block.body)


@whatever_the_marks
def _conflict(first: Access, second: Access, depth: int, exact: bool) -> Unproved | None:
    """Why two iterations of the loop at `depth` may touch one cell."""
    loop = first.path[depth].var
    if loop not in (free_loops(first, second, depth) or ()):
        return None
    spans = first.touch.span, second.touch.span
    unknown = Unproved(f"two iterations may touch the same cell of {first.touch.buffer.name}", *spans)
    if not exact:
        return unknown
    system = System()
    add_conflict(system, first, second, depth, (1, 2))
    try:
        for earlier, later in [((first, 1), (second, 2)), ((second, 2), (first, 1))]:
            point = system.find(precedes(system, [Poly.of(loop)], (earlier[1], later[1]), False))
            if point is not None:
                return Unproved(describe(earlier, later, point, [loop]), *spans)
    except Undecided:
        return unknown
    return None


def _shared_loops(uses: Uses, home: int) -> Iterator[tuple[Access, Access, int, Level]]:
    for first, second in conflicting_pairs(uses):
        for depth in range(home, shared_depth([first.path, second.path])):
            yield first, second, depth, first.path[depth]


@lru_cache(CACHE_SIZE)
def _races_on(uses: Uses, home: int) -> tuple[Race, ...]:
    found: dict[Var, Race] = {}
    for first, second, depth, level in _shared_loops(uses, home):
        if level.kind in CONCURRENT and level.var not in found and not _is_combined(first, second, level.kind):
            if not _is_cross_thread(first, second, level) and (reason := _conflict(first, second, depth, True)):
                found[level.var] = Race(level.var, reason)
    return tuple(found.values())


def races(function: Function, known: Function | None = None) -> list[Race]:
    """Those that `known` does not have too. Inits must be hoisted."""
    return [
        race
        for uses in changed_uses(function, known)
        if any(level.kind in CONCURRENT for use in uses if use.touch.writes for level in use.path)
        for race in _races_on(uses, sharing_depth(function, uses))
    ]


def dependent_loops(function: Function, kind: LoopKind, exact: bool = True) -> set[Var]:
    """The loops that could not be given this kind. Without `exact`, isl is not asked. Inits must be hoisted."""
    found: set[Var] = set()
    for uses in uses_by_buffer(function).values():
        if any(use.touch.writes for use in uses):
            for first, second, depth, level in _shared_loops(uses, sharing_depth(function, uses)):
                if level.index is None and level.var not in found and not _is_combined(first, second, kind):
                    if _conflict(first, second, depth, exact):
                        found.add(level.var)
    return found


def without_races(function: Function) -> Function:
    """Make serial any loop whose proof does not carry over to a specialised kernel. Inits must be hoisted."""
    unproved = {race.loop for race in races(function)}

    def demote(stmt: Stmt) -> Stmt:
        return (
            replace(stmt, kind=LoopKind.SERIAL, thread_axis="")
            if isinstance(stmt, For) and stmt.var in unproved
            else stmt
        )

    return replace(function, body=rewrite_statements(function.body, demote)) if unproved else function
