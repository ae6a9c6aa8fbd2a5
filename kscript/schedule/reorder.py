"""Changing the order of nested loops."""

from collections.abc import Sequence
from dataclasses import replace

from kscript.analysis.rewrite import Loops, loops_in
from kscript.analysis.sites import Unproved
from kscript.arith.convert import to_condition, to_expr, to_poly
from kscript.arith.intervals import Context
from kscript.arith.poly import Poly
from kscript.ir.nodes import Body, Expr, For, Function, Unravel, Var
from kscript.ir.traverse import expressions, variables
from kscript.schedule.edit import context_in, path_to, rebind, replace_loop, with_own_loops
from kscript.schedule.loops import split
from kscript.schedule.primitive import Proposal, primitive

Header = For | Unravel


def _declared(headers: Sequence[Header]) -> set[Var]:
    return {var for header in headers for var in ((header.var,) if isinstance(header, For) else header.parts)}


def _chain(kernel: Function, loops: Sequence[For]) -> Loops:
    """Everything from the outermost of `loops` to the innermost."""
    path = max((path_to(kernel, loop) for loop in loops), key=len)
    if stray := next((loop for loop in loops if loop not in path), None):
        innermost = next(loop for loop in loops if loop is path[-1])
        raise Unproved(f"{stray.name} and {innermost.name} are not nested in each other")
    while len(path[-1].body) == 1 and isinstance(parts := path[-1].body[0], Unravel):
        path = (*path, parts)
    return path[min(map(path.index, loops)) :]


def _arrange(chain: Loops, loops: Sequence[For]) -> list[Header]:
    """The new order, with each fused loop's parts as far out as they can be known."""
    wanted = iter(loops)
    waiting = [header for header in chain if isinstance(header, Unravel)]
    order: list[Header] = []
    for header in chain:
        if isinstance(header, For):
            order.append(next(wanted) if header in loops else header)
        for parts in list(waiting):
            if variables(*expressions(parts)).isdisjoint(_declared(chain) - _declared(order)):
                order.append(parts)
                waiting.remove(parts)
    return order


def _widen(loop: For, later: set[Var], context: Context) -> tuple[For, list[Expr]]:
    """A range that does not depend on the loops that are now inside, and the guards that keep the old one."""
    start, stop = to_poly(loop.start), to_poly(loop.stop)
    lowest, highest = context.lower(start, later), context.upper(stop, later)
    if lowest is None or highest is None:
        raise Unproved(f"the range of {loop.name} depends on a loop that would be inside it", loop.span)
    var = Poly.of(loop.var)
    limits = [var - start] * (lowest != start) + [stop - 1 - var] * (highest != stop)
    return replace(loop, start=to_expr(lowest), stop=to_expr(highest)), [to_condition(limit) for limit in limits]


def _wrap(headers: Sequence[Header], body: Body) -> Body:
    for header in reversed(headers):
        body = (replace(header, body=body),)
    return body


@primitive("reorder loops {loops}")
def reorder(kernel: Function, *loops: For) -> Proposal:
    """Put nested loops in this order, in the places that they take now.

    Statements that stand between them keep as many of the loops as they can, and get copies of the rest.
    """
    if len(set(loops)) < len(loops):
        raise Unproved("a loop is listed twice")
    chain = _chain(kernel, loops) if loops else ()
    order = _arrange(chain, loops)
    if order == list(chain):
        return Proposal(kernel)
    outer = path_to(kernel, next(header for header in chain if isinstance(header, For)))[:-1]
    context = context_in(kernel, (*outer, *chain))
    widened: dict[Header, Header] = {}
    guards: dict[Header, list[Expr]] = {}
    for position, header in enumerate(order):
        later = _declared(order[position + 1 :])
        if isinstance(header, For) and variables(header.start, header.stop) & later:
            widened[header], guards[header] = _widen(header, later, context)

    def guarded(body: Body, around: Loops) -> Body:
        guard = [condition for header in around for condition in guards.get(header, ())]
        return rebind(body, {}, guard) if guard else body

    # What goes before and after the next loop, for each number of loops around it.
    before: list[Body] = [()] * (len(order) + 1)
    after: list[Body] = [()] * (len(order) + 1)
    for depth in range(1, len(chain)):
        around, body = chain[:depth], chain[depth - 1].body
        kept = next(n for n, header in enumerate(order) if header not in around)
        copied = [widened.get(header, header) for header in order[kept:] if header in around]
        copied = [replace(header, stores=()) if isinstance(header, For) else header for header in copied]
        at = body.index(chain[depth])
        first, last = (
            with_own_loops(_wrap(copied, guarded(part, around)), _declared(copied)) if part else ()
            for part in (body[:at], body[at + 1 :])
        )
        before[kept], after[kept] = before[kept] + first, last + after[kept]
    body = guarded(chain[-1].body, chain)
    for depth, header in reversed(list(enumerate(order))):
        body = (*before[depth], replace(widened.get(header, header), body=body), *after[depth])
    return Proposal(replace_loop(kernel, chain[0], body), moves=True)


def loop_of(kernel: Function, var: Var) -> For:
    return next(loop for loop in loops_in(kernel.body) if loop.var is var)


@primitive("tile loops {a} and {b}")
def tile(kernel: Function, a: For, b: For, size_a: int, size_b: int) -> Proposal:
    """Split two loops and return the pieces in their new order: outer `a`, outer `b`, inner `a`, inner `b`."""
    if a is b:
        raise Unproved("they are the same loop")
    pieces: list[Var] = []
    for loop, size in ((a, size_a), (b, size_b)):
        step = split(kernel, loop_of(kernel, loop.var), [None, size])
        assert isinstance(step.made, list)
        kernel, pieces = step.kernel, pieces + step.made
    order = pieces[::2] + pieces[1::2]
    return Proposal(reorder(kernel, *(loop_of(kernel, var) for var in order)).kernel, order, moves=True)
