"""When two accesses touch one cell: quickly by the digits of their indices, or else exactly by isl."""

from collections.abc import Sequence
from math import gcd

from kscript.analysis.accesses import Access
from kscript.analysis.sites import shared_depth, variables_of, whatever_the_marks
from kscript.arith.convert import to_expr
from kscript.arith.poly import Poly
from kscript.arith.sets import Point, System
from kscript.arith.solve import solve
from kscript.ir.evaluate import evaluate
from kscript.ir.nodes import Var


def _determined(first: Access, second: Access, depth: int) -> set[Var]:
    inner = first.path[depth:]
    links = [(level.index, level.position) for level in inner if level.index is not None]
    units = [(Poly.of(v), start) for level in inner for v, (start, stop) in level.ranges.items() if stop - start == 1]
    equations = [*zip(first.indices, second.indices, strict=True)]
    equations += [(var, var) for var, start in units if start.is_fixed and var.factor in second.context.ranges]
    values = solve(equations, variables_of(inner), first.context, links, second.tidy)
    return {var for var, value in values.items() if _is_same(Poly.of(var), value, second)}


def _is_same(var: Poly, value: Poly, access: Access) -> bool:
    return value == var or access.context.proves(value - var, var - value)


@whatever_the_marks
def free_loops(first: Access, second: Access, depth: int) -> tuple[Var, ...] | None:
    """The shared loops below `depth` in which two executions that touch one cell may differ; None if they never do.

    The loops above `depth` are taken to be equal.
    """
    shared = first.path[: shared_depth([first.path, second.path])]
    equal = set(variables_of(shared[:depth]))
    for left, right in zip(first.indices, second.indices, strict=True):
        if (gap := (left - right).constant) and not left.has_data:
            stride = gcd(*(scale for term, scale in left.terms.items() if term))  # 2 * i is never 2 * j + 1
            if (stride and gap % stride) or all(var.role != "index" or var in equal for var in left.variables):
                return None
    free = [level.var for level in shared[depth:] if level.index is None]
    same = {left.factor for left, right in zip(first.indices, second.indices, strict=True) if left == right}
    free = [var for var in free if var not in same]
    for one, other in [(first, second), (second, first)][: 1 + (first is not second)]:
        if free:
            pinned = _determined(one, other, depth)
            free = [var for var in free if var not in pinned]
    return tuple(free)


def add_execution(system: System, access: Access, copy: int) -> None:
    system.require_context(access.context, copy)
    system.exact &= access.touch.place.certain
    for level in access.path:
        if level.index is not None:
            system.require(f"{system.text(level.index - level.position, copy)} = 0")


def add_conflict(system: System, first: Access, second: Access, depth: int, copies: tuple[int, int]) -> None:
    """Require two executions that touch one cell in one iteration of the loops above `depth`."""
    one, other = copies
    add_execution(system, first, one)
    add_execution(system, second, other)
    free = free_loops(first, second, depth) or ()
    shared = first.path[: shared_depth([first.path, second.path])]
    equal = [
        Poly.of(var)
        for n, level in enumerate(shared)
        for var in level.ranges
        if n < depth or (level.index is None and var not in free)
    ]
    for left, right in [*zip(first.indices, second.indices, strict=True), *zip(equal, equal, strict=True)]:
        system.require(f"{system.text(left, one)} = {system.text(right, other)}")
    for level in shared[depth:]:
        if level.index is not None:  # isl cannot multiply sizes, but it can use that positions grow with their parts
            index = [system.text(level.index, copy) for copy in copies]
            parts = [Poly.of(part) for part in level.ranges]
            for way in (1, -1):
                earlier = precedes(system, parts, copies[::way], False)
                system.require(
                    f"({' < '.join(index[::way])} and {earlier}) or ({' >= '.join(index[::way])} and not {earlier})"
                )


def precedes(system: System, loops: Sequence[Poly], copies: Sequence[int], on_tie: bool) -> str:
    """That the first copy comes before the second, comparing `loops` in turn."""
    text = "true" if on_tie else "false"
    for loop in reversed(loops):
        one, other = (system.text(loop, copy) for copy in copies)
        text = f"({one} < {other} or ({one} = {other} and {text}))"
    return text


def _value(poly: Poly, point: Point, copy: int) -> str:
    values = {var: point.get((var, copy), point.get((var, 0))) for var in poly.variables}
    known = not poly.has_data and None not in values.values()
    try:
        return str(evaluate(to_expr(poly), values)) if known else "?"
    except KeyError:
        return "?"


def _iteration(access: Access, loops: Sequence[Var], point: Point, copy: int) -> str:
    own = ", ".join(f"{var.name}={point[var, copy]}" for var in loops if (var, copy) in point)
    return f"iteration {own}" if own else f'block "{access.site.block.name}"'


def describe(earlier: tuple[Access, int], later: tuple[Access, int], point: Point, loops: Sequence[Var] | None) -> str:
    """The conflict at `point` in words. Each access comes with its copy. Without `loops`, all of its own are named."""
    access, copy = later
    indices = [_value(index, point, copy) for index in access.indices]
    name = access.touch.buffer.name
    cell = f"the same cell of {name}" if "?" in indices else f"{name}[{', '.join(indices)}]" if indices else name
    names, verbs = [], []
    for each, number in (later, earlier):
        own = [level.var for level in each.path if level.index is None] if loops is None else loops
        names.append(_iteration(each, own, point, number))
        verbs.append("updates" if each.touch.update else "writes" if each.touch.writes else "reads")
        if loops is None and earlier[0].site is not access.site and own:
            names[-1] += f' of block "{each.site.block.name}"'
    if "?" in indices:
        return f"{names[0]} may {verbs[0][:-1]} {cell} that {names[1]} {verbs[1]}"
    return f"{names[0]} {verbs[0]} {cell}, which {names[1]} {verbs[1]}{' too' if verbs[0] == verbs[1] else ''}"
