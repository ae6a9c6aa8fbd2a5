"""The one check that every schedule step passes: bounds, coverage, order and races. Unknown means refuse."""

from math import prod

from kscript.analysis.accesses import Uses, changed_uses, uses_by_buffer, writes
from kscript.analysis.bounds import size_conditions
from kscript.analysis.inits import hoist_inits
from kscript.analysis.order import check_order
from kscript.analysis.races import races
from kscript.analysis.sites import Path, Unproved, changed_sites
from kscript.analysis.storage import home_depth, is_stored_once, sharing_depth
from kscript.analysis.tiles import instances, is_whole, stays_in_domain
from kscript.ir.limits import MAX_STATEMENT_DEPTH, MAX_UNROLLED_COPIES
from kscript.ir.nodes import Assert, Function, LoopKind
from kscript.ir.traverse import find


def validate(before: Function, after: Function, moves: bool = True) -> None:
    """Raise `Unproved` unless `after` computes what `before` does.

    With `moves`, both have the same block bodies, and any instance may have changed its turn. Without it, the step
    keeps every turn, and answers itself for what it does to the bodies.
    """
    before, after = hoist_inits(before), hoist_inits(after)
    check_nesting(after, before)
    check_bounds(before, after)
    check_coverage(after, before)
    if moves:
        check_orders(before, after)
    check_races(after, before)


def _check_path(path: Path) -> None:
    if sum(level.index is None for level in path) > MAX_STATEMENT_DEPTH:
        raise Unproved(f"loops would nest more than {MAX_STATEMENT_DEPTH} deep")
    marked = [level for level in path if level.kind is not LoopKind.SERIAL]
    unrolled = [level.ranges[level.var] for level in marked if level.kind is LoopKind.UNROLLED]
    if any((stop - start).constant is None for start, stop in unrolled):
        raise Unproved("an unrolled loop would not have a constant extent")
    if (copies := prod(max((stop - start).constant or 1, 1) for start, stop in unrolled)) > MAX_UNROLLED_COPIES:
        raise Unproved(f"unrolling would make {copies} copies of a statement, and the limit is {MAX_UNROLLED_COPIES}")
    for n, outer in enumerate(marked):
        for inner in marked[n + 1 :] if outer.kind is LoopKind.VECTORIZED else ():
            if inner.kind in (LoopKind.PARALLEL, LoopKind.THREAD):
                raise Unproved(f"parallel loop {inner.var.name} would be inside vectorized loop {outer.var.name}")


def check_nesting(function: Function, known: Function | None = None) -> None:
    for path in {access.path for uses in changed_uses(function, known) for access in writes(uses)}:
        _check_path(path)


def check_bounds(before: Function, after: Function) -> None:
    """Only instances of the blocks run, and a call is refused at the same sizes."""
    added = changed_sites(after, before)
    for site in added:
        if not stays_in_domain(site):
            raise Unproved(f'block "{site.block.name}" could run outside the range of its axes', site.block.span)
    if {site.domain for site in added} == {site.domain for site in changed_sites(before, after)}:
        return
    old, new = size_conditions(before), size_conditions(after)
    for changed, effect in ((old.keys() - new.keys(), "no longer"), (new.keys() - old.keys(), "now")):
        for key in changed:
            touch = {**old, **new}[key].access.touch
            raise Unproved(
                f"an index of {touch.buffer.name} is in range only at some sizes, which would {effect} be checked",
                touch.span,
                hint="Give the buffers named sizes, or assert how their sizes relate.",
            )


def _check_produced(function: Function, uses: Uses) -> None:
    buffer = uses[0].touch.buffer
    partial = next((write for write in writes(uses) if not is_whole(write.site)), None)
    if partial is None or (buffer not in function.arguments and home_depth(uses) is not None):
        return
    name = partial.site.block.name
    if buffer not in function.arguments:
        problem = f'{buffer.name} would be read where block "{name}" has not produced each cell exactly once'
    elif instances(partial.site, 0) is None:
        problem = f'block "{name}" could write some cells of {buffer.name} more than once'
    else:
        problem = f'block "{name}" might not write all of its cells of {buffer.name}, which the caller sees'
    raise Unproved(problem, partial.touch.span)


def check_coverage(function: Function, known: Function | None = None) -> None:
    """Every result is produced exactly once, and every temporary before it is read."""
    for uses in changed_uses(function, known):
        _check_produced(function, uses)
    for site in changed_sites(function, known):
        if not is_whole(site) and find(Assert, site.block.body):
            raise Unproved(f'block "{site.block.name}" might skip its assert', site.block.span)


def check_orders(before: Function, after: Function) -> None:
    earlier = uses_by_buffer(before)
    for buffer, uses in uses_by_buffer(after).items():
        old = earlier[buffer]
        if uses != old and writes(uses) and uses[0].touch.private_depth is None:
            # Only recomputation makes one instance run in several iterations, which then do not see each other.
            depths = [0 if is_stored_once(each) else sharing_depth(after, each) for each in (old, uses)]
            check_order(old, uses, (depths[0], depths[1]))


def check_races(function: Function, known: Function | None = None) -> None:
    for race in races(function, known):
        raise Unproved(race.reason.message, *race.reason.spans, hint=f"Loop {race.loop.name} runs concurrently.")
