"""Gives each iteration its own copy of a temporary that it fills before reading, so that the loop is free to move."""

from dataclasses import replace

from kscript.analysis.accesses import Access, Uses, reads, uses_by_buffer, writes
from kscript.analysis.bounds import is_exact
from kscript.analysis.conflicts import free_loops
from kscript.analysis.normalize.blocking import expand, is_plain, redirect
from kscript.analysis.sites import shared_depth, variables_of
from kscript.arith.poly import Poly
from kscript.arith.solve import solve
from kscript.ir.nodes import Block, Function
from kscript.ir.traverse import find, read_buffers, written_buffers


def _covers(write: Access, read: Access) -> bool:
    """Whether `write` has certainly reached the cell earlier in the same iteration of the loops that they share."""
    inner = write.path[shared_depth([write.site.path, read.site.path]) :]
    if write.site is read.site or not is_exact(write) or any(level.index is not None for level in inner):
        return False
    unknowns = variables_of(inner)
    values = solve(zip(write.indices, read.indices, strict=True), unknowns, write.context, tidy=read.tidy)
    if len(values) < len(unknowns):
        return False
    facts = list(write.context.facts)
    for level in inner:
        start, stop = level.ranges[level.var]
        facts += [Poly.of(level.var) - start, stop - 1 - Poly.of(level.var)]
    gaps = [left.substitute(values) - right for left, right in zip(write.indices, read.indices, strict=True)]
    claims = [*(fact.substitute(values) for fact in facts), *gaps, *(-gap for gap in gaps)]
    return all(read.context.proves(read.tidy(claim)) for claim in claims)


def _is_filled_first(uses: Uses) -> bool:
    return all(any(_covers(write, read) for write in writes(uses[: uses.index(read)])) for read in reads(uses))


def privatize_scratch(function: Function) -> Function:
    spelled_out = [block for block in find(Block, function.body) if not is_plain(block)]
    fixed = {*read_buffers(spelled_out), *written_buffers(spelled_out)}
    body, temporaries = function.body, list(function.temporaries)
    for position, buffer in enumerate(function.temporaries):
        uses = uses_by_buffer(function).get(buffer)
        if not uses or buffer in fixed:
            continue
        shared = uses[0].path[: shared_depth([use.site.path for use in uses])]
        reused = {var for write in writes(uses) for var in free_loops(write, write, 0) or ()} if shared else set()
        loops = tuple(level.var for level in shared if level.var in reused)
        if loops and _is_filled_first(uses) and (copy := expand(buffer, loops, shared[-1].context)):
            body, temporaries[position] = redirect(body, buffer, copy), copy.buffer
    return function if body is function.body else replace(function, body=body, temporaries=tuple(temporaries))
