"""A large array with very short rows, such as points in 3-D, gets a variant in which their length is a constant."""

from collections.abc import Mapping

from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly, product
from kscript.ir.build import ONE, all_of, any_of, negate
from kscript.ir.evaluate import evaluate
from kscript.ir.nodes import Compare, Const, Expr, Function, Var
from kscript.ir.traverse import variables

_LONGEST = 16
_FEWEST_ELEMENTS = 1 << 15


def _row_lengths(function: Function) -> list[Var]:
    shapes = [buffer.shape for buffer in function.arguments]
    lengths = (shape[-1] for shape in shapes if shape)
    if len(variables(*(length for shape in shapes for length in shape))) < 2:
        return []
    return list(dict.fromkeys(length for length in lengths if isinstance(length, Var) and length.role == "size"))


def _is_large(function: Function) -> Expr:
    elements = sum((product([to_poly(n) for n in buffer.shape]) for buffer in function.arguments), Poly.of(0))
    return Compare("ge", to_expr(elements), Const(_FEWEST_ELEMENTS))


def _is_tiny(size: Var) -> Expr:
    return all_of([Compare("ge", size, ONE), Compare("le", size, Const(_LONGEST))])


def tiny_sizes(function: Function, sizes: Mapping[Var, int]) -> dict[Var, int]:
    """Those of `sizes` to fix."""
    tiny = {size: sizes[size] for size in _row_lengths(function) if size in sizes and evaluate(_is_tiny(size), sizes)}
    try:
        return tiny if tiny and evaluate(_is_large(function), sizes) else {}
    except KeyError:
        return {}


def tiny_condition(function: Function, fixed: Mapping[Var, int]) -> Expr:
    """That a call's tiny sizes are just these, given that it has them. Mentions the fixed ones too."""
    others = any_of(_is_tiny(size) for size in _row_lengths(function) if size not in fixed)
    if fixed:
        return all_of([_is_large(function), negate(others)])
    return negate(all_of([others, _is_large(function)]) if _row_lengths(function) else others)
