"""Makes a fill the init of the reduction that follows it."""

from dataclasses import replace

from kscript.analysis.accesses import Access, accesses, uses_by_buffer, writes
from kscript.analysis.inits import hoist_inits
from kscript.analysis.normalize.blocking import PLAIN, is_plain
from kscript.analysis.rewrite import replace_blocks
from kscript.analysis.sites import Site, Unproved, shared_depth, sites
from kscript.analysis.storage import writer_axes
from kscript.analysis.validate import check_orders
from kscript.ir.nodes import Block, Expr, Function, LoopKind, Var
from kscript.ir.traverse import substitute, variables


def _last_fill(function: Function, update: Access) -> Access | None:
    uses = uses_by_buffer(function)[update.touch.buffer]
    earlier = uses[: next(n for n, use in enumerate(uses) if use.site is update.site)]
    if not earlier or not is_plain(block := earlier[-1].site.block) or block.init:
        return None
    fill = earlier[-1]
    alone = [use for use in accesses(fill.site) if use.touch.private_depth is None]
    alone = [use for use in alone if use.touch.writes or use.touch.buffer is fill.touch.buffer]
    own_loops = fill.site.path[shared_depth([fill.site.path, update.site.path]) :]
    is_marked = any(level.kind is not LoopKind.SERIAL for level in own_loops)
    return fill if alone == [fill] and fill.touch.writes and not fill.touch.reads and not is_marked else None


def _over_axes_of(fill: Access, update: Access) -> Block | None:
    """The fill on the update's axes, if there is one instance of it for each value of those that do not reduce."""
    spatial = {axis.var: axis for axis in update.site.block.axes if axis.kind != "R"}
    by_loop = {axis.binding: var for var, axis in spatial.items()}
    needed = writer_axes(fill, update.over_axes.indices)
    pairs: dict[Var, Var] = {}
    for axis in fill.site.block.axes:
        twin = by_loop.get(axis.binding) or (needed[axis.var].factor if axis.var in needed else None)
        if not isinstance(twin, Var) or twin not in spatial:
            return None
        pairs[axis.var] = twin
    if sorted(map(id, pairs.values())) != sorted(map(id, spatial)):
        return None
    twins = {own: update.site.domain.bindings[twin] for own, twin in pairs.items()}
    ranges = {var: bounds for level in update.site.domain.path for var, bounds in level.ranges.items()}
    for level in fill.site.domain.path:
        if tuple(bound.substitute(twins) for bound in level.ranges[level.var]) != ranges[pairs[level.var]]:
            return None
    bindings = {pairs[axis.var]: axis.binding for axis in fill.site.block.axes}
    renamed: dict[Var, Expr] = dict(pairs)
    axes = tuple(replace(axis, binding=bindings[var]) for var, axis in spatial.items())
    return replace(fill.site.block, axes=axes, body=substitute(fill.site.block.body, renamed))


def _keeps_order(function: Function, fill: Block, moved: Block, update: Block) -> bool:
    before = replace_blocks(function, {fill: moved})
    after = replace_blocks(function, {fill: None, update: replace(update, init=moved.body)})
    try:
        check_orders(hoist_inits(before), hoist_inits(after))
    except Unproved:
        return False
    return True


def _is_next_to(fill: Access, update: Access, function: Function) -> bool:
    """The usual spelling, which needs no proof: the fill already stands where the init will run."""
    order = sites(function)
    path, depth = update.site.path, len(fill.site.path)
    kinds = {axis.binding: axis.kind for axis in update.site.block.axes}
    in_place = path[:depth] == fill.site.path and [kinds.get(level.var) for level in path[depth:]].count("R") > 0
    all_reduce = all(kinds.get(level.var) == "R" for level in path[depth:])
    return in_place and all_reduce and order.index(fill.site) + 1 == order.index(update.site)


def _merge(function: Function, site: Site) -> Function:
    block = site.block
    reducing = {axis.var for axis in block.axes if axis.kind == "R"}
    if any(reducing & variables(axis.start, axis.stop) for axis in block.axes if axis.kind != "R"):
        return function
    moved: dict[Site, Block] = {}
    for update in writes(accesses(site)):
        fill = _last_fill(function, update) if update.touch.update and update.touch.private_depth is None else None
        if fill is not None and fill.site not in moved and (twin := _over_axes_of(fill, update)):
            if _is_next_to(fill, update, function) or _keeps_order(function, fill.site.block, twin, block):
                moved[fill.site] = twin
    if not moved:
        return function
    init = tuple(stmt for fill in sites(function) if fill in moved for stmt in moved[fill].body)
    name = max((block.name, *(fill.block.name for fill in moved)), key=lambda name: name != PLAIN)
    gone: dict[Block, Block | None] = dict.fromkeys(fill.block for fill in moved)
    return replace_blocks(function, {**gone, block: replace(block, init=init, name=name)})


def merge_fills(function: Function) -> Function:
    for site in sites(function):
        if is_plain(site.block) and any(axis.kind == "R" for axis in site.block.axes):
            function = _merge(function, site)
    return function
