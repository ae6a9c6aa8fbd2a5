"""Taking a reduction apart: its init, and partial results along one of its loops."""

from dataclasses import replace
from itertools import combinations

from kscript.analysis.accesses import Access, accesses, writes
from kscript.analysis.conflicts import free_loops
from kscript.analysis.inits import hoisted_site, init_depth, init_nest, reduction_loops
from kscript.analysis.normalize.blocking import unravelled
from kscript.analysis.normalize.updates import with_reductions
from kscript.analysis.rewrite import blocks_in, loops_in, replace_blocks
from kscript.analysis.sites import Site, Unproved, feeding, sites
from kscript.analysis.tiles import loop_values
from kscript.analysis.validate import validate
from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly, maximum
from kscript.arith.simplify import simplify
from kscript.ir.build import ZERO, all_of, cast
from kscript.ir.nodes import (
    Allocate,
    Axis,
    Binary,
    Block,
    Body,
    Buffer,
    Expr,
    For,
    Function,
    If,
    Load,
    Reduce,
    Stmt,
    Store,
    Unravel,
    Var,
)
from kscript.ir.reducers import REDUCERS
from kscript.ir.traverse import (
    all_expressions,
    find,
    read_buffers,
    rewrite_statements,
    substitute,
    substitution,
    variables,
    written_buffers,
)
from kscript.schedule.caches import indices_without_idle_axes, total_type, widened
from kscript.schedule.edit import (
    fresh_name,
    insert_after,
    insert_before,
    path_to,
    site_for,
    whole_number,
    with_temporaries,
)
from kscript.schedule.nests import nest_following, same_axes
from kscript.schedule.primitive import Proposal, primitive


def _as_store(stmt: Stmt) -> Stmt:
    """With one term and no init, an update is an ordinary assignment."""
    if not isinstance(stmt, Reduce) or stmt.atomic or (op := REDUCERS[stmt.reducer].op) is None:
        return stmt
    (cell,), (value,) = stmt.cells, stmt.values
    return Store(cell.buffer, cell.indices, cast(Binary(op, cast(cell, value.dtype), value), cell.dtype), cell.span)


@primitive('split the init off block "{block}"')
def decompose_reduction(kernel: Function, block: Block, loop: For) -> Proposal:
    """Make the block's init a block of its own, just before `loop`, and return it. Building never needs this."""
    site = site_for(kernel, block)
    if not block.init:
        raise Unproved("it has no init", block.span)
    legal = [level.var for level in site.path[: init_depth(site) + 1] if level.index is None]
    if loop.var not in legal:
        hint = f"It can go before: {', '.join(var.name for var in legal) or 'no loop'}."
        raise Unproved(f"loop {loop.name} is not around the whole of its reduction", hint=hint)
    depth = len(path_to(kernel, loop)) - 1
    nest = init_nest(site, depth)
    (unnamed,) = blocks_in([nest])
    init = replace(unnamed, name=fresh_name(kernel, unnamed.name))
    (nest,) = rewrite_statements((nest,), lambda stmt: init if stmt is unnamed else stmt)
    update = replace(block, init=())
    after = insert_before(replace_blocks(kernel, {block: update}), site, depth, nest, [block.name])
    if any(axis.kind == "R" for axis in block.axes) or loops_in(block.body):
        return Proposal(after, init, moves=True)
    validate(kernel, after)
    return Proposal(
        replace_blocks(after, {update: replace(update, body=rewrite_statements(block.body, _as_store))}), init
    )


def over_axes(site: Site, expr: Expr, known: dict[Var, Expr]) -> Expr:
    """An expression over the loops of `site`, in terms of `known` and of the block's spatial axes."""
    spatial = {axis.var for axis in site.block.axes if axis.kind != "R"}
    values = dict(known)
    for var in variables(expr) - known.keys():
        if var.role == "index":
            value = loop_values(site).get(var)
            if value is None or any(each.role == "index" for each in value.variables - spatial):
                raise Unproved(f"its range depends on loop {var.name}")
            values[var] = to_expr(value)
    return substitution(values)(expr)


def _reopened(site: Site, loop: For) -> tuple[Block, Axis]:
    """The block with one axis for each loop that is tied to `loop`, and the axis of `loop` itself."""
    block = site.block
    tied = {loop.var}
    for _ in block.axes:
        fed = [axis for axis in block.axes if tied & feeding(site.path, [site.bindings[axis.var]])]
        tied = feeding(site.path, (site.bindings[axis.var] for axis in fed))
    if any(axis.kind != "R" for axis in fed):
        raise Unproved(f'it also picks the cell that block "{block.name}" reduces into')
    kept: list[Axis] = []
    ragged: list[Axis] = []  # whose ranges depend on the loop, as in a triangle
    for axis in (axis for axis in block.axes if axis not in fed):
        (ragged if variables(axis.start, axis.stop) & {each.var for each in (*fed, *ragged)} else kept).append(axis)
    if any(axis.kind != "R" for axis in ragged):
        raise Unproved("the range of a loop that picks the cell depends on it")
    values: dict[Var, Expr] = {}
    axes: dict[Var, Axis] = {}
    conditions = []
    for level in site.path:
        if tied.isdisjoint(level.ranges):
            continue
        if level.index is None:
            start, stop = (over_axes(site, to_expr(bound), values) for bound in level.ranges[level.var])
            axes[level.var] = Axis(Var(f"v{level.var.name}"), start, stop, level.var, "R")
            values[level.var] = axes[level.var].var
        else:
            parts, inside = unravelled(tuple(level.ranges), level.index, [stop for _, stop in level.ranges.values()])
            conditions.append(over_axes(site, inside, values))
            values.update({part: over_axes(site, value, values) for part, value in parts.items()})
    guard = [condition for condition in block.guard if tied.isdisjoint(variables(condition))]
    conditions += [over_axes(site, condition, values) for condition in block.guard if condition not in guard]
    reopened = {axis.var: over_axes(site, axis.binding, values) for axis in fed}
    body, rebound = substitute(block.body, reopened), substitution(reopened)
    ragged = [replace(axis, start=rebound(axis.start), stop=rebound(axis.stop)) for axis in ragged]
    axes[loop.var] = replace(axes[loop.var], kind="S")
    if any(
        var.role == "index" and var not in {a.var for a in kept}
        for var in variables(axes[loop.var].start, axes[loop.var].stop)
    ):
        raise Unproved("its range depends on another reduction loop")
    body = (If(all_of(conditions), body),) if conditions else body
    opened = replace(block, axes=(*kept, *axes.values(), *ragged), body=body, init=(), guard=tuple(guard))
    return opened, axes[loop.var]


def _updates(kernel: Function, site: Site) -> list[Access]:
    """The block's updates, once it is clear that nothing else needs their cells until the reduction ends."""
    block, depth = site.block, init_depth(site)
    updates = [use for use in writes(accesses(site)) if use.touch.update and use.touch.private_depth is None]
    reduced = {use.touch.buffer for use in updates}
    original = site_for(kernel, block).block
    if not updates or not set(written_buffers(original.init)) <= reduced | {*_private(original.init)}:
        raise Unproved(f'block "{block.name}" is not a plain reduction, such as a sum or a maximum', block.span)
    for other in sites(kernel):
        if other.depth_of(site.path[depth].var):
            touched = {*read_buffers([other.block]), *written_buffers([other.block])}
            clash = set(written_buffers([other.block])) & set(read_buffers(original.init))
            if clash := clash | (set() if other.block is original else touched & reduced):
                raise Unproved(f'block "{other.block.name}" uses {min(b.name for b in clash)} during the reduction')
    if any(use.touch.buffer in reduced and use not in updates for use in accesses(site)):
        raise Unproved(f'block "{block.name}" reads its result during the reduction', block.span)
    return updates


def _private(body: Body) -> list[Buffer]:
    return [allocation.buffer for allocation in find(Allocate, body)]


def _has_fixed_cells(site: Site, updates: list[Access]) -> bool:
    """Whether each update keeps to one cell of its own throughout the reduction."""
    depth, reducing = init_depth(site), reduction_loops(site)
    spatial = {axis.var for axis in site.block.axes if axis.kind != "R"}
    for use in updates:
        cell = use.over_axes.indices
        if any(index.has_data or any(v.role == "index" for v in index.variables - spatial) for index in cell):
            return False
        if not set(free_loops(use, use, depth) or ()) - {lp.var for lp in use.touch.place.loops} <= reducing:
            return False
    return all(
        one.touch.buffer is not other.touch.buffer
        or one.indices == other.indices
        or free_loops(one, other, depth) is None
        for one, other in combinations(updates, 2)
    )


class _Partials:
    """The buffers of partial results for one block, with an extra dimension at `position`."""

    def __init__(self, kernel: Function, updates: list[Access], extent: Expr, position: int) -> None:
        self.buffers: dict[Buffer, Buffer] = {}
        self._position = position
        for use in updates:
            update, old = use.touch.update, use.touch.buffer
            assert update is not None
            whole_number(position, "the axis", -len(old.shape) - 1, len(old.shape))
            dtype = total_type(update, [cell.buffer for cell in update.cells].index(old))
            name = fresh_name(kernel, f"{old.name}_rf")
            self.buffers.setdefault(old, Buffer(name, dtype, self._inserted(old.shape, extent)))

    def _inserted(self, items: tuple[Expr, ...], item: Expr) -> tuple[Expr, ...]:
        at = self._position % (len(items) + 1)
        return (*items[:at], item, *items[at:])

    def cells(self, update: Reduce, index: Expr) -> tuple[Load, ...]:
        return tuple(Load(self.buffers[c.buffer], self._inserted(c.indices, index), c.span) for c in update.cells)

    def redirect(self, body: Body, index: Expr) -> Body:
        def change(stmt: Stmt) -> Stmt:
            if not isinstance(stmt, Reduce) or stmt.cells[0].buffer not in self.buffers:
                return stmt
            cells = self.cells(stmt, index)
            return Reduce(
                stmt.reducer, cells, tuple(widened(v, c.dtype) for v, c in zip(stmt.values, cells, strict=True))
            )

        return rewrite_statements(body, change)

    def clear(self, updates: list[Reduce], index: Expr) -> Body:
        return tuple(
            Store(cell.buffer, cell.indices, identity, cell.span)
            for update in updates
            for cells in [self.cells(update, index)]
            for cell, identity in zip(cells, REDUCERS[update.reducer].identity([c.dtype for c in cells]), strict=True)
        )

    def combine(self, updates: list[Reduce], index: Expr) -> Body:
        return tuple(Reduce(u.reducer, u.cells, self.cells(u, index), u.atomic) for u in updates)


def _factor(kernel: Function, block: Block, loop: For, position: int) -> tuple[Function, Block]:
    site = hoisted_site(site_for(kernel, block))
    depth, uses = init_depth(site), _updates(kernel, site)
    partial, lane = _reopened(site, loop)
    context = site.domain.context
    count = context.upper(to_poly(lane.stop) - to_poly(lane.start), context.ranges)
    if count is None:
        raise Unproved("its range is too involved to follow")
    partials = _Partials(kernel, uses, to_expr(simplify(maximum(count, Poly.of(0)), site.root)), position)
    index = to_expr(Poly.of(lane.var) - to_poly(lane.start))
    name = fresh_name(kernel, f"{block.name}_rf")
    partial = replace(partial, name=name, body=partials.redirect(partial.body, index))
    spatial = [axis for axis in block.axes if axis.kind != "R"]
    by_cell = {(use.touch.buffer, use.over_axes.indices): use.touch.update for use in uses}
    plain = {(use.touch.update, use.touch.buffer): indices_without_idle_axes(use) for use in uses}
    updates = [
        replace(update, cells=tuple(replace(c, indices=plain.get((update, c.buffer), c.indices)) for c in update.cells))
        for update in dict.fromkeys(filter(None, by_cell.values()))
    ]
    combining = replace(lane, kind="R")
    if _has_fixed_cells(site, uses):
        partial = replace(partial, init=partials.clear(updates, index))
        total = Block(block.name, (*spatial, combining), partials.combine(updates, index), block.init, span=block.span)
        kernel = replace_blocks(kernel, {block: partial})
    elif not (depth or block.init) and len(partials.buffers) == 1:
        # A scatter, such as a histogram: each partial result is a whole copy.
        (target,) = partials.buffers
        axes = [Axis(var := Var(f"v{n}"), ZERO, length, var) for n, length in enumerate(target.shape)]
        every = [replace(updates[0], cells=(Load(target, tuple(axis.var for axis in axes)),))]
        clear = Block(fresh_name(kernel, f"{name}_clear"), (lane, *axes), partials.clear(every, index))
        total = Block(block.name, (combining, *axes), partials.combine(every, index), span=block.span)
        # An update that no loop comes back to is now an ordinary assignment.
        partial = with_reductions(replace(partial, body=rewrite_statements(partial.body, _as_store)), (), site.root)
        kernel = replace_blocks(kernel, {block: partial})
        kernel = insert_before(kernel, site, depth, nest_following(clear, site, depth, {}), [name])
        spatial = []
    else:
        raise Unproved(f'the cell that block "{block.name}" updates changes during the reduction', uses[0].touch.span)
    nest = nest_following(total, site, depth, same_axes(spatial))
    return with_temporaries(insert_after(kernel, site, depth, nest, [name]), *partials.buffers.values()), partial


@primitive("factor the reduction over loop {loop}")
def rfactor(kernel: Function, loop: For, axis: int = 0) -> Proposal:
    """Keep a partial result for each iteration of a reduction loop, which can then run in parallel.

    The partial results have that loop as their dimension `axis`. Returns the block that computes them; the original
    block combines them.
    """
    path_to(kernel, loop)
    blocks = [site.block for site in sites(kernel) if loop.var in reduction_loops(site)]
    if not blocks:
        raise Unproved("no block reduces over it", loop.span)
    made = []
    for block in blocks:
        kernel, partial = _factor(kernel, block, loop, axis)
        made.append(partial)

    def dissolve(stmt: Stmt) -> Stmt | Body:
        """The partial blocks work out the parts of a fused reduction loop themselves."""
        if isinstance(stmt, Unravel) and set(blocks_in(stmt.body)) <= set(made):
            return stmt.body if set(all_expressions(stmt.body)).isdisjoint(stmt.parts) else stmt
        return stmt

    return Proposal(replace(kernel, body=rewrite_statements(kernel.body, dissolve)), made[0])
