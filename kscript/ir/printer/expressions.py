"""Expressions as Python that the parser types exactly as they are typed here."""

import json
import math
from collections.abc import Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from kscript.ir.containers import ACCESSES
from kscript.ir.dtypes import BOOL, FLOAT64, INT64, UINT64, DType
from kscript.ir.equality import equal
from kscript.ir.indexing import is_data
from kscript.ir.nodes import Binary, Buffer, Call, Cast, Checked, Compare, Const, Expr, Load, Select, Unary, Var
from kscript.ir.printer.naming import Naming
from kscript.ir.promotion import SYMBOLS
from kscript.ir.scalars import convert_number


class Level(IntEnum):
    """How tightly Python's operators bind."""

    CONDITIONAL, OR, AND, NOT, COMPARISON = auto(), auto(), auto(), auto(), auto()
    BIT_OR, BIT_XOR, BIT_AND, SHIFT, SUM, PRODUCT = auto(), auto(), auto(), auto(), auto(), auto()
    SIGN, POWER, ATOM = auto(), auto(), auto()


_LEVELS = {
    **{"or": Level.BIT_OR, "xor": Level.BIT_XOR, "and": Level.BIT_AND, "shl": Level.SHIFT, "shr": Level.SHIFT},
    **dict.fromkeys(("add", "sub"), Level.SUM),
    **dict.fromkeys(("mul", "div", "floordiv", "mod"), Level.PRODUCT),
}
_FROM_NUMPY = ("rint", "copysign")


class Text(NamedTuple):
    text: str
    level: Level = Level.ATOM

    def at(self, level: int) -> str:
        return self.text if self.level >= level else f"({self.text})"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else repr(text)


def as_tuple(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def _shortest(value: float, dtype: DType) -> str:
    """The fewest digits that round to `value` in `dtype`."""
    if dtype is not FLOAT64:
        for digits in range(1, 10):
            if convert_number(rounded := float(f"{value:.{digits}g}"), dtype) == value:
                return repr(rounded)
    return repr(value)


def _folded(expr: Expr) -> Expr:
    if isinstance(expr, Cast) and isinstance(inner := _folded(expr.value), Const):
        return Const(convert_number(inner.value, expr.dtype), expr.dtype)
    return expr


class ExpressionPrinter:
    def __init__(self, names: Naming) -> None:
        self.names = names

    def ks(self, name: str, *args: str) -> str:
        return f"{self.names.outer('ks')}.{name}({', '.join(args)})"

    def element_type(self, dtype: DType) -> str:
        return f"{self.names.outer('ks')}.{'bool_' if dtype is BOOL else dtype.name}"

    def _literal(self, const: Const) -> Text:
        value = const.value
        if not const.dtype.is_float:
            text = repr(bool(value) if const.dtype is BOOL else int(value))
        elif math.isfinite(value):
            text = _shortest(float(value), const.dtype)
        else:
            text = "-" * (value < 0) + f"{self.names.outer('np')}.{abs(value)}"
        return Text(text, Level.SIGN if text[0] == "-" else Level.ATOM)

    def _typed(self, const: Const) -> Text:
        return Text(f"{self.element_type(const.dtype)}({self._literal(const).text})")

    def _converted(self, expr: Expr) -> Text:
        """In a place that gives a literal its type."""
        expr = _folded(expr)
        return self._literal(expr) if isinstance(expr, Const) else self._text(expr)

    def _unfolded(self, expr: Expr) -> Text:
        """In a place where the parser would compute with a literal."""
        expr = _folded(expr)
        return self._typed(expr) if isinstance(expr, Const) else self._text(expr)

    def _operands(self, *exprs: Expr) -> list[Text]:
        """Operands of one type, of which at least one says so."""
        if all(isinstance(_folded(expr), Const) for expr in exprs):
            return [self._unfolded(exprs[0]), *map(self._converted, exprs[1:])]
        return [self._converted(expr) for expr in exprs]

    def _binary(self, expr: Binary) -> Text:
        if expr.op == "mul" and expr.left is expr.right and not isinstance(_folded(expr.left), (Const, Var, Load)):
            return Text(f"{self._text(expr.left).at(Level.ATOM)} ** 2", Level.POWER)
        left, right = self._operands(expr.left, expr.right)
        if expr.op in ("min", "max"):
            return Text(self.ks(expr.op, left.text, right.text))
        level = _LEVELS[expr.op]
        return Text(f"{left.at(level)} {SYMBOLS[expr.op]} {right.at(level + 1)}", level)

    def _select(self, expr: Select) -> Text:
        condition, then, otherwise = self._unfolded(expr.condition), expr.then, expr.otherwise
        if expr.dtype is BOOL and isinstance(otherwise, Const) and not otherwise.value:
            return Text(f"{condition.at(Level.NOT)} and {self._text(then).at(Level.AND)}", Level.AND)
        if expr.dtype is BOOL and isinstance(then, Const) and then.value:
            return Text(f"{condition.at(Level.AND)} or {self._text(otherwise).at(Level.OR)}", Level.OR)
        weak = expr.dtype in (BOOL, INT64, FLOAT64)
        first, second = map(self._converted, (then, otherwise)) if weak else self._operands(then, otherwise)
        return Text(f"{first.at(Level.OR)} if {condition.at(Level.OR)} else {second.text}", Level.CONDITIONAL)

    def _text(self, expr: Expr) -> Text:
        match expr := _folded(expr):
            case Var():
                return Text(self.names.of(expr))
            case Const():
                return self._literal(expr) if expr.dtype in (BOOL, INT64, FLOAT64) else self._typed(expr)
            case Binary():
                return self._binary(expr)
            case Load(buffer, indices):
                return Text(self.cell(buffer, indices))
            case Cast(dtype, value):
                return Text(f"{self.element_type(dtype)}({self(value)})")
            case Compare(op, left, right):
                sides = [side.at(Level.BIT_OR) for side in self._operands(left, right)]
                return Text(f" {SYMBOLS[op]} ".join(sides), Level.COMPARISON)
            case Unary("not", value):
                return Text(f"not {self._unfolded(value).at(Level.NOT)}", Level.NOT)
            case Unary(op, value):
                return Text(("-" if op == "neg" else "~") + self._unfolded(value).at(Level.POWER), Level.SIGN)
            case Select():
                return self._select(expr)
            case Call(name, (Load(handle), *args)) if name in ACCESSES:
                parts = (
                    self.names.of(handle),
                    *(self._text(arg).at(Level.BIT_OR * (name == "dict_has")) for arg in args),
                )
                return Text(ACCESSES[name].spelling.format(*parts, len=self.names.outer("len")))
            case Call(name, args):
                texts = [arg.text for arg in self._operands(*args)]
                module = self.names.outer("np" if name in _FROM_NUMPY else "ks")
                return Text(f"{module}.{name}({', '.join(texts)})")
            case Checked(value, size, from_end):
                return Text(self.ks("checked", self.integer(value), self(size), *["from_end=True"] * from_end))

    def __call__(self, expr: Expr) -> str:
        return self._text(expr).text

    def stored(self, value: Expr) -> str:
        return self._converted(value).text

    def condition(self, expr: Expr) -> str:
        return self._unfolded(expr).text

    def integer(self, expr: Expr) -> str:
        """In a place that widens any integer to int64."""
        widened = isinstance(expr, Cast) and expr.value.dtype.is_integer and expr.value.dtype is not UINT64
        return self(expr.value if isinstance(expr, Cast) and widened else expr)

    def _index(self, index: Expr, size: Expr) -> str:
        if isinstance(index, Checked) and index.from_end and is_data(index.value) and equal(index.size, size):
            return self.integer(index.value)
        if isinstance(index, Const) and index.value < 0:  # a negative literal would count from the end
            return self(Binary("sub", Const(0), Const(-index.value)))
        return self(index)

    def cell(self, buffer: Buffer, indices: Sequence[Expr]) -> str:
        return f"{self.names.of(buffer)}[{', '.join(map(self._index, indices, buffer.shape)) or '()'}]"
