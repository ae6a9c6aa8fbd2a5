"""Sizes that a kernel's checks make multiples of a constant, which is what lets wide accesses be proved aligned."""

from kscript.arith.poly import Atom, Poly
from kscript.ir.nodes import Binary, Body, Const, Expr, Let, Var
from kscript.ir.traverse import rewrite_expressions, substitution
from kscript.lower.scopes import Scope


def _units(scope: Scope) -> dict[Var, int]:
    """From facts such as `N % 4 + K % 8 <= 0`."""
    units = {}
    for fact in scope.context.facts:
        remainders = [term[0] for term, scale in fact.terms.items() if len(term) == 1 and scale < 0]
        atoms = [each for each in remainders if isinstance(each, Atom) and each.kind == "mod" and each.args[1].constant]
        for atom in atoms if len(atoms) == len(fact.terms) else ():
            if isinstance(size := atom.args[0].factor, Var) and size.role == "size":
                units[size] = atom.args[1].constant or 1
    return units


def is_multiple(value: Poly, unit: int, scope: Scope) -> bool:
    return value.substitute({size: Poly.of(size) * known for size, known in _units(scope).items()}) % unit == 0


def in_multiples(body: Body, scope: Scope) -> Body:
    """Write each such size as its unit times a new size."""
    values: dict[Var, Expr] = {}
    bindings = []
    for size, unit in _units(scope).items():
        count = Var(f"{size.name}_over_{unit}", role="size")
        values[size] = Binary("mul", count, Const(unit))
        bindings.append(Let(count, Binary("floordiv", size, Const(unit))))
    return (*bindings, *rewrite_expressions(body, substitution(values))) if values else body
