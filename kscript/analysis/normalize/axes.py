"""Gives every block axes that name its executions. Declared axes are kept only if they really do."""

from dataclasses import replace

from kscript.analysis.inits import hoist_inits, init_depth, init_nest
from kscript.analysis.normalize.blocking import is_plain, unravelled, with_init_inline
from kscript.analysis.rewrite import Loops, map_blocks
from kscript.analysis.sites import Site, Unproved, level_of, sites
from kscript.analysis.tiles import is_whole, stays_in_domain, tile_of
from kscript.analysis.touches import touches
from kscript.analysis.validate import check_coverage
from kscript.arith.intervals import Context
from kscript.errors import KernelError
from kscript.ir.build import is_const
from kscript.ir.names import Names
from kscript.ir.nodes import Axis, Block, Body, Expr, For, Function, Prefetch, Stmt, Unravel, Var
from kscript.ir.traverse import (
    all_expressions,
    find,
    rewrite_statements,
    substitute,
    substitution,
    variables,
)


def _outer_indices(body: Body) -> set[Var]:
    used = {expr for expr in all_expressions(body) if isinstance(expr, Var) and expr.role == "index"}
    return used - {loop.var for loop in find(For, body)}


def _reduction_loops(block: Block, loops: list[Var]) -> set[Var] | None:
    """The loops that the init goes before; None if it cannot be hoisted, because they also pick its cells."""
    if not block.init:
        return set()
    init = substitute(block.init, {axis.var: axis.binding for axis in block.axes})
    if not block.axes:
        cells = variables(*(index for touch in touches(init) if touch.writes for index in touch.indices))
        reducing = set(loops) - cells
    else:
        reducing = variables(*(axis.binding for axis in block.axes if axis.kind == "R")) & set(loops)
    others = variables(*(axis.binding for axis in block.axes if axis.kind != "R"))
    return reducing if reducing.isdisjoint(others | _outer_indices(init)) else None


def _over_loops(block: Block, around: Loops) -> Block:
    """The block with one axis for each loop."""
    loops = [loop for loop in around if isinstance(loop, For)]
    reducing = _reduction_loops(block, [loop.var for loop in loops])
    init: Body = ()
    if reducing is None or any(variables(lp.start, lp.stop) & reducing for lp in loops if lp.var not in reducing):
        body, reducing = with_init_inline(block), set()
    else:
        body = with_init_inline(replace(block, init=()))
        spatial = tuple(condition for condition in block.guard if reducing.isdisjoint(variables(condition)))
        init = with_init_inline(replace(block, body=block.init, init=(), guard=spatial)) if block.init else ()
    names = Names()
    renamed: dict[Var, Expr] = {}
    axes = []
    for loop in loops:
        start, stop = map(substitution(renamed), (loop.start, loop.stop))
        var = renamed[loop.var] = Var(names.fresh(f"v{loop.name}"))
        axes.append(Axis(var, start, stop, loop.var, "R" if loop.var in reducing else "S"))
    return replace(block, axes=tuple(axes), body=substitute(body, renamed), init=substitute(init, renamed), guard=())


def _check_init(block: Block) -> None:
    written = [touch for touch in touches(block.init) if touch.writes and touch.private_depth is None]
    picking = variables(*(index for touch in written for index in touch.indices))
    for axis in block.axes if block.init else ():
        if axis.kind == "R" and axis.var in _outer_indices(block.init):
            problem = f"the init runs before the reduction starts, but it uses the reduction axis {axis.var.name}"
            raise KernelError(problem, block.span, hint="An axis that picks the cell is spatial: declare it with S.")
        picks = axis.var in picking or (is_const(axis.start, 0) and is_const(axis.stop, 1))  # one value needs no index
        if axis.kind == "S" and not picks and not any(each.kind == "R" for each in block.axes):
            problem = f"{axis.var.name} is declared spatial, but it does not pick the cell that the block writes"
            raise KernelError(problem, block.span, hint="Declare it with R, or ks.axis.reduce.")


def _is_hint(block: Block) -> bool:
    """Such a block may run any number of times."""
    return all(isinstance(stmt, Prefetch) for stmt in block.body) and not block.init


def _names_its_executions(site: Site) -> bool:
    block = site.block
    if is_plain(block) or (block.init and not block.axes and (site.path or block.guard)):
        return False
    declared: set[Var] = set()
    for axis in block.axes:
        if any(var.role == "index" for var in variables(axis.start, axis.stop) - declared):
            return False
        declared.add(axis.var)
    if not _outer_indices(block.init + block.body) <= declared or not (_is_hint(block) or tile_of(site, 0).exact):
        return False
    try:
        if block.init:
            init_nest(site, init_depth(site))
    except Unproved:
        return False
    reducing = {axis.var for axis in block.axes if axis.kind == "R" and block.init}
    ragged = any(variables(axis.start, axis.stop) & reducing for axis in block.axes if axis.kind != "R")
    return not ragged and stays_in_domain(site)


def _recomputes_safely(function: Function) -> bool:
    """Whether the blocks that repeat or skip instances are just producers: the validator's test of each step."""
    try:
        check_coverage(hoist_inits(function))
    except Unproved:
        return False
    return True


def _divide_fused_loops(function: Function) -> Function:
    def dissolve(stmt: Stmt) -> Stmt | Body:
        if not isinstance(stmt, Unravel):
            return stmt
        level = level_of(stmt, Context())
        assert level.index is not None
        values, inside = unravelled(stmt.parts, level.index, [stop for _, stop in level.ranges.values()])
        return map_blocks(substitute(stmt.body, values), lambda b, _: replace(b, guard=(inside, *b.guard)))

    return replace(function, body=rewrite_statements(function.body, dissolve))


def _rebind(function: Function, blocks: set[Block]) -> Function:
    body = map_blocks(function.body, lambda block, loops: _over_loops(block, loops) if block in blocks else block)
    return replace(function, body=body)


def bind_axes(function: Function) -> Function:
    for site in sites(function):
        _check_init(site.block)
    unnamed = [site for site in sites(function) if not _names_its_executions(site)]
    if not any(level.index is not None for site in unnamed for level in site.path):
        bound = _rebind(function, {site.block for site in unnamed})
        declared = {site.block for site in sites(function)} & {site.block for site in sites(bound)}
        partial = [site for site in sites(bound) if site.block in declared and not is_whole(site)]
        partial = [site for site in partial if not _is_hint(site.block)]
        is_all_declared = not any(site.path for site in unnamed)  # as in a printed schedule
        if not partial or (is_all_declared and _recomputes_safely(bound)):
            return bound
        if not any(level.index is not None for site in partial for level in site.path):
            return _rebind(bound, {site.block for site in partial})
    return bind_axes(_divide_fused_loops(function))
