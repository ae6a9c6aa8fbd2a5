"""Mapping loops to a GPU. Each step only marks a loop, so the kernel keeps its serial meaning."""

from dataclasses import replace
from math import prod

from kscript.analysis.inits import init_depth, reduction_loops
from kscript.analysis.products import find_product, perfect_nest
from kscript.analysis.rewrite import blocks_in, loops_in
from kscript.analysis.sites import Unproved, sites
from kscript.arith.convert import to_expr, to_poly
from kscript.ir.launches import AXIS_LIMITS, BLOCK_AXES, MOST_STAGES, MOST_THREADS, THREAD_AXES, VIRTUAL_AXES
from kscript.ir.nodes import For, Function, LoopKind
from kscript.ir.printer import expression
from kscript.ir.tensor_cores import ATTENTION, TENSOR_INTRINSICS
from kscript.ir.traverse import substitute, written_buffers
from kscript.schedule.edit import context_in, path_to, replace_loop, site_for, whole_number
from kscript.schedule.primitive import Proposal, primitive
from kscript.schedule.reductions import decompose_reduction


def _most_iterations(kernel: Function, loop: For) -> int | None:
    context = context_in(kernel, path_to(kernel, loop)[:-1])
    widest = context.upper(to_poly(loop.stop) - to_poly(loop.start), context.ranges)
    return None if widest is None else widest.constant


def _advice(kernel: Function, loop: For, thread_axis: str) -> str:
    for site in sites(kernel):
        if site.depth_of(loop.var) and loop.var in reduction_loops(site) and thread_axis in BLOCK_AXES:
            remedies = f"atomic({site.block.name!r}) or rfactor({loop.name!r}, 0)"
            return f"Blocks cannot share a reduction as threads can. Bind it to threadIdx, or first use {remedies}."
    return ""


@primitive("bind loop {loop} to {thread_axis}", _advice)
def bind(kernel: Function, loop: For, thread_axis: str) -> Proposal:
    """Run the loop's iterations on a GPU's blocks (`blockIdx.x`), threads (`threadIdx.x`) or virtual threads.

    Threads may share a reduction. Inside another loop on the same axis, they share the filling of a shared tile.
    """
    axes = (*AXIS_LIMITS, *VIRTUAL_AXES)
    if thread_axis not in axes:
        raise Unproved("there is no such axis", hint=f"The axes are: {', '.join(axes)}.")
    count, limit = _most_iterations(kernel, loop), AXIS_LIMITS.get(thread_axis, MOST_THREADS)
    smaller = f"split({loop.name!r}, [None, {min(limit, 128)}]) first, and bind the inner loop."
    if count is None and thread_axis not in BLOCK_AXES:
        extent = expression(to_expr(to_poly(loop.stop) - to_poly(loop.start)))
        raise Unproved(f"its extent {extent} is not a constant", hint=smaller)
    if count is not None and count > limit:
        raise Unproved(f"it has {count:,} iterations, and the limit is {limit:,}", hint=smaller)
    bound = replace(loop, kind=LoopKind.THREAD, thread_axis=thread_axis)
    after = replace_loop(kernel, loop, bound)
    _check_block_size(after, bound)
    return Proposal(after)


def _check_block_size(kernel: Function, loop: For) -> None:
    root = next(each for each in path_to(kernel, loop) if isinstance(each, For) and each.kind is LoopKind.THREAD)
    inside_blocks = loops_in(blocks_in([root]))
    extents: dict[str, int] = {}
    for each in loops_in([root]):
        if each.thread_axis in THREAD_AXES and each not in inside_blocks:
            extents[each.thread_axis] = max(extents.get(each.thread_axis, 1), _most_iterations(kernel, each) or 1)
    if (threads := prod(extents.values())) > MOST_THREADS:
        shape = " x ".join(map(str, extents.values()))
        raise Unproved(f"a block would have {shape} = {threads} threads, and the limit is {MOST_THREADS}")


@primitive("pipeline loop {loop}")
def pipeline(kernel: Function, loop: For, stages: int) -> Proposal:
    """Fetch the loop's shared tiles `stages - 1` iterations ahead, with cp.async where the GPU has it."""
    path_to(kernel, loop)
    if loop.kind not in (LoopKind.SERIAL, LoopKind.UNROLLED):
        raise Unproved(f"it is marked as {loop.thread_axis or loop.kind.value}")
    if not any(buffer.scope == "shared" for buffer in written_buffers(loop.body)):
        hint = f'Use cache_read(..., "shared") and compute_at(..., {loop.name!r}) first.'
        raise Unproved("it fills no shared tile", hint=hint)
    stages = whole_number(stages, "the number of stages", most=MOST_STAGES)
    return Proposal(replace_loop(kernel, loop, replace(loop, stages=stages)))


@primitive("tensorize loop {loop}")
def tensorize(kernel: Function, loop: For, intrinsic: str) -> Proposal:
    """Multiply a tile on tensor cores: "mma" by a warp, or "wgmma" by four. These threads take `threadIdx.x`.

    `loop` is the first of three that run `C += A * B` on 16-bit floats, with C in a local cache and A and B shared.
    For "attention" it is the loop over queries, which with the loops around it becomes a launch of its own.
    """
    path_to(kernel, loop)
    if intrinsic not in TENSOR_INTRINSICS:
        raise Unproved(
            f"there is no intrinsic {intrinsic!r}", hint=f"The intrinsics are: {', '.join(TENSOR_INTRINSICS)}."
        )
    if intrinsic == ATTENTION:
        return Proposal(replace_loop(kernel, loop, replace(loop, intrinsic=intrinsic)))
    loops, block = perfect_nest(loop)
    find_product(loops, substitute(block.body, {axis.var: axis.binding for axis in block.axes}), intrinsic)
    site = site_for(kernel, block)
    moves = bool(block.init) and init_depth(site) > len(site.path) - len(loops)
    if moves:
        kernel = decompose_reduction(kernel, block, loop).kernel
    loop = next(each for each in loops_in(kernel.body) if each.var is loop.var)
    return Proposal(replace_loop(kernel, loop, replace(loop, intrinsic=intrinsic)), moves=moves)
