"""Matrix products, convolutions and their relatives: how to recognise one, and what follows it."""

from dataclasses import dataclass
from itertools import permutations

from kscript.analysis.accesses import Access, accesses
from kscript.analysis.rewrite import loops_in
from kscript.analysis.sites import Site
from kscript.arith.convert import to_poly
from kscript.arith.poly import Poly, maximum, minimum
from kscript.auto.nest import Nest, extent_of
from kscript.auto.patterns import distance, is_contiguous, mentions
from kscript.auto.planner import Planner
from kscript.ir.nodes import For, Var
from kscript.ir.traverse import variables
from kscript.schedule.edit import site_for
from kscript.schedule.handles import outputs
from kscript.schedule.placement import producers

_FEWEST_ROWS, _MOST_DOTTED_ROWS = 4, 24
_TERMS_PER_ROW = 16


@dataclass(frozen=True, slots=True)
class Contraction:
    """A reduction in which `panels` are reused along `rows`, and the other operands along `columns`."""

    site: Site
    result: Access
    spatial: list[For]
    reducing: list[For]
    rows: For
    columns: For
    panels: list[Access]
    others: list[Access]


def is_packable(read: Access, way: Contraction) -> bool:
    """Whether a copy of what one panel reads is no larger than what it reads: each loop has an axis to itself."""
    inside = {way.columns.var, *(loop.var for loop in way.reducing)}
    moving = [index.part_with(inside) for index in read.indices]
    plain = all(isinstance(part.factor, Var) or not part.terms for part in moving)
    once = [part.factor for part in moving].count(way.columns.var) == 1
    return plain and once and not to_poly(way.columns.start).terms


def pairings(nest: Nest, site: Site) -> list[Contraction]:
    loops, own = nest.loops_of(site), [access for access in accesses(site) if access.touch.private_depth is None]
    results = [access for access in own if access.touch.writes]
    kinds = {var: axis.kind for axis in site.block.axes for var in site.bindings[axis.var].variables}
    if len(results) != 1 or not results[0].touch.update or loops_in(site.block.body):
        return []
    spatial, reducing = ([loop for loop in loops if kinds.get(loop.var) == kind] for kind in "SR")
    if len(spatial) + len(reducing) < len(loops) or any(mentions(results[0], loop.var) for loop in reducing):
        return []
    operands = [access for access in own if any(mentions(access, loop.var) for loop in reducing)]
    found = []
    for rows, columns in permutations([loop for loop in spatial if extent_of(loop) != 1], 2):
        panels = [access for access in operands if mentions(access, columns.var)]
        others = [access for access in operands if mentions(access, rows.var)]
        is_gathered = any(index.has_data for panel in panels for index in panel.indices)
        ragged = {var for loop in loops for var in variables(loop.start, loop.stop) if var in nest.loops}
        is_box_or_triangle = ragged <= {rows.var}
        if panels and others and set(panels).isdisjoint(others) and not is_gathered and is_box_or_triangle:
            found.append(Contraction(site, results[0], spatial, reducing, rows, columns, panels, others))
    return found


def find_contraction(plan: Planner, nest: Nest, site: Site) -> Contraction | None:
    """The best way to see the block as a contraction, if it has enough rows to be worth a tile."""

    def nearness(way: Contraction) -> tuple[float, float]:
        return distance(way.result, way.columns.var), distance(way.result, way.rows.var)

    ways = sorted(pairings(nest, site), key=nearness)
    if not ways:
        return None
    best = ways[0]
    # A window, such as a convolution's input, is better broadcast than loaded in vectors, if the weights can fill them.
    if not all(is_packable(panel, best) for panel in best.panels):
        turned = [w for w in ways if w.rows is best.columns and all(is_packable(p, w) for p in w.panels)]
        lanes = plan.lanes(best.result.touch.buffer.dtype.bytes)
        if turned and plan.at_least(extent_of(turned[0].columns), lanes + lanes // 2):
            return turned[0]
    height, (*outer, terms) = extent_of(best.rows), best.reducing
    if not outer and all(is_contiguous(read, terms.var) for read in best.panels + best.others):
        # Long dot products need no packing, which only many rows and columns repay.
        enough = minimum(maximum(extent_of(terms) // _TERMS_PER_ROW, Poly.of(_FEWEST_ROWS)), Poly.of(_MOST_DOTTED_ROWS))
        return best if plan.at_least(minimum(height, extent_of(best.columns)) - enough, 0) else None
    # A batch of short matrices that share an operand takes the rows of its tiles from the batch.
    alike = (way for way in ways if way.columns is best.columns and way.panels == best.panels)
    return next((way for way in alike if plan.at_least(extent_of(way.rows), _FEWEST_ROWS)), None)


def epilogues_of(plan: Planner, block: str) -> list[str]:
    """The elementwise blocks that take over the results cell for cell, in order."""
    function, chain = plan.sch.function, [block]
    shape = [axis for axis in site_for(function, block).block.axes if axis.kind != "R"]
    for name in plan.blocks()[plan.blocks().index(block) + 1 :]:
        site = site_for(function, name)
        made = {buffer for each in chain for buffer in outputs(function, site_for(function, each).block)}
        taken = [access.over_axes for access in accesses(site) if access.touch.buffer in made and access.touch.reads]
        is_map = len(site.block.axes) == len(shape) and all(axis.kind != "R" for axis in site.block.axes)
        later = plan.blocks()[plan.blocks().index(block) :]
        waits = any(other.name in later and other.name not in chain for other in producers(function, site.block))
        if taken and is_map and not waits and name not in plan.done and len({read.indices for read in taken}) == 1:
            picked = {index.factor for index in taken[0].indices}
            if all(axis.var in picked or axis.kind == "O" or to_poly(axis.stop) == 1 for axis in site.block.axes):
                chain.append(name)
    return chain[1:]
