"""Adds the bounds checks that could not be proved: before the kernel starts where sizes decide, or else in place."""

from collections.abc import Iterator
from dataclasses import replace

from kscript.analysis.accesses import accesses
from kscript.analysis.bounds import Obligation, is_exact, obligations
from kscript.analysis.inits import hoist_inits
from kscript.analysis.rewrite import replace_blocks
from kscript.analysis.sites import Site, sites
from kscript.arith.convert import is_volume, to_condition, to_expr, to_poly
from kscript.arith.poly import Atom, Monomial, Poly
from kscript.ir.build import all_of, any_of, cast, negate
from kscript.ir.dtypes import FLOAT64
from kscript.ir.limits import MAX_INDEX_SCALAR
from kscript.ir.nodes import (
    Assert,
    Binary,
    Body,
    Call,
    Checked,
    Compare,
    Const,
    Expr,
    For,
    Function,
    If,
    Load,
    Stmt,
    Var,
)
from kscript.ir.program import escaped
from kscript.ir.traverse import rewrite_accesses, substitute, variables

_LARGEST_PRODUCT = float(1 << 60)
_SAFE_SCALE = 1 << 12  # times any size or scalar, this still fits


def _size_check(obligation: Obligation, margin: Poly) -> Assert:
    touch, axis = obligation.access.touch, obligation.axis
    size = to_poly(touch.buffer.shape[axis])
    index = margin if obligation.is_lower else size - 1 - margin
    message, values = f"index {{}} is out of range for axis {axis} of {escaped(touch.buffer.name)}", [index]
    if not size.has_data:  # which has no value before the kernel starts
        message, values = message + ", which has size {}", [index, size]
    return Assert(to_condition(margin), message, "size", tuple(map(to_expr, values)), touch.span)


def _dry_run(obligation: Obligation) -> Body:
    """Visit every index without touching memory. A loop that has no say in it only needs to be entered."""
    access = obligation.access
    conditions = access.touch.place.conditions
    body: Body = (_size_check(obligation, obligation.margin),)
    body = (If(all_of(conditions), body),) if conditions else body
    needed = variables(*conditions) | obligation.margin.variables
    for level in reversed(access.path):
        start, stop = map(to_expr, level.ranges[level.var])
        if level.var in needed:
            var = Var(level.var.name)
            body = (For(var, start, stop, substitute(body, {level.var: var})),)
        else:
            body = (If(Compare("lt", start, stop), body),)
        needed |= variables(start, stop)
    return body


def _is_reached(obligation: Obligation) -> bool:
    """Whether the least margin is really reached whenever no loop is empty."""
    access = obligation.access
    is_box = all(bound.is_fixed for level in access.path for bound in level.ranges[level.var])
    moving = [term for term in obligation.margin.terms if not Poly({term: 1}).is_fixed]
    factors = [factor for term in moving for factor in term if not Poly.of(factor).is_fixed]
    is_linear = len(factors) == len(set(factors)) and not any(isinstance(factor, Atom) for factor in factors)
    return is_box and is_linear and is_exact(access) and not access.touch.place.conditions


def _terms(*polys: Poly) -> Iterator[tuple[Monomial, int]]:
    """At any depth."""
    for poly in polys:
        for term, scale in poly.terms.items():
            yield term, scale
            yield from _terms(*(argument for factor in term if isinstance(factor, Atom) for argument in factor.args))


def _fits(term: Monomial, scale: int) -> Assert:
    value: Expr = Const(float(scale), FLOAT64)
    for factor in term:
        value = Binary("mul", value, cast(to_expr(Poly.of(factor)), FLOAT64))
    modest = Compare("lt", Call("abs", (value,), FLOAT64), Const(_LARGEST_PRODUCT, FLOAT64))
    return Assert(modest, "an index made from these sizes does not fit in 64 bits", "size")


def _entry_checks(obligation: Obligation, done: set[object]) -> Iterator[Stmt]:
    least = obligation.least_margin()
    if least is None:
        yield from _dry_run(obligation)
        return
    yield from (_fits(*term) for term in _terms(least) if len(term[0]) + (abs(term[1]) >= _SAFE_SCALE) > 1)
    if not _is_reached(obligation):
        yield If(negate(to_condition(least)), _dry_run(obligation))
        return
    extents = dict.fromkeys(stop - start for level in obligation.access.path for start, stop in level.ranges.values())
    if (key := (least, frozenset(extents))) not in done:
        done.add(key)
        check = _size_check(obligation, least)
        yield replace(check, condition=any_of([check.condition, *(to_condition(-extent) for extent in extents)]))


def _check_in_place(site: Site, unproved: list[Obligation]) -> Body:
    wanted = {(each.access.touch.buffer, each.axis) for each in unproved}
    written = {(each.axis, to_poly(each.access.touch.indices[each.axis])) for each in unproved}

    def check(cell: Load) -> Load:
        indices = list(cell.indices)
        for axis, index in enumerate(indices):
            if (cell.buffer, axis) in wanted and (to_poly(index).has_data or (axis, to_poly(index)) in written):
                label = f"axis {axis} of {cell.buffer.name}"
                indices[axis] = Checked(index, cell.buffer.shape[axis], False, label, cell.span)
        return cell if tuple(indices) == cell.indices else Load(cell.buffer, tuple(indices), cell.span)

    return rewrite_accesses(site.block.body, check)


def _covers(checked: Obligation, other: Obligation) -> bool:
    """Whether `other` holds once `checked` does, as for a store that a comparison with the same cell guards."""
    return checked.margin == other.margin and checked.access.touch.place.includes(other.access.touch.place)


def _exact_terms(function: Function) -> dict[tuple[Monomial, int], None]:
    """The terms that the proofs about indices take as exact integers."""
    polys: dict[Poly, None] = {}
    for access in (access for site in sites(function) for access in accesses(site.domain)):
        bounds = (bound for level in access.path for bound in level.ranges[level.var])
        facts = (fact for fact in access.context.facts if not fact.is_fixed)
        polys.update(dict.fromkeys([*access.indices, *bounds, *facts]))
    return dict.fromkeys(_terms(*polys))


def _is_modest(scalar: Var) -> Assert:
    limit = MAX_INDEX_SCALAR
    within = all_of([Compare("le", scalar, Const(limit)), Compare("ge", scalar, Const(-limit))])
    message = f"{escaped(scalar.name)} is used in index arithmetic, so it must be within ±2**{limit.bit_length() - 1}"
    return Assert(within, message + ", but it is {}", "value", (scalar,))


def add_checks(function: Function) -> tuple[Function, Body]:
    """The kernel with its inits hoisted and the checks that run in place, and those to run before it starts."""
    function = hoist_inits(function)
    terms = _exact_terms(function)
    scalars = {
        factor: None for term, _ in terms for factor in term if isinstance(factor, Var) and factor.role == "scalar"
    }
    volumes = [(term, scale) for term, scale in terms if term and is_volume(term)]
    checks: list[Stmt] = [_fits(term, scale) for term, scale in volumes if len(term) > 2 or abs(scale) >= _SAFE_SCALE]
    done: set[object] = set()
    checked = {}
    for site in sites(function):
        unproved = obligations(site)
        at_entry = [each for each in unproved if not each.depends_on_data]
        checks += [check for each in at_entry for check in _entry_checks(each, done)]
        if in_place := [each for each in unproved if not any(_covers(other, each) for other in at_entry)]:
            checked[site.block] = replace(site.block, body=_check_in_place(site, in_place))
    return replace_blocks(function, checked) if checked else function, (*map(_is_modest, scalars), *checks)
