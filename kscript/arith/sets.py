"""Exact questions about integer points, answered by isl. It is imported only when intervals are not enough."""

from collections.abc import Collection, Iterable
from typing import Any

from kscript.arith.intervals import Context
from kscript.arith.poly import Atom, Factor, Monomial, Poly
from kscript.ir.nodes import Var

# isl's own operation count does not bound its time, so larger questions are not asked at all.
_MAX_DIMENSIONS = 64
_MAX_DIVISIONS = 14
_MAX_CHOICES = 10
_MAX_OPERATIONS = 200_000

Point = dict[tuple[Var, int], int]


class Undecided(Exception):
    """The question is past the limits."""


class System:
    """Constraints over several numbered copies of the loop variables. Sizes and scalars are shared, as copy 0.

    What isl cannot express becomes a free unknown, which can only add points; `exact` then turns false.
    """

    def __init__(self) -> None:
        self.exact = True
        self._names: dict[tuple[Monomial, int], str] = {}
        self._constraints: list[str] = []
        self._seen: set[tuple[Atom, int]] = set()
        self._unknowns = 0

    def text(self, poly: Poly, copy: int) -> str:
        terms = (f"{scale}*{self._monomial(term, copy)}" if term else str(scale) for term, scale in poly.terms.items())
        return f"({' + '.join(terms) or 0})"

    def require(self, constraint: str) -> None:
        self._constraints.append(constraint)

    def require_facts(self, facts: Iterable[Poly], copy: int) -> None:
        for fact in facts:
            self.require(f"{self.text(fact, copy)} >= 0")

    def require_context(self, context: Context, copy: int) -> None:
        for var, (low, high) in context.ranges.items():
            self.exact &= low is not None and high is not None
            self.require_facts([Poly.of(var) - low] if low is not None else [], copy)
            self.require_facts([high - Poly.of(var)] if high is not None else [], copy)
        self.require_facts(context.facts, copy)

    def _monomial(self, monomial: Monomial, copy: int) -> str:
        factor = monomial[0]
        if len(monomial) == 1 and isinstance(factor, Atom) and (text := self._expressible(factor, copy)):
            return text
        poly = Poly({monomial: 1})
        if poly.has_data:
            self._unknowns += 1
            key = (monomial, -self._unknowns)
        else:
            key = (monomial, copy if any(var.role == "index" for var in poly.variables) else 0)
        if key not in self._names:
            name = self._names[key] = f"x{len(self._names)}"
            self.exact &= len(monomial) == 1 and isinstance(factor, Var)
            self._bound_unknown(name, monomial, copy)
        return self._names[key]

    def _expressible(self, atom: Atom, copy: int) -> str | None:
        if atom.expr is not None or (atom.kind in ("floordiv", "mod") and atom.args[1].constant is None):
            return None
        self._seen.add((atom, copy))
        args = [self.text(arg, copy) for arg in atom.args]
        if atom.kind == "select":
            return f"({args[0]} >= 0 ? {args[1]} : {args[2]})"
        if atom.kind in ("min", "max"):
            return f"({atom.kind}({args[0]}, {args[1]}))"
        divisor = atom.args[1].constant
        return f"floor({args[0]}/{divisor})" if atom.kind == "floordiv" else f"({args[0]} mod {divisor})"

    def _bound_unknown(self, name: str, monomial: Monomial, copy: int) -> None:
        factor: Factor = monomial[0]
        if all(isinstance(each, Var) and each.role == "size" for each in monomial):
            self.require(f"{name} >= 0")
        elif len(monomial) == 1 and isinstance(factor, Atom) and factor.expr is not None and factor.args:
            self.require(f"{self.text(factor.args[0], copy)} <= {name} <= {self.text(factor.args[1], copy)}")

    def _set(self, *more: str) -> Any:
        import islpy

        divisions = sum(atom.kind in ("floordiv", "mod") for atom, _ in self._seen)
        too_many = divisions > _MAX_DIVISIONS or len(self._seen) - divisions > _MAX_CHOICES
        if too_many or len(self._names) > _MAX_DIMENSIONS:
            raise Undecided
        context = islpy.Context()
        context.set_max_operations(_MAX_OPERATIONS)
        condition = " and ".join(f"({constraint})" for constraint in [*dict.fromkeys(self._constraints), *more])
        return islpy.Set(f"{{ [{', '.join(self._names.values())}] : {condition or 'true'} }}", context=context)

    def find(self, *more: str) -> Point | None:
        """A point that also meets the constraints in `more`, or None if there is none."""
        import islpy

        try:
            point = self._set(*more).sample_point()
            if point.is_void():
                return None
            values = (point.get_coordinate_val(islpy.dim_type.set, n).to_python() for n in range(len(self._names)))
            return {
                (monomial[0], copy): value
                for (monomial, copy), value in zip(self._names, values, strict=True)
                if len(monomial) == 1 and isinstance(monomial[0], Var)
            }
        except islpy.Error as error:
            raise Undecided from error

    def always_reaches(self, constraint: str, moving: Collection[Var]) -> bool:
        """Whether, at all sizes that leave any point, some values of the `moving` variables meet `constraint`."""
        import islpy

        try:
            reached, every = self._set(constraint), self._set()
            for position, (monomial, _) in reversed(list(enumerate(self._names))):
                if monomial[0] in moving:
                    reached, every = (each.project_out(islpy.dim_type.set, position, 1) for each in (reached, every))
            return self.exact and bool(every.is_subset(reached))
        except islpy.Error as error:
            raise Undecided from error


def follows(claim: Poly, context: Context) -> bool:
    """Whether `claim` is never negative in `context`: by intervals if they can, else by isl."""
    if context.proves(claim):
        return True
    system = System()
    system.require_context(context, 1)
    system.require_facts([-claim - 1], 1)
    try:
        return system.find() is None
    except Undecided:
        return False
