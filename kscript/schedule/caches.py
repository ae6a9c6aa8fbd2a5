"""Staging a buffer through a copy that can be placed, shrunk and laid out on its own."""

from dataclasses import replace
from typing import get_args

from kscript.analysis.accesses import Access, accesses, uses_by_buffer, writes
from kscript.analysis.inits import hoist_inits, hoisted_site, init_depth
from kscript.analysis.rewrite import replace_blocks
from kscript.analysis.sites import Site, Unproved, feeding, shared_depth, variables_of
from kscript.analysis.storage import sharing_depth, writer_axes
from kscript.analysis.touches import touches
from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly, maximum
from kscript.arith.simplify import simplify
from kscript.ir.build import ZERO, all_of, cast
from kscript.ir.dtypes import FLOAT32, DType
from kscript.ir.names import Names
from kscript.ir.nodes import (
    Allocate,
    Axis,
    Binary,
    Block,
    Body,
    Buffer,
    Expr,
    Function,
    If,
    Load,
    Reduce,
    Scope,
    Stmt,
    Store,
    Var,
)
from kscript.ir.traverse import read_buffers, rewrite_accesses, rewrite_statements, variables, written_buffers
from kscript.schedule.edit import fresh_name, insert_after, insert_before, site_for, whole_number, with_temporaries
from kscript.schedule.handles import find_buffer
from kscript.schedule.nests import nest_following, nest_for_readers, same_axes
from kscript.schedule.primitive import Proposal, primitive

Cell = tuple[Poly, ...]


def as_scope(scope: object) -> Scope:
    scopes: tuple[Scope, ...] = get_args(Scope)
    if scope in scopes:
        return scopes[scopes.index(scope)]
    raise Unproved(f"there is no scope {scope!r}", hint=f"The scopes are: {', '.join(scopes)}.")


def _copies_along(site: Site, axes: list[Axis]) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
    """The extents of leading dimensions that give each value of `axes` its own copy, and the indices into them."""
    context = site.domain.context
    extents, indices = [], []
    for axis in axes:
        low, high = (bound(Poly.of(axis.var), context.ranges) for bound in (context.lower, context.upper))
        if low is None or high is None:
            raise Unproved(f"the range of axis {axis.var.name} is too involved to follow")
        extents.append(to_expr(simplify(maximum(high - low + 1, Poly.of(0)), site.root)))
        indices.append(to_expr(Poly.of(axis.var) - low))
    return tuple(extents), tuple(indices)


def _redirect(body: Body, buffer: Buffer, cache: Buffer, leading: tuple[Expr, ...], only: Cell | None = None) -> Body:
    def change(cell: Load) -> Load:
        is_wanted = cell.buffer is buffer and only in (None, tuple(map(to_poly, cell.indices)))
        return Load(cache, leading + cell.indices, cell.span) if is_wanted else cell

    return rewrite_accesses(body, change)


def distinct_reads(block: Block, buffer: Buffer) -> list[Cell]:
    """The different cells of `buffer` that the block's body reads, in order."""
    cells = (tuple(map(to_poly, touch.indices)) for touch in touches(block.body) if touch.buffer is buffer)
    return list(dict.fromkeys(cells))


def _epochs(kernel: Function, readers: list[Access], depth: int) -> list[Axis]:
    """The reader's axes, such as time, between whose steps the cells that it reads are written again."""
    site, uses = readers[0].site, uses_by_buffer(kernel)[readers[0].touch.buffer]
    rewritten = {var for level in site.path[sharing_depth(kernel, uses) : depth] for var in level.ranges}
    outer = {var for level in site.path[:depth] for var in level.ranges}
    columns = [set(column) for column in zip(*(read.over_axes.indices for read in readers), strict=True)]
    # No two steps of such an axis read the same cell, so the cell already says which step it is.
    loops = {var for read in readers for var in variables_of(read.over_axes.path)}
    moving = (index.part_with(loops) for index, *others in columns if not others)
    picking = {(part * sign).factor for part in moving for sign in (1, -1)}
    return [
        axis
        for axis in site.block.axes
        if axis.var not in picking
        and (loops := feeding(site.path, [site.bindings[axis.var]])) <= outer
        and loops & rewritten
        and all(to_poly(bound).is_fixed for bound in (axis.start, axis.stop))
    ]


@primitive('cache {buffer} for block "{block}"')
def cache_read(kernel: Function, block: Block, buffer: str | int, scope: str, read: int | None = None) -> Proposal:
    """Make the block read from a copy of `buffer`, and return the block that fills the copy.

    Where the block reads several cells, as in `X[i, k] * X[j, k]`, `read` picks one of them by its position.
    """
    source = find_buffer(kernel, block, buffer, "read")
    if source in written_buffers([block]):
        raise Unproved(f"the block writes {source.name} too", block.span, hint="Use cache_write.")
    in_body = source in read_buffers(block.body)
    part = block.name if in_body else f"{block.name}_init"
    hoisted = hoist_inits(kernel)
    uses = uses_by_buffer(hoisted)[source]
    readers = [use for use in uses if use.site.block.name == part and use.touch.reads]
    site = readers[0].site
    depth = max((shared_depth([site.path, store.site.path]) for store in writes(uses)), default=0)
    epochs = _epochs(hoisted, readers, depth)
    extents, leading = _copies_along(site, epochs)
    name = fresh_name(kernel, f"{source.name}_{as_scope(scope)}")
    cache = Buffer(name, source.dtype, extents + source.shape, as_scope(scope))
    names = Names(axis.var.name for axis in epochs)
    plain = (
        index.name if isinstance(index, Var) and index.role == "index" else "" for index in readers[0].touch.indices
    )
    cell = tuple(Var(names.fresh(name or f"v{axis}")) for axis, name in enumerate(plain))
    axes = (
        *(replace(axis, kind="S") for axis in epochs),
        *(Axis(v, ZERO, n, v) for v, n in zip(cell, source.shape, strict=True)),
    )
    span = readers[0].touch.span
    copy = Block(name, axes, (Store(cache, leading + cell, Load(source, cell, span), span),))
    if in_body:
        cells = distinct_reads(block, source)
        only = None if read is None else cells[whole_number(read, "the position of the read", 0, len(cells) - 1)]
        only = only if only is None or not any(index.has_data for index in only) else None
        reading = replace(block, body=_redirect(block.body, source, cache, leading, only))
    else:
        reading = replace(block, init=_redirect(block.init, source, cache, leading))
    after = with_temporaries(replace_blocks(kernel, {block: reading}), cache)
    nest = nest_for_readers(copy, list(uses_by_buffer(hoist_inits(after))[cache]), depth)
    return Proposal(insert_before(after, site, depth, nest, [block.name]), copy)


def total_type(update: Reduce, cell: int = 0) -> DType:
    """The type in which to keep a running total: as wide as its terms, and for floats at least float32."""
    dtype = update.values[cell].dtype
    return FLOAT32 if dtype.is_float and dtype.bits < 32 and update.reducer in ("add", "mul") else dtype


def widened(value: Expr, dtype: DType) -> Expr:
    if isinstance(value, Binary) and value.op == "mul" and value.dtype is not dtype:
        return Binary("mul", cast(value.left, dtype), cast(value.right, dtype))
    return cast(value, dtype)


def _retyped(body: Body, cache: Buffer) -> Body:
    def fit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Store) and stmt.buffer is cache:
            return replace(stmt, value=cast(stmt.value, cache.dtype))
        if isinstance(stmt, Reduce) and stmt.cells[0].buffer is cache and stmt.values[0].dtype.bits < cache.dtype.bits:
            return replace(stmt, values=(widened(stmt.values[0], cache.dtype),))
        return stmt

    return rewrite_statements(body, fit)


def _always_stores(body: Body, buffer: Buffer) -> bool:
    return any(
        (isinstance(stmt, Store) and stmt.buffer is buffer)
        or (isinstance(stmt, Allocate) and _always_stores(stmt.body, buffer))
        or (isinstance(stmt, If) and _always_stores(stmt.then, buffer) and _always_stores(stmt.otherwise, buffer))
        for stmt in body
    )


def _reads_first(body: Body, buffer: Buffer) -> bool:
    """Whether `body` may read the one cell of `buffer` that it uses before it has stored it."""
    for stmt in body:
        if _reads_first(stmt.body, buffer) if isinstance(stmt, Allocate) else buffer in read_buffers([stmt]):
            return True
        if _always_stores((stmt,), buffer):
            break
    return False


def indices_without_idle_axes(access: Access) -> tuple[Expr, ...]:
    """As they are written, unless they mention an axis that has no effect, as in `k // 8` over `range(8)`."""
    reducing = {axis.var for axis in access.site.block.axes if axis.kind == "R"}
    reducing.update(loop.var for loop in access.touch.place.loops)
    pairs = zip(access.touch.indices, access.over_axes.indices, strict=True)
    return tuple(to_expr(value) if variables(index) & reducing - value.variables else index for index, value in pairs)


def _single_cell(kernel: Function, block: Block, target: Buffer) -> list[Access]:
    """The block's accesses to `target`, which must all be to one cell that its spatial axes pick."""
    names = (block.name, f"{block.name}_init") if block.init else (block.name,)
    own = [use for use in uses_by_buffer(hoist_inits(kernel))[target] if use.site.block.name in names]
    spatial = {axis.var for axis in block.axes if axis.kind != "R"}
    for use in own:
        cell = use.over_axes.indices
        if cell != own[0].over_axes.indices:
            raise Unproved(f"it touches more than one cell of {target.name}", own[0].touch.span, use.touch.span)
        if any(index.has_data or any(v.role == "index" for v in index.variables - spatial) for index in cell):
            raise Unproved(f"the cell of {target.name} depends on data or on a reduction loop", use.touch.span)
    return own


@primitive('cache {buffer} for block "{block}"')
def cache_write(kernel: Function, block: Block, buffer: str | int, scope: str) -> Proposal:
    """Make the block write to a copy of `buffer`, and return the block that copies it out.

    The copy of a float16 or bfloat16 sum is a float32.
    """
    target = find_buffer(kernel, block, buffer, "write")
    own, site = _single_cell(kernel, block, target), hoisted_site(site_for(kernel, block))
    store = next((use for use in writes(accesses(site)) if use.touch.buffer is target), None)
    if store is None:
        raise Unproved(f"only its init writes {target.name}", block.span)
    spatial = [axis for axis in block.axes if axis.kind != "R"]
    picked = writer_axes(store, store.over_axes.indices)
    revisiting = [axis for axis in spatial if axis.var not in picked]
    others = [use for use in uses_by_buffer(hoist_inits(kernel))[target] if use not in own]
    for other in others:
        if shared_depth([site.path, other.site.path]) > init_depth(site):
            raise Unproved(f'block "{other.site.block.name}" uses {target.name} during the reduction', other.touch.span)
    ordered = feeding(site.path, (site.bindings[axis.var] for axis in revisiting))
    depth = max(
        [0, *(shared_depth([site.path, u.site.path]) for u in others), *(site.depth_of(v) or 0 for v in ordered)]
    )

    extents, leading = _copies_along(site, revisiting)
    updates = [use.touch.update for use in own if use.site.block.name == block.name]
    is_plain_sum = all(update and len(update.cells) == 1 for update in updates) and target not in read_buffers(
        block.init
    )
    dtype = total_type(updates[0]) if updates[0] and is_plain_sum and target.dtype.bits < 32 else target.dtype
    name = fresh_name(kernel, f"{target.name}_{as_scope(scope)}")
    cache = Buffer(name, dtype, extents + target.shape, as_scope(scope))
    indices, span = indices_without_idle_axes(store), store.touch.span
    conditions = store.touch.place.conditions
    is_filtered = len(writes(tuple(own))) == 1 and store.touch.place.certain and not store.touch.place.loops
    is_filtered &= all(var.role != "index" or var in {a.var for a in spatial} for var in variables(*conditions))

    def where_written(stmt: Stmt) -> Body:
        return (If(all_of(conditions), (stmt,)),) if conditions and is_filtered else (stmt,)

    init, body = (_retyped(_redirect(part, target, cache, leading), cache) for part in (block.init, block.body))
    reduces = len(spatial) < len(block.axes)
    first = block.init if reduces else (*block.init, *block.body)
    if _reads_first(first, target) or not (_always_stores(first, target) or (is_filtered and not reduces)):
        load = where_written(Store(cache, leading + indices, cast(Load(target, indices, span), dtype), span))
        init, body = (load + init, body) if reduces or init else (init, load + body)
    back = where_written(Store(target, indices, cast(Load(cache, leading + indices, span), target.dtype), span))
    axes = tuple(replace(axis, kind="O" if axis in revisiting else "S") for axis in spatial)
    copy = Block(name, axes, back, streaming=block.streaming)
    writing = replace(block, init=init, body=body, streaming=False)
    after = with_temporaries(replace_blocks(kernel, {block: writing}), cache)
    nest = nest_following(copy, site, depth, same_axes(spatial))
    return Proposal(insert_after(after, site, depth, nest, [block.name]), copy)
