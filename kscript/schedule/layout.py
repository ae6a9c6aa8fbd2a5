"""How and where a temporary is kept in memory, and fetching ahead."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kscript.analysis.accesses import uses_by_buffer
from kscript.analysis.inits import hoist_inits
from kscript.analysis.regions import extremes, hull
from kscript.analysis.rewrite import with_buffers
from kscript.analysis.sites import Unproved, root_context
from kscript.arith.convert import is_pure, to_expr, to_poly
from kscript.arith.poly import Poly, ceil_div, maximum
from kscript.arith.simplify import rejoin, simplify
from kscript.arith.solve import solve
from kscript.ir.build import ZERO
from kscript.ir.limits import MAX_RANK
from kscript.ir.nodes import Axis, Block, Buffer, Expr, For, Function, Load, Prefetch, Var
from kscript.ir.traverse import rewrite_accesses, substitution
from kscript.schedule.caches import as_scope
from kscript.schedule.edit import fresh_name, insert_before, path_to, whole_number
from kscript.schedule.handles import find_buffer
from kscript.schedule.index_map import IndexMap
from kscript.schedule.nests import Nest
from kscript.schedule.primitive import Proposal, primitive

_SHORTEST_LINE_BYTES = 64


def _temporary(kernel: Function, block: Block, buffer: object) -> Buffer:
    found = find_buffer(kernel, block, buffer, "write", either=True)
    if found not in kernel.temporaries:
        raise Unproved(
            f"{found.name} belongs to the caller",
            hint="Make a copy with cache_read or cache_write, and change that.",
        )
    return found


@primitive("change the scope of {buffer}")
def set_scope(kernel: Function, block: Block, buffer: str | int, scope: str) -> Proposal:
    """Keep a temporary in "global", "shared" or "local" memory. On a CPU the compiler picks the place by its size."""
    found = _temporary(kernel, block, buffer)
    return Proposal(with_buffers(kernel, {found: replace(found, scope=as_scope(scope))}))


@primitive("align {buffer}")
def storage_align(kernel: Function, block: Block, buffer: str | int, axis: int, factor: int, offset: int) -> Proposal:
    """Pad a temporary so that the stride of `axis`, in elements, is `offset` modulo `factor`."""
    found = _temporary(kernel, block, buffer)
    rank = len(found.shape)
    axis = whole_number(axis, "the axis", -rank, rank - 1) % rank
    factor = whole_number(factor, "the factor", most=1 << 20)
    others = tuple(entry for entry in found.alignments if entry[0] != axis)
    alignments = tuple(sorted((*others, (axis, factor, whole_number(offset, "the offset", 0, 1 << 20) % factor))))
    return Proposal(with_buffers(kernel, {found: replace(found, alignments=alignments)}))


@primitive("change the layout of {buffer}")
def transform_layout(kernel: Function, block: Block, buffer: str | int, index_map: Callable[..., Any]) -> Proposal:
    """Keep each cell of a temporary where `index_map` says, such as `lambda i, j: (i // 4, j, i % 4)`.

    No two cells may land in one place. The new shape is padded to fit.
    """
    old = _temporary(kernel, block, buffer)
    mapping = IndexMap.of(index_map, len(old.shape))
    context = root = root_context(kernel.requires)
    for var, length in zip(mapping.inputs, old.shape, strict=True):
        context = context.with_range(var, Poly.of(0), to_poly(length))
    indices = [simplify(index, context) for index in mapping.outputs]
    recovered = solve([(index, Poly.of(Var("cell"))) for index in indices], mapping.inputs, context)
    if lost := [
        var.name for var, n in zip(mapping.inputs, old.shape, strict=True) if var not in recovered and to_poly(n) != 1
    ]:
        raise Unproved(f"cells that differ in {lost[0]} could land in the same place under {mapping}")
    tops = [context.upper(index, mapping.inputs) for index in indices]
    if None in tops or not context.proves(*indices) or len(indices) > MAX_RANK:
        raise Unproved(f"{mapping} must give up to {MAX_RANK} indices that are never negative")
    shape = tuple(to_expr(simplify(maximum(top + 1, Poly.of(0)), root)) for top in tops if top is not None)
    new = replace(old, shape=shape, alignments=())

    def relocate(cell: Load) -> Load:
        if cell.buffer is not old:
            return cell
        place = substitution(dict(zip(mapping.inputs, cell.indices, strict=True)))
        moved = (place(to_expr(index)) for index in indices)
        return Load(new, tuple(to_expr(rejoin(to_poly(at))) if is_pure(at) else at for at in moved), cell.span)

    return Proposal(with_buffers(replace(kernel, body=rewrite_accesses(kernel.body, relocate)), {old: new}))


@primitive('prefetch {buffer} for block "{block}"')
def prefetch(kernel: Function, block: Block, buffer: str | int, loop: For, distance: int = 1) -> Proposal:
    """In each iteration of `loop`, fetch the part of `buffer` that the block needs `distance` iterations on."""
    path_to(kernel, loop)
    found = find_buffer(kernel, block, buffer, "read", either=True)
    ahead = {loop.var: Poly.of(loop.var) + whole_number(distance, "the distance", 0, 1 << 20)}
    uses = [use for use in uses_by_buffer(hoist_inits(kernel))[found] if use.site.block.name == block.name]
    depth = uses[0].site.depth_of(loop.var) if uses else None
    if depth is None:
        raise Unproved(f"the block does not use it inside loop {loop.name}")
    site, name = uses[0].site, fresh_name(kernel, f"{found.name}_prefetch")
    nest = Nest(Block(name, (), ()), site.context_at(depth))
    axes: list[Axis] = []
    for dimension in range(len(found.shape)):
        spans = [extremes(use.over_axes.indices[dimension], use, depth) for use in uses]
        if None in spans or any(use.indices[dimension].has_data for use in uses):
            raise Unproved("its indices depend on data", uses[0].touch.span)
        start, extent = hull([span for span in spans if span], site.context_at(depth))
        step = _SHORTEST_LINE_BYTES // found.dtype.bytes if dimension == len(found.shape) - 1 else 1
        axis = Axis(Var(f"v{dimension}"), ZERO, ZERO, ZERO)
        value = start.substitute(ahead) + nest.loop(axis, Poly.of(0), ceil_div(extent, step)) * step
        low, high = (bound(value, nest.context.ranges) for bound in (nest.context.lower, nest.context.upper))
        if low is None or high is None:
            raise Unproved("its indices are too involved to follow", uses[0].touch.span)
        axes.append(replace(axis, start=to_expr(low), stop=to_expr(high + 1)))
        nest.bindings[axis.var] = value
    cell: tuple[Expr, ...] = tuple(axis.var for axis in axes)
    nest.block = Block(name, tuple(axes), (Prefetch(found, cell),))
    return Proposal(insert_before(kernel, site, depth, nest.finish(), [block.name]), nest.block)
