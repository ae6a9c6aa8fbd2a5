"""Refuses a read of a temporary that provably nothing has written."""

from kscript.analysis.accesses import Access, Uses, uses_by_buffer, writes
from kscript.analysis.sites import shared_depth, variables_of
from kscript.analysis.tiles import is_whole
from kscript.arith.poly import Atom, Poly
from kscript.errors import KernelError
from kscript.ir.nodes import Function


def _always_runs(read: Access) -> bool:
    """Whether the read runs throughout a box of iterations."""
    place = read.touch.place
    is_box = all(bound.is_fixed for level in read.over_axes.path for bound in level.ranges[level.var])
    return place.certain and not place.conditions and is_box and is_whole(read.site)


def _extreme(access: Access, axis: int, sign: int) -> Poly | None:
    own = access.over_axes
    return own.context.upper(own.indices[axis] * sign, variables_of(own.path))


def _reaches_past(read: Access, uses: Uses) -> bool:
    for axis, index in enumerate(read.over_axes.indices):
        if any(isinstance(factor, Atom) for factor in index.factors()):
            continue
        for sign in (1, -1):
            furthest = _extreme(read, axis, sign)
            written = [_extreme(write, axis, sign) for write in writes(uses)]
            if furthest is not None and all(
                end is not None and ((furthest - end).constant or 0) > 0 for end in written
            ):
                return True
    return False


def _comes_first(read: Access, uses: Uses) -> bool:
    """Whether the first execution of `read` precedes every write."""
    if writes(uses[: uses.index(read)]):
        return False
    return not read.site.block.guard or not any(shared_depth([read.path, write.path]) for write in writes(uses))


def refuse_unwritten_reads(function: Function) -> None:
    """The function's inits must be hoisted."""
    owned = {*function.temporaries, *(result.buffer for result in function.results)}
    for buffer, uses in uses_by_buffer(function).items():
        for read in uses if buffer in owned else ():
            if not read.touch.reads:
                continue
            if not writes(uses) or (_always_runs(read) and (_comes_first(read, uses) or _reaches_past(read, uses))):
                raise KernelError(
                    f"this reads a cell of {buffer.name} that nothing has written",
                    read.touch.span,
                    hint=f"Fill {buffer.name} first, or make it with np.zeros.",
                )
