"""How and where a temporary is kept in memory, and fetching ahead."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kscript.analysis.accesses import uses_by_buffer
from kscript.analysis.inits import hoist_inits
from kscript.analysis.regions import extremes, hull
from kscript.analysis.rewrite import with_buffers
from kscript.analysis.sites import Path, Unproved, root_context
from kscript.arith.convert import is_pure, to_expr, to_poly
from kscript.arith.poly import Poly, ceil_div, maximum, product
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

Box = list[tuple[Poly, Poly]]  # the start and the extent on each axis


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


def _whole_box(nest: Nest, box: Box, line: int) -> list[Poly]:
    """A cell in each cache line of the box."""
    steps = [*[1] * (len(box) - 1), line]
    return [
        start + nest.loop(Axis(Var(f"v{n}"), ZERO, ZERO, ZERO), Poly.of(0), ceil_div(extent, step)) * step
        for n, ((start, extent), step) in enumerate(zip(box, steps, strict=False))
    ]


def _share_of_box(nest: Nest, box: Box, line: int, buffer: Buffer, levels: Path) -> list[Poly]:
    """The same, for the share of one iteration of the `levels`. The last index runs on through the following rows."""
    long_axes = [n for n, (_, extent) in enumerate(box) if extent != 1]
    if not long_axes or any(box[n][1] != to_poly(buffer.shape[n]) for n in range(long_axes[0] + 1, len(box))):
        raise Unproved("the part that one iteration needs is not one run of memory")
    turn, turns = Poly.of(0), Poly.of(1)
    for level in (level for level in levels if level.index is None):
        start, stop = level.ranges[level.var]
        turn, turns = turn * (stop - start) + Poly.of(level.var) - start, turns * (stop - start)
    cells = product([extent for _, extent in box]).constant
    if not cells or not turns.constant:
        raise Unproved("the extents of that part and of the loops to spread it over must be constants")
    share = -(-cells // turns.constant)
    return _whole_box(
        nest, [*((start, Poly.of(1)) for start, _ in box[:-1]), (box[-1][0] + turn * share, Poly.of(share))], line
    )


@primitive('prefetch {buffer} for block "{block}"')
def prefetch(
    kernel: Function, block: Block, buffer: str | int, loop: For, distance: int = 1, spread: For | None = None
) -> Proposal:
    """In each iteration of `loop`, fetch the part of `buffer` that the block needs `distance` iterations on.

    With `spread`, a loop further in, each iteration of that one fetches a little of it.
    """
    path_to(kernel, loop)
    found = find_buffer(kernel, block, buffer, "read", either=True)
    ahead = {loop.var: Poly.of(loop.var) + whole_number(distance, "the distance", 0, 1 << 20)}
    uses = [use for use in uses_by_buffer(hoist_inits(kernel))[found] if use.site.block.name == block.name]
    depth, inner = (uses[0].site.depth_of(each.var) if uses else None for each in (loop, spread or loop))
    if depth is None or inner is None or inner < depth:
        raise Unproved(
            f"the block does not use it inside loop {' and then '.join(x.name for x in (loop, spread) if x)}"
        )
    site, name = uses[0].site, fresh_name(kernel, f"{found.name}_prefetch")
    box = []
    for dimension in range(len(found.shape)):
        spans = [extremes(use.over_axes.indices[dimension], use, depth) for use in uses]
        if None in spans or any(use.indices[dimension].has_data for use in uses):
            raise Unproved("its indices depend on data", uses[0].touch.span)
        start, extent = hull([span for span in spans if span], site.context_at(depth))
        box.append((start.substitute(ahead), extent))
    nest, line = Nest(Block(name, (), ()), site.context_at(inner)), _SHORTEST_LINE_BYTES // found.dtype.bytes
    values = _share_of_box(nest, box, line, found, site.path[depth:inner]) if spread else _whole_box(nest, box, line)
    axes: list[Axis] = []
    for dimension, value in enumerate(values):
        low, high = (bound(value, nest.context.ranges) for bound in (nest.context.lower, nest.context.upper))
        if low is None or high is None:
            raise Unproved("its indices are too involved to follow", uses[0].touch.span)
        axes.append(replace(Axis(Var(f"v{dimension}"), ZERO, ZERO, ZERO), start=to_expr(low), stop=to_expr(high + 1)))
        nest.bindings[axes[-1].var] = value
    cell: tuple[Expr, ...] = tuple(axis.var for axis in axes)
    nest.block = Block(name, tuple(axes), (Prefetch(found, cell),))
    return Proposal(insert_before(kernel, site, inner, nest.finish(), [block.name]), nest.block)
