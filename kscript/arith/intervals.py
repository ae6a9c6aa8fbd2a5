"""Proofs and bounds from the ranges of variables. A failed proof says nothing; `sets` can decide the rest."""

from collections.abc import Callable, Collection, Iterable, Iterator

from kscript.arith.convert import to_facts
from kscript.arith.poly import Atom, Factor, Poly, combine, moves_with
from kscript.ir.build import conjuncts
from kscript.ir.nodes import Compare, Expr, Var

# A proof gives up after this many eliminations, so that no verdict depends on the clock.
_PROOF_STEPS = 400


class Context:
    """What is known at one place: the ranges of the loops around it, outermost first, and further facts."""

    __slots__ = ("_depths", "_facts_on", "_proved", "facts", "ranges")

    def __init__(self) -> None:
        self.ranges: dict[Var, tuple[Poly | None, Poly | None]] = {}
        self.facts: tuple[Poly, ...] = ()
        self._depths: dict[Var, int] = {}
        self._facts_on: dict[Factor, tuple[Poly, ...]] = {}
        self._proved: dict[Poly, bool] = {}

    def _copy(self) -> "Context":
        copy = Context()
        copy.ranges, copy.facts = self.ranges.copy(), self.facts
        copy._depths, copy._facts_on = self._depths.copy(), self._facts_on.copy()
        return copy

    def with_range(self, var: Var, start: Poly, stop: Poly) -> "Context":
        """Inside a loop over `range(start, stop)`. A limit that depends on data is left open."""
        inner = self._copy()
        inner.ranges[var] = (None if start.has_data else start, None if stop.has_data else stop - 1)
        inner._depths[var] = len(inner._depths) + 1
        inner._record(stop - start - 1)
        if isinstance(larger := stop.factor, Atom) and larger.kind == "max" and start in larger.args:
            # A loop over `range(max(n, 0))` that runs at all stops at `n`.
            inner._record(larger.args[larger.args[0] == start] - 1 - Poly.of(var))
        return inner

    def with_facts(self, facts: Iterable[Poly]) -> "Context":
        inner = self._copy()
        for fact in facts:
            inner._record(fact)
        return inner

    def assuming(self, condition: Expr) -> "Context":
        """Where `condition` holds. The parts of it that are not about indices are ignored."""
        context = self
        for term in conjuncts(condition):
            facts = to_facts(term)
            if facts is None and isinstance(term, Compare) and term.op == "ne":
                # Unequal to one end of the range is beyond that end.
                ends = to_facts(Compare("eq", term.left, term.right)) or []
                facts = [gap - 1 for gap in ends if context.proves(gap)]
            if facts:
                context = context.with_facts(facts)
        return context

    def _record(self, fact: Poly) -> None:
        if fact.has_data or (fact.constant is not None and fact.constant >= 0):
            return
        fact = fact.scaled_down(fact.content)
        if fact in self.facts:
            return
        self.facts += (fact,)
        deepest = max(map(self._depth, fact.factors()), default=0)
        for factor in dict.fromkeys(fact.factors()):
            if self._depth(factor) == deepest:
                self._facts_on[factor] = (fact, *self._facts_on.get(factor, ()))
        for consequence in self._consequences(fact):
            self._record(consequence)

    def _consequences(self, fact: Poly) -> Iterator[Poly]:
        """The same fact in terms of what is inside its atoms and products."""
        if len(fact.terms) == 2 and fact.offset < 0:
            monomial, weight = next(term for term in fact.terms.items() if term[0])
            if weight > 0 and len(monomial) > 1 and all(self.proves(Poly.of(factor)) for factor in monomial):
                yield from (Poly.of(factor) - 1 for factor in monomial)
        for atom in dict.fromkeys(fact.factors()):
            if isinstance(atom, Atom) and atom.kind in ("min", "max", "floordiv"):
                scale, rest = fact.split(atom)
                if atom.kind == "floordiv":
                    if scale == 1 and atom.args[1].constant is not None and rest.constant is not None:
                        yield atom.args[0] + rest * atom.args[1]
                elif scale == (1 if atom.kind == "min" else -1):
                    yield from (rest + scale * arg for arg in atom.args)

    def _depth(self, factor: Factor) -> int:
        if isinstance(factor, Var):
            return self._depths.get(factor, 0)
        return max((self._depths.get(var, 0) for var in factor.variables), default=0)

    def innermost(self, factors: Iterable[Factor]) -> Factor:
        return max(factors, key=lambda factor: (self._depth(factor), factor.height if isinstance(factor, Atom) else 0))

    def proves(self, *claims: Poly) -> bool:
        """Whether each claim is certainly not negative."""
        for claim in claims:
            if claim not in self._proved:
                self._proved[claim] = _Proof(self).holds(claim, ())
            if not self._proved[claim]:
                return False
        return True

    def sign(self, poly: Poly) -> int:
        """1 if never negative, -1 if never positive, 0 if unknown."""
        if poly.constant is not None:
            return 1 if poly.constant >= 0 else -1
        return 1 if self.proves(poly) else -1 if self.proves(-poly) else 0

    def upper(self, poly: Poly, moving: Collection[Var]) -> Poly | None:
        """A value that `poly` never exceeds, free of data and of the variables in `moving`. Uses ranges, not facts."""
        while pending := [factor for factor in poly.factors() if moves_with(factor, moving)]:
            factor = self.innermost(pending)
            scale, rest = poly.split(factor)
            sign = self.sign(scale)
            if not sign or (factor in scale.factors() and not self.proves(Poly.of(factor))):
                return None
            end = self._end(factor, sign, moving)
            if end is None:
                return None
            poly = scale * end + rest
        return poly

    def lower(self, poly: Poly, moving: Collection[Var]) -> Poly | None:
        negated = self.upper(-poly, moving)
        return None if negated is None else -negated

    def _end(self, factor: Factor, sign: int, moving: Collection[Var]) -> Poly | None:
        """The greatest value of `factor` if `sign` is positive, else the least."""
        high = sign > 0
        if isinstance(factor, Var):
            return self.ranges.get(factor, (None, None))[high]
        if factor.expr is not None:
            return factor.args[high] if factor.args else None
        bound: Callable[[Poly, Collection[Var]], Poly | None] = self.upper if high else self.lower
        if factor.kind in ("floordiv", "mod"):
            value, divisor = factor.args
            if not divisor.variables.isdisjoint(moving) or not self.proves(divisor):
                return None
            if factor.kind == "mod":
                last = divisor - 1 if self.proves(divisor - 1) else combine("max", (divisor - 1, Poly.of(0)))
                return last if high else Poly.of(0)
            end = bound(value, moving)
            return None if end is None else end // divisor
        first, second = (bound(arg, moving) for arg in factor.args[-2:])
        if first is None or second is None:
            either = second if first is None else first
            return either if factor.kind == ("min" if high else "max") else None
        return combine(factor.kind if factor.kind != "select" else "max" if high else "min", (first, second))

    def limits_of(self, factor: Factor, sign: int, holds: Callable[[Poly], bool]) -> Iterator[Poly]:
        """Facts that bound `factor` from below if `sign` is positive, else from above."""
        this = Poly.of(factor)
        if isinstance(factor, Var):
            end = self.ranges.get(factor, (Poly.of(0) if factor.role == "size" else None, None))[sign < 0]
            if end is not None:
                yield (this - end) * sign
        elif factor.expr is not None:
            if factor.args:
                yield (this - factor.args[sign < 0]) * sign
        elif factor.kind in ("floordiv", "mod"):
            value, divisor = factor.args
            if holds(divisor - 1):
                remainder = this if factor.kind == "mod" else value - divisor * this
                yield remainder if (sign > 0) == (factor.kind == "mod") else divisor - 1 - remainder
            if holds(divisor) and holds(value):
                yield this if sign > 0 else value - this
        elif factor.kind == ("max" if sign > 0 else "min"):
            yield from ((this - arg) * sign for arg in factor.args)

    def facts_on(self, factor: Factor) -> tuple[Poly, ...]:
        return self._facts_on.get(factor, ())


class _Proof:
    """Eliminates the innermost factor of a claim with one of its limits, until only a constant is left."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.steps = _PROOF_STEPS

    def holds(self, claim: Poly, used: tuple[Poly, ...]) -> bool:
        if (constant := claim.constant) is not None:
            return constant >= 0
        if self.steps <= 0:
            return False
        self.steps -= 1
        claim = claim.scaled_down(claim.content)
        factor = self.context.innermost(claim.factors())
        scale, rest = claim.split(factor)

        def side(condition: Poly) -> bool:
            return self.holds(condition, used)

        sign, weight = (1, scale) if side(scale) else (-1, -scale)
        if sign < 0 and not side(weight):
            return False
        for fact in self.context.facts_on(factor):
            if fact not in used and self._eliminates(claim, factor, weight, sign, fact, (*used, fact)):
                return True
        for limit in self.context.limits_of(factor, sign, side):
            if self._eliminates(claim, factor, weight, sign, limit, used):
                return True
        if isinstance(factor, Atom) and factor.kind == "select":
            test, then, otherwise = factor.args
            cases = ((test, then), (-test - 1, otherwise))
            return all(self._holds_given(fact, scale * value + rest) for fact, value in cases)
        if isinstance(factor, Atom) and factor.kind == ("min" if sign > 0 else "max"):
            return all(side(scale * arg + rest) for arg in factor.args)
        for (atom, *others), times in (term for term in claim.terms.items() if term[0]):
            if isinstance(atom, Atom) and not others and atom.kind == ("min" if times > 0 else "max"):
                return all(side(claim + (arg - Poly.of(atom)) * times) for arg in atom.args)
        return False

    def _eliminates(
        self, claim: Poly, factor: Factor, weight: Poly, sign: int, fact: Poly, used: tuple[Poly, ...]
    ) -> bool:
        slope = fact.split(factor)[0] * sign
        if slope == weight:
            return self.holds(claim - fact, used)
        if not self.holds(slope - 1, used):
            return False
        # In integers, claim >= 0 follows from slope * claim > -slope.
        return self.holds(claim * slope + slope - 1 - fact * weight, used)

    def _holds_given(self, fact: Poly, claim: Poly) -> bool:
        outer, self.context = self.context, self.context.with_facts([fact])
        try:
            return self.holds(-fact - 1, ()) or self.holds(claim, ())
        finally:
            self.context = outer
