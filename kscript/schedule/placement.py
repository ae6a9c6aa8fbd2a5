"""Moving a block into the loops of its consumers or its producer."""

from dataclasses import replace

from kscript.analysis.accesses import Access, accesses, uses_by_buffer
from kscript.analysis.inits import hoist_inits, hoisted_site
from kscript.analysis.rewrite import blocks_in, replace_blocks
from kscript.analysis.sites import Unproved, sites
from kscript.ir.nodes import Block, Buffer, For, Function, Stmt
from kscript.ir.traverse import read_buffers, rewrite_statements
from kscript.schedule.edit import insert_after, insert_before, path_to, site_for
from kscript.schedule.handles import outputs
from kscript.schedule.nests import axes_following, nest_following, nest_for_readers
from kscript.schedule.primitive import Proposal, primitive


def producers(kernel: Function, block: Block) -> list[Block]:
    """The other blocks that write what this one reads."""
    read = set(read_buffers([block]))
    blocks = blocks_in(kernel.body)
    return [other for other in blocks[: blocks.index(block)] if not read.isdisjoint(outputs(kernel, other))]


def consumers(kernel: Function, block: Block) -> list[Block]:
    written = set(outputs(kernel, block))
    blocks = blocks_in(kernel.body)
    return [other for other in blocks[blocks.index(block) + 1 :] if not written.isdisjoint(read_buffers([other]))]


def _loops_of(kernel: Function, blocks: list[Block], role: str) -> str:
    paths = [site.path for site in sites(kernel) if site.block in blocks]
    names = dict.fromkeys(level.var.name for path in paths for level in path if level.index is None)
    return f"The loops of its {role} are: {', '.join(names) or 'none'}."


def _uses_under(kernel: Function, buffers: list[Buffer], loop: For) -> list[Access]:
    uses = uses_by_buffer(hoist_inits(kernel))
    return [use for buffer in buffers for use in uses.get(buffer, ()) if use.site.depth_of(loop.var)]


def _consumers_outside(kernel: Function, block: Block, loop: For, *_: object) -> str:
    every = consumers(kernel, block)
    outside = [each.name for each in every if each not in blocks_in([loop])]
    is_split = 0 < len(outside) < len(every)
    return f"Its consumers outside that loop may have to move in first: {', '.join(outside)}." if is_split else ""


@primitive('compute block "{block}" at loop {loop}', _consumers_outside)
def compute_at(kernel: Function, block: Block, loop: For, preserve_unit_loops: bool = False) -> Proposal:
    """Move a producer into a loop of its consumers, to make just what each iteration needs. Overlaps are recomputed."""
    path_to(kernel, loop)
    rest = replace_blocks(kernel, {block: None})
    readers = [use for use in _uses_under(rest, outputs(kernel, block), loop) if use.touch.reads]
    if not readers:
        raise Unproved(
            "no other block in that loop reads what it writes",
            hint=_loops_of(kernel, consumers(kernel, block), "consumers")
            + " To move a consumer into its producer's loop, use reverse_compute_at.",
        )
    site = readers[0].site
    depth = min(read.site.depth_of(loop.var) or 0 for read in readers)  # Some may be outside a fused loop's parts.
    names = {name for read in readers for name in (read.site.block.name, read.site.block.name.removesuffix("_init"))}
    nest = nest_for_readers(block, readers, depth, preserve_unit_loops)
    return Proposal(insert_before(rest, site, depth, nest, names), moves=True)


@primitive('move block "{block}" into loop {loop}')
def reverse_compute_at(kernel: Function, block: Block, loop: For, preserve_unit_loops: bool = False) -> Proposal:
    """Move a consumer into a loop of its producer, to use what each iteration has just made."""
    path_to(kernel, loop)
    inside = [other for other in producers(kernel, block) if site_for(kernel, other).depth_of(loop.var)]
    if not inside:
        raise Unproved(
            "no earlier block in that loop writes what it reads",
            hint=_loops_of(kernel, producers(kernel, block), "producers")
            + " To move a producer into its consumer's loop, use compute_at.",
        )
    reads = [use for use in accesses(hoisted_site(site_for(kernel, block))) if use.touch.reads]
    options = []
    for producer in inside:
        site = hoisted_site(site_for(kernel, producer))
        for store in accesses(site):
            readers = [read for read in reads if store.touch.writes and read.touch.buffer is store.touch.buffer]
            options.append((axes_following(readers, store) if readers else {}, site))
    follows, site = max(reversed(options), key=lambda option: len(option[0]))
    depth = site.depth_of(loop.var) or 0
    nest = nest_following(block, site, depth, follows, preserve_unit_loops)
    rest = replace_blocks(kernel, {block: None})
    return Proposal(insert_after(rest, site, depth, nest, [other.name for other in inside]), moves=True)


def without_storage_marks(kernel: Function, buffers: list[Buffer]) -> Function:
    def unmark(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and any(buffer in buffers for buffer in stmt.stores):
            return replace(stmt, stores=tuple(buffer for buffer in stmt.stores if buffer not in buffers))
        return stmt

    return replace(kernel, body=rewrite_statements(kernel.body, unmark))


@primitive('store block "{block}" at loop {loop}')
def store_at(kernel: Function, block: Block, loop: For) -> Proposal:
    """Keep a producer's buffer across the loops inside `loop`, so that each iteration computes only what is new."""
    path_to(kernel, loop)
    buffers = outputs(kernel, block)
    if visible := [buffer.name for buffer in buffers if buffer not in kernel.temporaries]:
        raise Unproved(f"{visible[0]} belongs to the caller", hint="Only a temporary can be stored in a loop.")
    uses = uses_by_buffer(hoist_inits(kernel))
    for use in (use for buffer in buffers for use in uses[buffer]):
        if not use.site.depth_of(loop.var):
            raise Unproved(
                f'block "{use.site.block.name}" uses {use.touch.buffer.name} outside that loop',
                use.touch.span,
                hint="First use compute_at with that loop, or one inside it.",
            )

    def mark(stmt: Stmt) -> Stmt:
        return (
            replace(stmt, stores=(*stmt.stores, *buffers)) if isinstance(stmt, For) and stmt.var is loop.var else stmt
        )

    return Proposal(replace(kernel, body=rewrite_statements(without_storage_marks(kernel, buffers).body, mark)))
