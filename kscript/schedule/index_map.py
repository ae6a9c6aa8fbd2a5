"""The index maps of `transform_layout`, as values that can be printed and stored."""

import ast
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kscript.analysis.sites import Unproved
from kscript.arith.convert import to_expr
from kscript.arith.poly import Poly
from kscript.ir.limits import MAX_INDEX_SCALAR
from kscript.ir.nodes import Var
from kscript.ir.printer import expression

_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_MAX_TEXT = 4096
_HINT = "An index map uses + - * // % and integers, as in lambda i, j: (i // 4, j, i % 4)."


def _as_poly(value: Any) -> Poly:
    if isinstance(value, _Index):
        return value.poly
    if abs(number := operator.index(value)) > MAX_INDEX_SCALAR:
        raise TypeError(f"{number} is too large")
    return Poly.of(number)


def _arithmetic(op: Callable[[Poly, Poly], Poly], reflected: bool = False) -> Callable[["_Index", Any], "_Index"]:
    def method(self: "_Index", other: Any) -> "_Index":
        left, right = (self.poly, _as_poly(other))[:: -1 if reflected else 1]
        if op is operator.mul and left.constant is None and right.constant is None:
            raise TypeError("indices cannot be multiplied by each other")
        if op in (operator.floordiv, operator.mod) and (right.constant or 0) <= 0:
            raise TypeError("a divisor must be a positive integer")
        return _Index(op(left, right))

    return method


class _Index:
    """What the user's function is called with."""

    def __init__(self, poly: Poly) -> None:
        self.poly = poly

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __floordiv__, __mod__ = _arithmetic(operator.floordiv), _arithmetic(operator.mod)

    def __neg__(self) -> "_Index":
        return _Index(-self.poly)

    def __bool__(self) -> bool:
        raise TypeError("an index has no truth value")


def _evaluate(node: ast.expr, names: dict[str, _Index]) -> _Index:
    match node:
        case ast.Name(name) if name in names:
            return names[name]
        case ast.Constant(int(value)):
            return _Index(_as_poly(value))
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand, names)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            result: _Index = _OPERATORS[type(op)](_evaluate(left, names), _evaluate(right, names))
            return result
    raise TypeError(f"{ast.unparse(node)} is not index arithmetic")


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class IndexMap:
    inputs: tuple[Var, ...]
    outputs: tuple[Poly, ...]

    @staticmethod
    def of(function: object, rank: int | None = None) -> "IndexMap":
        """From a function, or from the text that `repr` gives, which is never executed."""
        try:
            found = IndexMap._read(function) if isinstance(function, str) else IndexMap._trace(function, rank or 0)
        except (TypeError, ValueError, SyntaxError, RecursionError) as error:
            raise Unproved(f"the index map cannot be read: {error}", hint=_HINT) from None
        if rank not in (None, len(found.inputs)):
            raise Unproved(f"the index map takes {len(found.inputs)} indices, but the buffer has {rank}", hint=_HINT)
        return found

    @staticmethod
    def _trace(function: Any, rank: int) -> "IndexMap":
        formals = inspect.signature(function).parameters.values()
        names = [formal.name for formal in formals if formal.kind is formal.POSITIONAL_OR_KEYWORD][:rank]
        inputs = tuple(Var(name) for name in (*names, *(f"i{axis}" for axis in range(len(names), rank))))
        result = function(*(_Index(Poly.of(var)) for var in inputs))
        return IndexMap(inputs, tuple(map(_as_poly, result if isinstance(result, (tuple, list)) else [result])))

    @staticmethod
    def _read(text: str) -> "IndexMap":
        tree = ast.parse(text, mode="eval").body if len(text) <= _MAX_TEXT else None
        if not isinstance(tree, ast.Lambda):
            raise TypeError(f"it is not a lambda of up to {_MAX_TEXT} characters")
        inputs = tuple(Var(formal.arg) for formal in tree.args.args)
        names = {var.name: _Index(Poly.of(var)) for var in inputs}
        results = tree.body.elts if isinstance(tree.body, (ast.Tuple, ast.List)) else [tree.body]
        return IndexMap(inputs, tuple(_evaluate(result, names).poly for result in results))

    def __repr__(self) -> str:
        results = ", ".join(expression(to_expr(index)) for index in self.outputs)
        return f"lambda {', '.join(var.name for var in self.inputs)}: [{results}]"
