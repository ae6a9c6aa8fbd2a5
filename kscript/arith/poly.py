"""Integer polynomials over variables and atoms: the normal form of an index.

They are exact, where the IR's integers wrap, so they are made only from indices, bounds and the conditions on them.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import reduce
from itertools import chain
from math import gcd
from typing import Literal, TypeAlias

from kscript.ir.nodes import Expr, Var

AtomKind: TypeAlias = Literal["floordiv", "mod", "min", "max", "select", "opaque", "data"]


class Atom:
    """A factor that is not a polynomial.

    `select` is `args[1] if args[0] >= 0 else args[2]`. `opaque` and `data` stand for `expr`, and their `args`, if any,
    are its least and greatest value. A `data` atom reads memory, so it may differ each time that it is evaluated.
    """

    __slots__ = ("_hash", "_key", "args", "expr", "has_data", "height", "kind", "variables")

    def __init__(
        self,
        kind: AtomKind,
        args: "tuple[Poly, ...]",
        expr: Expr | None = None,
        identity: object = None,
        variables: frozenset[Var] = frozenset(),
    ) -> None:
        self.kind, self.args, self.expr = kind, args, expr
        self._key = (kind, frozenset(args) if kind in ("min", "max") else args, identity)
        self._hash = hash(self._key)
        inner = [factor for arg in args for factor in arg.factors() if isinstance(factor, Atom)]
        self.variables: frozenset[Var] = variables.union(*(arg.variables for arg in args))
        self.has_data: bool = kind == "data" or any(atom.has_data for atom in inner)
        self.height: int = 1 + max((atom.height for atom in inner), default=0)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Atom) and self._hash == other._hash and self._key == other._key)


Factor: TypeAlias = Var | Atom
Monomial: TypeAlias = tuple[Factor, ...]


class Poly:
    """A sum of integer multiples of monomials. Terms keep the order in which they were added, so output is stable."""

    __slots__ = ("_hash", "_variables", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._variables: frozenset[Var] | None = None

    @staticmethod
    def of(value: "int | Factor") -> "Poly":
        if isinstance(value, int):
            return Poly({(): value} if value else {})
        return Poly({(value,): 1})

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Poly):
            return self.terms == other.terms
        return isinstance(other, int) and self.constant == other

    def plus(self, other: "Poly", scale: int) -> "Poly":
        if not other.terms:
            return self
        terms = self.terms.copy()
        for monomial, coefficient in other.terms.items():
            if total := terms.get(monomial, 0) + scale * coefficient:
                terms[monomial] = total
            else:
                terms.pop(monomial, None)
        return Poly(terms)

    def __add__(self, other: "Poly | int") -> "Poly":
        return self.plus(other, 1) if isinstance(other, Poly) else self._shifted(other)

    def __sub__(self, other: "Poly | int") -> "Poly":
        return self.plus(other, -1) if isinstance(other, Poly) else self._shifted(-other)

    def _shifted(self, by: int) -> "Poly":
        return self.plus(Poly({(): by}), 1) if by else self

    def __neg__(self) -> "Poly":
        return Poly({monomial: -coefficient for monomial, coefficient in self.terms.items()})

    def __mul__(self, other: "Poly | int") -> "Poly":
        scale = other if isinstance(other, int) else other.constant
        if scale is not None:
            return self if scale == 1 else Poly({m: c * scale for m, c in self.terms.items()} if scale else {})
        assert isinstance(other, Poly)
        terms: dict[Monomial, int] = {}
        for left, left_scale in self.terms.items():
            for right, right_scale in other.terms.items():
                monomial = tuple(sorted(left + right, key=hash))
                terms[monomial] = terms.get(monomial, 0) + left_scale * right_scale
        return Poly({monomial: scale for monomial, scale in terms.items() if scale})

    def __floordiv__(self, other: "Poly | int") -> "Poly":
        divisor = other if isinstance(other, Poly) else Poly.of(other)
        step = divisor.constant
        if step is None:
            return Poly.of(Atom("floordiv", (self, divisor))) if self.terms else self
        if step <= 0:
            return -self // -step if step else divisor
        whole, rest = self.divide(divisor)
        if rest.constant is not None:
            return whole + rest.constant // step
        common = gcd(step, rest.content)
        rest, step = rest.scaled_down(common), step // common
        match (rest - rest.offset).factor:
            case Atom(kind="floordiv", args=(inner, Poly(constant=int(first)))):
                return whole + (inner + rest.offset * first) // (first * step)
        carry = rest.offset // step
        return whole + carry + Poly.of(Atom("floordiv", (rest - carry * step, Poly.of(step))))

    def __mod__(self, other: "Poly | int") -> "Poly":
        divisor = other if isinstance(other, Poly) else Poly.of(other)
        step = divisor.constant
        if step is not None and step <= 0:
            return -(-self % -step) if step else divisor
        rest = self.divide(divisor)[1]
        if step is not None:
            rest = rest - rest.offset + rest.offset % step
        if not rest.terms or (step is not None and rest.constant is not None):
            return rest
        return Poly.of(Atom("mod", (rest, divisor)))

    def divide(self, divisor: "Poly") -> "tuple[Poly, Poly]":
        """`(whole, rest)` with `self == whole * divisor + rest`, where `whole` takes the terms that divide exactly."""
        if not divisor.terms:
            return divisor, self
        lead = max(divisor.terms, key=len)
        whole: dict[Monomial, int] = {}
        for monomial, coefficient in self.terms.items():
            others = _without(monomial, lead)
            if others is not None and coefficient % divisor.terms[lead] == 0:
                whole[others] = coefficient // divisor.terms[lead]
        return Poly(whole), self - Poly(whole) * divisor

    @property
    def content(self) -> int:
        """The greatest common divisor of the terms that are not constant."""
        return gcd(*(coefficient for monomial, coefficient in self.terms.items() if monomial))

    def scaled_down(self, divisor: int) -> "Poly":
        """The floor of the quotient by a divisor of `content`."""
        return self if divisor <= 1 else Poly({m: c // divisor for m, c in self.terms.items() if c // divisor})

    @property
    def offset(self) -> int:
        return self.terms.get((), 0)

    @property
    def constant(self) -> int | None:
        return self.terms.get(()) if len(self.terms) == 1 else None if self.terms else 0

    @property
    def factor(self) -> Factor | None:
        """The single factor that this is, if it is one."""
        if len(self.terms) != 1:
            return None
        ((monomial, coefficient),) = self.terms.items()
        return monomial[0] if coefficient == 1 and len(monomial) == 1 else None

    def factors(self) -> Iterator[Factor]:
        return chain.from_iterable(self.terms)

    @property
    def variables(self) -> frozenset[Var]:
        if self._variables is None:
            found: set[Var] = set()
            for factor in self.factors():
                found.update((factor,) if isinstance(factor, Var) else factor.variables)
            self._variables = frozenset(found)
        return self._variables

    @property
    def has_atoms(self) -> bool:
        return Atom in map(type, self.factors())

    @property
    def has_data(self) -> bool:
        return any(isinstance(factor, Atom) and factor.has_data for factor in self.factors())

    @property
    def is_fixed(self) -> bool:
        """Whether it is the same throughout a call."""
        return not self.has_data and all(var.role != "index" for var in self.variables)

    def part_with(self, variables: Collection[Var]) -> "Poly":
        """The terms that mention one of `variables`, or data."""
        return Poly({m: c for m, c in self.terms.items() if any(moves_with(factor, variables) for factor in m)})

    def split(self, factor: Factor) -> "tuple[Poly, Poly]":
        """`(scale, rest)` with `self == scale * factor + rest`. In a square, `scale` still holds the factor."""
        scale: dict[Monomial, int] = {}
        rest: dict[Monomial, int] = {}
        for monomial, coefficient in self.terms.items():
            if factor in monomial:
                at = monomial.index(factor)
                scale[monomial[:at] + monomial[at + 1 :]] = coefficient
            else:
                rest[monomial] = coefficient
        return Poly(scale), Poly(rest)

    def linear_in(self, var: Var) -> "tuple[Poly, Poly] | None":
        """As `split`, when neither part mentions `var`."""
        scale, rest = self.split(var)
        return None if var in scale.variables or var in rest.variables else (scale, rest)

    def map_factors(self, change: "Callable[[Factor], Poly | None]") -> "Poly":
        """Replace each factor for which `change` gives a polynomial."""
        result = Poly({})
        for monomial, coefficient in self.terms.items():
            changed = [change(factor) for factor in monomial]
            if any(new is not None for new in changed):
                parts = (Poly.of(old) if new is None else new for old, new in zip(monomial, changed, strict=True))
                result = result.plus(reduce(Poly.__mul__, parts), coefficient)
            else:
                result = result.plus(Poly({monomial: 1}), coefficient)
        return result

    def substitute(self, values: "Mapping[Var, Poly]") -> "Poly":
        if self.variables.isdisjoint(values):
            return self

        def change(factor: Factor) -> Poly | None:
            if isinstance(factor, Var):
                return values.get(factor)
            if factor.variables.isdisjoint(values):
                return None
            args = tuple(arg.substitute(values) for arg in factor.args)
            if factor.expr is None:
                return combine(factor.kind, args)
            # Only the bounds follow the substitution, so what is left is an unknown between them.
            mentioned = (values[var].variables if var in values else (var,) for var in factor.variables)
            return Poly.of(Atom("data", args, factor.expr, object(), frozenset().union(*mentioned)))

        return self.map_factors(change)


def moves_with(factor: Factor, variables: Collection[Var]) -> bool:
    if isinstance(factor, Var):
        return factor in variables
    return factor.has_data or not factor.variables.isdisjoint(variables)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def minimum(left: Poly, right: Poly) -> Poly:
    gap = (left - right).constant
    return Poly.of(Atom("min", (left, right))) if gap is None else left if gap <= 0 else right


def maximum(left: Poly, right: Poly) -> Poly:
    gap = (left - right).constant
    return Poly.of(Atom("max", (left, right))) if gap is None else left if gap >= 0 else right


def ceil_div(value: Poly, divisor: Poly | int) -> Poly:
    return (value + divisor - 1) // divisor


def product(factors: "tuple[Poly, ...] | list[Poly]") -> Poly:
    return reduce(Poly.__mul__, factors, Poly.of(1))


def combine(kind: AtomKind, args: tuple[Poly, ...]) -> Poly:
    """An atom of this kind on new arguments, folded where they allow it."""
    if kind == "select":
        test, then, otherwise = args
        if test.constant is not None:
            return then if test.constant >= 0 else otherwise
        for sign, extreme in ((1, maximum), (-1, minimum)):
            if ((then - otherwise) * sign - test).constant in (0, 1):
                return extreme(then, otherwise)
        return Poly.of(Atom(kind, args))
    if kind in ("min", "max"):
        return (minimum if kind == "min" else maximum)(*args)
    return args[0] // args[1] if kind == "floordiv" else args[0] % args[1]
