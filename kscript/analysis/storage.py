"""Where a temporary can live: the innermost loop whose iterations pass nothing to each other through it."""

from dataclasses import dataclass
from functools import lru_cache

from kscript.analysis.accesses import Access, Uses, reads, uses_by_buffer, writes
from kscript.analysis.conflicts import free_loops
from kscript.analysis.regions import extremes, hull
from kscript.analysis.sites import CACHE_SIZE, shared_depth, variables_of, whatever_the_marks
from kscript.analysis.tiles import instances, is_whole
from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly
from kscript.arith.simplify import rejoin
from kscript.arith.solve import solve
from kscript.ir.nodes import Buffer, Expr, For, Function, Var
from kscript.ir.traverse import find


def writer_axes(write: Access, cell: tuple[Poly, ...]) -> dict[Var, Poly]:
    """The axes that an instance of the writer must have to write `cell`, as far as the cell determines them."""
    own = write.over_axes
    return solve(zip(own.indices, cell, strict=True), variables_of(own.path), own.context, tidy=rejoin)


@whatever_the_marks
def supplies(write: Access, read: Access, depth: int) -> bool:
    """Whether each instance of `write` to a cell that `read` reads runs, once, in the same iteration at `depth`."""
    facts = instances(write.site, depth)
    if facts is None:
        return False
    needed = {axis: read.tidy(value) for axis, value in writer_axes(write, read.indices).items()}
    context = read.context
    for level in write.site.domain.path:
        start, stop = (bound.substitute(needed) for bound in level.ranges[level.var])
        if level.var in needed:
            context = context.with_facts([needed[level.var] - start, stop - 1 - needed[level.var]])
        else:
            context = context.with_range(level.var, start, stop)
    return all(context.proves(read.tidy(fact.substitute(needed))) for fact in facts)


def writers_come_first(uses: Uses) -> bool:
    writers = {access.site for access in writes(uses)}
    is_reader = [access.site not in writers for access in uses if access.touch.reads or access.touch.writes]
    return is_reader == sorted(is_reader)


def _is_self_contained(uses: Uses, depth: int) -> bool:
    return writers_come_first(uses) and all(
        instances(write.site, depth) is not None and all(supplies(write, read, depth) for read in reads(uses))
        for write in writes(uses)
    )


def _unshared_depth(uses: Uses, depth: int, deepest: int) -> int:
    """Go on inwards from `depth` while no iteration reads a cell that another one writes."""
    path = uses[0].path
    for write in writes(uses):
        for read in reads(uses):
            if depth < deepest and (free := free_loops(write, read, depth)):
                deepest = next((n for n in range(depth, deepest) if path[n].var is free[0]), deepest)
    return deepest


def is_stored_once(uses: Uses) -> bool:
    return all(is_whole(write.site) for write in writes(uses))


@lru_cache(CACHE_SIZE)
def home_depth(uses: Uses) -> int | None:
    """How many levels can enclose a temporary. None if recomputing it may miss cells or repeat updates."""
    if (private_depth := uses[0].touch.private_depth) is not None:
        return len(uses[0].site.path) + private_depth
    deepest = shared_depth([access.site.path for access in uses])
    if is_stored_once(uses):
        depth = _unshared_depth(uses, 0, deepest)
        return deepest if depth == deepest or _is_self_contained(uses, deepest) else depth
    path = uses[0].path
    for depth in range(deepest, -1, -1):
        if (depth == deepest or path[depth].index is None) and _is_self_contained(uses, depth):
            return _unshared_depth(uses, depth, deepest)
    return None


def sharing_depth(function: Function, uses: Uses) -> int:
    """The loops above this depth each have their own copy of the buffer."""
    return 0 if uses[0].touch.buffer in function.arguments else home_depth(uses) or 0


@dataclass(frozen=True, slots=True)
class Placement:
    """A temporary lives in the body of `loop`, or else in the whole kernel, and is needed only from `starts` on."""

    loop: For | None
    starts: tuple[Expr, ...]
    extents: tuple[Expr, ...]


def _window(uses: Uses, axis: int, depth: int) -> tuple[Poly, Poly]:
    whole = Poly.of(0), to_poly(uses[0].touch.buffer.shape[axis])
    spans = [extremes(use.over_axes.indices[axis], use, depth) for use in uses if use.touch.reads or use.touch.writes]
    if not spans or None in spans:
        return whole
    outer = uses[0].site.context_at(depth)
    start, extent = hull([span for span in spans if span], outer)
    widest = outer.upper(extent, outer.ranges)
    if widest is not None and widest.constant is not None:
        fits = start.is_fixed and outer.proves(widest - whole[1] - 1)
        return whole if fits and widest.constant > 64 else (start, Poly.of(max(widest.constant, 0)))
    return (start, widest) if widest is not None and not start.is_fixed and outer.proves(widest) else whole


def placements(function: Function) -> dict[Buffer, Placement]:
    """For each temporary that is used. The function's inits must be hoisted."""
    loops = {loop.var: loop for loop in find(For, function.body)}
    found = {}
    for buffer in function.temporaries:
        if uses := uses_by_buffer(function).get(buffer):
            depth = home_depth(uses) or 0
            around = [level.var for level in uses[0].path[:depth] if level.index is None]
            windows = [_window(uses, axis, depth) for axis in range(len(buffer.shape))]
            starts, extents = (tuple(to_expr(window[part]) for window in windows) for part in (0, 1))
            found[buffer] = Placement(loops[around[-1]] if around else None, starts, extents)
    return found
