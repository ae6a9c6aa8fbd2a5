"""Saying how a loop or a block runs."""

from dataclasses import replace

from kscript.analysis.inits import hoist_inits
from kscript.analysis.races import dependent_loops
from kscript.analysis.rewrite import blocks_in, replace_blocks
from kscript.analysis.sites import Unproved, sites
from kscript.arith.convert import to_expr, to_poly
from kscript.ir.nodes import Block, For, Function, LoopKind, Reduce, Stmt
from kscript.ir.printer import expression
from kscript.ir.traverse import find, jumps, rewrite_statements, variables
from kscript.schedule.edit import replace_loop
from kscript.schedule.primitive import Proposal, primitive


def _legal_loops(kernel: Function, loop: For, kind: LoopKind, wording: str) -> str:
    inside = blocks_in([loop])
    site = next((site for site in sites(kernel) if site.block in inside), None)
    if site is None:
        return ""
    dependent = dependent_loops(hoist_inits(kernel), kind)
    legal = [level.var.name for level in site.path if level.index is None and level.var not in dependent]
    advice = f'Loops of block "{site.block.name}" that can {wording}: {", ".join(legal) or "none"}.'
    reduces = any(axis.kind == "R" and loop.var in variables(axis.binding) for axis in site.block.axes)
    if kind is LoopKind.PARALLEL and reduces and find(Reduce, site.block.body):
        advice += f" For a reduction, first use rfactor({loop.name!r}, 0) or atomic({site.block.name!r})."
    return advice


def _mark(kernel: Function, loop: For, kind: LoopKind) -> Proposal:
    if kind is not LoopKind.UNROLLED and jumps(loop.body, ("break",)):
        raise Unproved("whether an iteration runs depends on a break or a return in the earlier ones", loop.span)
    return Proposal(replace_loop(kernel, loop, replace(loop, kind=kind, thread_axis="")))


@primitive(
    "run loop {loop} in parallel",
    lambda kernel, loop: _legal_loops(kernel, loop, LoopKind.PARALLEL, "run in parallel"),
)
def parallel(kernel: Function, loop: For) -> Proposal:
    """Share the loop's iterations among threads, whenever there is enough work to pay for them."""
    return _mark(kernel, loop, LoopKind.PARALLEL)


@primitive(
    "vectorize loop {loop}",
    lambda kernel, loop: _legal_loops(kernel, loop, LoopKind.VECTORIZED, "be vectorized"),
)
def vectorize(kernel: Function, loop: For) -> Proposal:
    """Run the loop's iterations in the lanes of vectors. Any extent and stride will do, and so will a reduction."""
    return _mark(kernel, loop, LoopKind.VECTORIZED)


@primitive("unroll loop {loop}")
def unroll(kernel: Function, loop: For) -> Proposal:
    """Repeat the loop's body once per iteration. The extent must be a constant."""
    extent = to_poly(loop.stop) - to_poly(loop.start)
    if extent.constant is None:
        raise Unproved(
            f"its extent {expression(to_expr(extent))} is not a constant",
            hint=f"split({loop.name!r}, 4) first, and unroll the inner loop.",
        )
    return _mark(kernel, loop, LoopKind.UNROLLED)


@primitive('make block "{block}" atomic')
def atomic(kernel: Function, block: Block) -> Proposal:
    """Make the block's updates, such as `h[k] += 1`, atomic, so that its reduction loops can run in parallel."""
    shared = (*kernel.arguments, *kernel.temporaries)
    updates = [update for update in find(Reduce, block.body) if update.cells[0].buffer in shared]
    if not updates:
        raise Unproved("it has no update of a cell, such as `h[k] += 1`, that may run in any order", block.span)
    if any(len(update.cells) > 1 for update in updates):
        raise Unproved("it updates two cells at once", block.span, hint="Use rfactor instead.")

    def mark(stmt: Stmt) -> Stmt:
        return replace(stmt, atomic=True) if isinstance(stmt, Reduce) and stmt in updates else stmt

    return Proposal(replace_blocks(kernel, {block: replace(block, body=rewrite_statements(block.body, mark))}))


@primitive('stream block "{block}"')
def stream(kernel: Function, block: Block) -> Proposal:
    """Let the block's vector stores bypass the cache. This pays for outputs that are too large to stay in it."""
    return Proposal(replace_blocks(kernel, {block: replace(block, streaming=True)}))
