"""Boxes around the values that indices take during one iteration of the outer loops."""

from collections.abc import Sequence
from functools import reduce

from kscript.analysis.accesses import Access
from kscript.analysis.sites import variables_of
from kscript.analysis.tiles import tile_of
from kscript.arith.intervals import Context
from kscript.arith.poly import Atom, Factor, Poly, maximum, minimum
from kscript.arith.simplify import simplify
from kscript.ir.nodes import Var


def extremes(value: Poly, access: Access, depth: int) -> tuple[Poly, Poly] | None:
    """The least and greatest that `value`, over the axes and own loops of `access`, can be. Tail guards are ignored."""
    tile = tile_of(access.site, depth)
    context = tile.context()
    own = access.over_axes.path[len(access.site.block.axes) :]
    for level in own:
        context = context.with_range(level.var, *(bound.substitute(tile.bindings) for bound in level.ranges[level.var]))
    value = simplify(value.substitute(tile.bindings), context)
    moving = {*tile.ranges, *variables_of(own)}
    low, high = context.lower(value, moving), context.upper(value, moving)
    return None if low is None or high is None else (simplify(low, tile.outer), simplify(high, tile.outer))


def unclamped(poly: Poly, var: Var | None = None) -> Poly:
    """The value away from the borders at which it stops following `var`, or else the loops."""

    def inside(factor: Factor) -> Poly | None:
        if isinstance(factor, Atom) and factor.kind in ("min", "max"):
            moving = [arg for arg in factor.args if (var in arg.variables if var else not arg.is_fixed)]
            if factor.kind == "max" and len(moving) == 2 and moving[0] == -moving[1]:  # a mirror, as abs() makes
                moving.pop()
            return unclamped(moving[0], var) if len(moving) == 1 else None
        return None

    return poly.map_factors(inside) if poly.has_atoms else poly


def window_of(start: Poly, stop: Poly) -> tuple[Poly, Poly] | None:
    """The start and length of a range away from its clamps, if that length is the same throughout a call."""
    length = unclamped(stop) - unclamped(start)
    return (unclamped(start), length) if length.is_fixed else None


def hull(spans: Sequence[tuple[Poly, Poly]], outer: Context) -> tuple[Poly, Poly]:
    """A start and an extent that cover all of `spans`. The extent is a constant if one can be found."""

    def lesser(one: Poly, other: Poly) -> Poly:
        return simplify(minimum(one, other), outer)

    def greater(one: Poly, other: Poly) -> Poly:
        return simplify(maximum(one, other), outer)

    spans = list(dict.fromkeys(spans))
    start, last = reduce(lesser, (low for low, _ in spans)), reduce(greater, (high for _, high in spans))
    extent = last - start + 1
    if extent.is_fixed:
        return start, extent
    # Clamping to the border only ever narrows a window.
    free_start = reduce(lesser, (unclamped(low) for low, _ in spans))
    free_extent = reduce(greater, (unclamped(high) for _, high in spans)) - free_start + 1
    for guess in (free_extent, *(Poly.of(free_extent.offset + slack) for slack in (0, 1, 2))):
        if guess.is_fixed and outer.proves(guess - extent):
            return start, guess
    return start, extent
