"""Parting the statements of a loop, and joining loops."""

from dataclasses import replace
from functools import reduce

from kscript.analysis.rewrite import blocks_in, loop_variables, loops_in
from kscript.analysis.sites import Unproved, root_context
from kscript.arith.convert import to_condition, to_expr, to_poly
from kscript.arith.poly import Poly, maximum
from kscript.arith.simplify import simplify
from kscript.ir.nodes import Block, Body, For, Function, Stmt, Unravel, Var
from kscript.ir.traverse import read_buffers, written_buffers
from kscript.schedule.edit import only_blocks, path_to, rebind, replace_loop, with_own_loops
from kscript.schedule.primitive import Proposal, primitive


@primitive('give block "{block}" its own copy of loop {loop}')
def fission(kernel: Function, block: Block, loop: For) -> Proposal:
    """Give a block its own copy of `loop` and the loops inside it, and return that copy."""
    path_to(kernel, loop)
    blocks = blocks_in([loop])
    if block not in blocks:
        raise Unproved("it is not inside that loop")
    at = blocks.index(block)
    result: Body = ()
    made = loop.var
    for group in filter(None, (blocks[:at], [block], blocks[at + 1 :])):
        part = only_blocks(loop, group)
        part = with_own_loops(part, set(loop_variables(part)) & set(loop_variables(result)))
        made = loop_variables(part)[0] if group == [block] else made
        result += part
    return Proposal(replace_loop(kernel, loop, result), made, moves=True)


def _join(kernel: Function, body: Body, paths: list[list[Var]]) -> Body:
    """Merge the loops of `body` that start the paths, and go on inwards along them."""
    starts = [path[0] for path in paths]
    loops = [stmt for stmt in body if isinstance(stmt, For) and stmt.var in starts]
    first, context = loops[0], root_context(kernel.requires)
    ranges = [(to_poly(loop.start), to_poly(loop.stop)) for loop in loops]
    origin = ranges[0][0]
    extent = simplify(reduce(maximum, (stop - start for start, stop in ranges)), context)
    joined: Body = ()
    for loop, (start, stop) in zip(loops, ranges, strict=True):
        value = Poly.of(first.var) - origin + start
        guard = [] if context.proves(stop - start - extent) else [to_condition(stop - 1 - value)]
        joined += rebind(loop.body, {loop.var: to_expr(value)}, guard)
    if len(paths[0]) > 1:
        joined = _join(kernel, joined, [path[1:] for path in paths])
    stores = tuple(dict.fromkeys(buffer for loop in loops for buffer in loop.stores))
    merged = replace(first, stop=to_expr(origin + extent), body=joined, stores=stores)
    begin, end = body.index(first), body.index(loops[-1]) + 1
    between: list[Stmt] = [stmt for stmt in body[begin:end] if stmt not in loops]
    feeds_later = not set(written_buffers(between)).isdisjoint(read_buffers(loops[1:]))
    return (*body[:begin], *((*between, merged) if feeds_later else (merged, *between)), *body[end:])


@primitive("merge loops {loops}")
def merge(kernel: Function, *loops: For) -> Proposal:
    """Run the bodies of loops that follow each other in one loop, and return it. The loops around them merge too."""
    paths = [path_to(kernel, loop) for loop in loops]
    if len(set(loops)) < max(len(loops), 2):
        raise Unproved("two or more different loops are needed")
    depth = next((n for n, level in enumerate(zip(*paths, strict=False)) if len(set(level)) > 1), None)
    if depth is None or len(set(map(len, paths))) > 1:
        raise Unproved("they must be nested equally deep, and not in each other")
    own = [[header.var for header in path[depth:] if isinstance(header, For)] for path in paths]
    if any(isinstance(header, Unravel) for path in paths for header in path[depth:]):
        raise Unproved("one of them is inside a fused loop that the others are not in", hint="Merge before fusing.")
    if len({path[0] for path in own}) < len(own):
        raise Unproved("some of them share more outer loops than the others do", hint="Merge those first.")
    if depth:
        parent = paths[0][depth - 1]
        merged = replace_loop(kernel, parent, replace(parent, body=_join(kernel, parent.body, own)))
    else:
        merged = replace(kernel, body=_join(kernel, kernel.body, own))
    return Proposal(merged, next(loop.var for loop in loops_in(kernel.body) if loop in loops), moves=True)
