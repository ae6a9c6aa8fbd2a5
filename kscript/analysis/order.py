"""That two accesses to one cell, one of them a write, run in the same order before and after a step."""

from dataclasses import dataclass

from kscript.analysis.accesses import Access, Uses, commute, conflicting_pairs
from kscript.analysis.conflicts import add_conflict, describe, free_loops, precedes
from kscript.analysis.sites import Unproved, shared_depth
from kscript.analysis.tiles import loop_values
from kscript.arith.poly import Poly
from kscript.arith.sets import System, Undecided
from kscript.ir.nodes import Var


@dataclass(frozen=True, slots=True)
class Pair:
    """Two accesses that share memory below `depth`. `in_order` says that `first` stands earlier in the source."""

    first: Access
    second: Access
    depth: int
    in_order: bool

    def deciding_loops(self) -> list[Var] | None:
        """The loops that decide which runs first, before source order does; None if they never meet."""
        free = free_loops(self.first, self.second, self.depth)
        around = self.first.path[: shared_depth([self.first.site.path, self.second.site.path])]
        return None if free is None else [level.var for level in around if level.var in free]

    def signature(self) -> list[tuple[Poly, Poly]] | None:
        """Those loops in terms of the two blocks' axes, which mean the same in any schedule."""
        loops = self.deciding_loops() or []
        if not loops:
            return []
        one, other = loop_values(self.first.site), loop_values(self.second.site)
        return [(one[var], other[var]) for var in loops] if all(var in one and var in other for var in loops) else None


def _plainly_same(old: Pair, new: Pair) -> bool:
    if old.deciding_loops() is None or new.deciding_loops() is None:
        return True
    signature = new.signature()
    return old.in_order == new.in_order and signature is not None and signature == old.signature()


def _check_pair(old: Pair, new: Pair) -> None:
    if _plainly_same(old, new):
        return
    system = System()
    add_conflict(system, old.first, old.second, old.depth, (1, 2))
    add_conflict(system, new.first, new.second, new.depth, (3, 4))
    for before, after, copy in ((old.first, new.first, 1), (old.second, new.second, 2)):
        for axis, binding in before.site.bindings.items():
            system.require(f"{system.text(binding, copy)} = {system.text(after.site.bindings[axis], copy + 2)}")
    loops = [[Poly.of(var) for var in pair.deciding_loops() or ()] for pair in (old, new)]
    two_blocks = old.first.site is not old.second.site
    spans = old.first.touch.span, old.second.touch.span
    try:
        for way in (1, -1):
            was_first = precedes(system, loops[0], (1, 2)[::way], two_blocks and old.in_order == (way > 0))
            is_last = precedes(system, loops[1], (4, 3)[::way], two_blocks and new.in_order != (way > 0))
            if (point := system.find(was_first, is_last)) is not None:
                earlier, later = [(old.first, 1), (old.second, 2)][::way]
                raise Unproved(f"{describe(earlier, later, point, None)} before it; they would swap", *spans)
    except Undecided:
        name = old.first.touch.buffer.name
        raise Unproved(f"the loops are too tangled to show that accesses to {name} keep their order", *spans) from None


def check_order(before: Uses, after: Uses, depths: tuple[int, int], moved_only: bool = True) -> None:
    """`before` and `after` are one buffer's accesses by the same block bodies, and `depths` where it is private."""
    earlier = {(access.site.block.body, access.number): (n, access) for n, access in enumerate(before)}
    for first, second in conflicting_pairs(after):
        (one, old_first), (other, old_second) = (earlier[use.site.block.body, use.number] for use in (first, second))
        old, new = Pair(old_first, old_second, depths[0], one <= other), Pair(first, second, depths[1], True)
        if not commute(first, second) and not (moved_only and old == new):
            _check_pair(old, new)
