"""Takes sums and costly formulas out of the loops that they do not depend on."""

from kscript.analysis.accesses import accesses, uses_by_buffer
from kscript.analysis.inits import hoist_inits
from kscript.analysis.rewrite import loops_in
from kscript.analysis.sites import Site
from kscript.auto.fusion import is_marked
from kscript.auto.nest import Nest, extent_of
from kscript.auto.patterns import is_costly, mentions
from kscript.auto.planner import Planner
from kscript.ir.nodes import Buffer, For
from kscript.ir.traverse import all_expressions
from kscript.schedule.edit import site_for
from kscript.schedule.handles import inputs, outputs

_SMALL_TABLE = 64  # along one axis


def _stays_small(nest: Nest, site: Site, loop: For) -> bool:
    """Whether the results for all the loops inside `loop` take no more room than a row or an argument does."""
    reducing = {axis.binding for axis in site.block.axes if axis.kind == "R"}
    loops = nest.loops_of(site)
    kept = [each for each in loops[loops.index(loop) + 1 :] if each.var not in reducing]
    long = [each for each in kept if extent_of(each).constant not in range(_SMALL_TABLE)]
    given = (use for use in nest.accesses if use.touch.buffer in nest.function.arguments)
    return len(long) < 2 or any(all(mentions(use, each.var) for each in long) for use in given)


def _idle_loops(plan: Planner, name: str, hoisted: set[Buffer]) -> list[str]:
    """The loops whose iterations seem to repeat the block's work, if that work is worth keeping."""
    function = plan.sch.function
    site = site_for(function, name)
    block, results = site.block, outputs(function, site.block)
    if not site.path or not results or not set(results) <= set(function.temporaries):
        return []
    is_sum = any(axis.kind == "R" for axis in block.axes) or bool(loops_in(block.body))
    if not (is_sum or any(map(is_costly, all_expressions(block.body))) or hoisted & set(inputs(function, block))):
        return []
    operands = [use for use in accesses(site) if use.touch.buffer not in results]
    idle = [level.var for level in site.path if not any(mentions(use, level.var) for use in operands)]
    if not idle or is_marked(nest := plan.nest(site.path[0].var.name)):
        return []
    own = uses_by_buffer(hoist_inits(function))[results[0]]
    loops = (nest.loops[var] for var in idle if any(mentions(use, var) for use in own))
    return [loop.name for loop in loops if extent_of(loop) != 1 and _stays_small(nest, site, loop)]


def hoist_invariants(plan: Planner) -> None:
    hoisted: set[Buffer] = set()
    for name in plan.blocks():
        while any(plan.attempt("hoist", name, loop) for loop in _idle_loops(plan, name, hoisted)):
            hoisted.update(outputs(plan.sch.function, site_for(plan.sch.function, name).block))
