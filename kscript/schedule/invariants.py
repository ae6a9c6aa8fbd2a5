"""Taking work out of a loop whose iterations all do the same."""

from dataclasses import replace

from kscript.analysis.accesses import accesses
from kscript.analysis.bounds import obligations
from kscript.analysis.inits import hoist_inits
from kscript.analysis.rewrite import blocks_in, loop_variables, loops_in, map_blocks, replace_blocks, with_buffers
from kscript.analysis.sites import Unproved, sites
from kscript.analysis.tiles import is_whole
from kscript.analysis.touches import touches
from kscript.analysis.validate import validate
from kscript.arith.convert import to_poly
from kscript.arith.poly import Poly
from kscript.ir.nodes import (
    Allocate,
    Block,
    Buffer,
    Checked,
    Compare,
    Expr,
    For,
    Function,
    If,
    Load,
    Reduce,
    Store,
    Var,
)
from kscript.ir.traverse import all_expressions, read_buffers, rewrite_accesses, statements
from kscript.schedule.edit import only_blocks, path_to, replace_loop, site_for, with_own_loops
from kscript.schedule.handles import outputs
from kscript.schedule.primitive import Proposal, primitive


def _fellow_writers(kernel: Function, block: Block) -> tuple[list[Block], set[Buffer]]:
    """The blocks that have a share in the block's results, as a sum and its division by a count do, and the results."""
    written = {other: set(outputs(kernel, other)) for other in blocks_in(kernel.body)}
    buffers = set(written[block])
    while more := {buffer for own in written.values() if own & buffers for buffer in own} - buffers:
        buffers |= more
    return [other for other, own in written.items() if own & buffers], buffers


def _axis_of(block: Block, loop: For) -> Var:
    axis = next((axis for axis in block.axes if axis.binding is loop.var), None)
    if axis is None or [to_poly(axis.start), to_poly(axis.stop)] != [to_poly(loop.start), to_poly(loop.stop)]:
        raise Unproved(f'that loop is only a piece of an axis of block "{block.name}"', hint="Hoist before splitting.")
    return axis.var


def _copy_dimensions(blocks: list[Block], buffers: set[Buffer], loop: For) -> dict[Buffer, int]:
    """For each result, the dimension along which every iteration has a copy of its own."""
    places: dict[Buffer, set[tuple[int, Poly]]] = {}
    for block in blocks:
        own = Poly.of(_axis_of(block, loop))
        for touch in touches(block.init + block.body):
            if touch.buffer in buffers:
                shifts = {(n, to_poly(index) - own) for n, index in enumerate(touch.indices)}
                places[touch.buffer] = shifts & places.get(touch.buffer, shifts)
    found = {buffer: [n for n, shift in same if shift.is_fixed] for buffer, same in places.items()}
    for buffer, dimensions in found.items():
        if not dimensions:
            raise Unproved(f"its iterations share cells of {buffer.name}", loop.span)
    return {buffer: min(dimensions) for buffer, dimensions in found.items()}


def _is_harmless(kernel: Function, block: Block) -> bool:
    """Whether the block ends and raises nothing, whatever the sizes are and the buffers hold."""
    names = (block.name, f"{block.name}_init")
    if any(obligations(site) for site in sites(hoist_inits(kernel)) if site.block.name in names):
        return False
    if any(buffer.container for buffer in read_buffers([block])):
        return False
    inside = list(statements(block.init + block.body))
    is_plain = all(
        isinstance(stmt, (Store, Reduce, If)) or (isinstance(stmt, Allocate) and not stmt.buffer.shape)
        for stmt in inside
    )
    return is_plain and not any(isinstance(expr, Checked) for expr in all_expressions(inside))


def _only_if(condition: Expr, block: Block) -> Block:
    init, body = ((If(condition, part),) if part else () for part in (block.init, block.body))
    return replace(block, init=init, body=body)


def _without_dimensions(kernel: Function, dimensions: dict[Buffer, int]) -> Function:
    narrow = {
        old: replace(old, shape=old.shape[:n] + old.shape[n + 1 :], alignments=()) for old, n in dimensions.items()
    }
    for site in sites(hoist_inits(kernel)):
        checked = [(each.access.touch, each.axis) for each in obligations(site)]
        checked += [(use.touch, n) for use in accesses(site) for n, at in enumerate(use.indices) if at.has_data]
        for touch, n in checked:
            if dimensions.get(touch.buffer) == n:
                raise Unproved(f"an index of {touch.buffer.name} would no longer be checked", touch.span)

    def drop(cell: Load) -> Load:
        if (n := dimensions.get(cell.buffer)) is None:
            return cell
        return Load(narrow[cell.buffer], cell.indices[:n] + cell.indices[n + 1 :], cell.span)

    return with_buffers(replace(kernel, body=rewrite_accesses(kernel.body, drop)), narrow)


@primitive('hoist block "{block}" out of loop {loop}')
def hoist(kernel: Function, block: Block, loop: For) -> Proposal:
    """Compute a temporary once, in front of a loop whose iterations all compute the same values for it."""
    path_to(kernel, loop)
    blocks, buffers = _fellow_writers(kernel, block)
    inside = blocks_in([loop])
    if block not in inside:
        raise Unproved("it is not inside that loop")
    if not buffers or not buffers <= set(kernel.temporaries) - {result.buffer for result in kernel.results}:
        raise Unproved("only a block that writes temporaries can be hoisted", block.span)
    for other in blocks:
        if other not in inside or not is_whole(site_for(kernel, other)):
            raise Unproved(f'block "{other.name}" does not do all of its work in that loop, once', other.span)
    if not all(to_poly(bound).is_fixed for bound in (loop.start, loop.stop)):
        raise Unproved("its range depends on another loop", loop.span)
    dimensions = _copy_dimensions(blocks, buffers, loop)

    rest = only_blocks(loop, set(inside) - set(blocks))
    alone = only_blocks(loop, blocks)
    (copy,) = with_own_loops(alone, set(loop_variables(alone)) & set(loop_variables(rest)))
    assert isinstance(copy, For)
    parted = replace_loop(kernel, loop, (copy, *rest))
    validate(kernel, parted)
    after = _without_dimensions(parted, dimensions)
    repeated = next(each for each in loops_in(after.body) if each.var is copy.var)
    gone = {copy.var, *(_axis_of(other, copy) for other in blocks_in([repeated]))}
    once = map_blocks(repeated.body, lambda b, _: replace(b, axes=tuple(a for a in b.axes if a.var not in gone)))
    if not gone.isdisjoint(all_expressions(once)):
        raise Unproved("what it computes depends on that loop", block.span)
    after = replace_loop(after, repeated, once)
    # An empty loop ran none of this.
    runs = Compare("lt", loop.start, loop.stop)
    risky = (other for other in blocks_in(once) if not _is_harmless(after, other))
    return Proposal(replace_blocks(after, {other: _only_if(runs, other) for other in risky}))
