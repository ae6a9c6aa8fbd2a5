"""One symbolic number. Python's operators and the functions of ks and numpy on it build IR, typed as in a kernel."""

from collections.abc import Callable, Mapping
from functools import cache, partial, reduce
from typing import Any, TypeAlias

import numpy as np

from kscript.errors import KernelError
from kscript.ir import promotion
from kscript.ir.dtypes import DType
from kscript.ir.names import identifier
from kscript.ir.nodes import Buffer, Expr, Var
from kscript.ir.operations import NUMPY_NAMES, OPERATIONS
from kscript.ir.printer import expression
from kscript.ir.promotion import Value
from kscript.ir.scalars import as_dtype
from kscript.ir.sizes import SizeExpr


def _method(name: str, *, reflected: bool = False) -> Callable[..., "Formula"]:
    def method(*args: "Operand") -> "Formula":
        return call(name, *(reversed(args) if reflected else args))

    return method


class Formula:
    """One number in a formula. `origins` has the tensor or reduction behind each buffer that `value` reads."""

    __slots__ = ("origins", "value")

    def __init__(self, value: Value, origins: Mapping[Buffer, object] | None = None) -> None:
        self.value = value
        self.origins = origins or {}

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    def astype(self, dtype: object) -> "Formula":
        """This number in another type."""
        return Formula(promotion.cast(self.value, as_dtype(dtype)), self.origins)

    __add__, __radd__ = _method("add"), _method("add", reflected=True)
    __sub__, __rsub__ = _method("sub"), _method("sub", reflected=True)
    __mul__, __rmul__ = _method("mul"), _method("mul", reflected=True)
    __truediv__, __rtruediv__ = _method("div"), _method("div", reflected=True)
    __floordiv__, __rfloordiv__ = _method("floordiv"), _method("floordiv", reflected=True)
    __mod__, __rmod__ = _method("mod"), _method("mod", reflected=True)
    __pow__, __rpow__ = _method("power"), _method("power", reflected=True)
    __and__, __rand__ = _method("and"), _method("and", reflected=True)
    __or__, __ror__ = _method("or"), _method("or", reflected=True)
    __xor__, __rxor__ = _method("xor"), _method("xor", reflected=True)
    __lshift__, __rlshift__ = _method("shl"), _method("shl", reflected=True)
    __rshift__, __rrshift__ = _method("shr"), _method("shr", reflected=True)
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __eq__, __ne__ = _method("eq"), _method("ne")  # type: ignore[assignment]
    __neg__, __pos__, __invert__, __abs__ = _method("neg"), _method("pos"), _method("invert"), _method("abs")
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        if self.value.constant is not None:
            return bool(self.value.constant)
        raise KernelError(
            f"{self} has no value until the kernel runs, so Python cannot branch on it",
            hint="Write ks.if_then_else(c, x, y), ks.min and ks.max, and join conditions with &, | and ~.",
        )

    def __float__(self) -> float:
        raise KernelError(f"{self} has no value until the kernel runs", hint="Use ks.exp and the like, not math.exp.")

    def __kscript_call__(self, name: str, *args: Any) -> "Formula":
        if name == "cast":
            return const(*args)
        return reduce(partial(call, name), args) if name in ("min", "max") else call(name, *args)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: object) -> Any:
        if method != "__call__" or options or ufunc.__name__ not in NUMPY_NAMES:
            return NotImplemented
        return call(NUMPY_NAMES[ufunc.__name__], *args)

    def __repr__(self) -> str:
        return expression(self.value.expr)


Operand: TypeAlias = Formula | SizeExpr | bool | int | float | np.generic


@cache
def _size(name: str) -> Var:
    return Var(name, role="size")


def const(number: Operand, dtype: object = None) -> Formula:
    """A number or a size as a formula, cast to `dtype` if that is given."""
    if isinstance(number, np.ndarray) and not number.shape:  # how numpy hands over its scalars in a comparison
        number = number[()]
    if isinstance(number, Formula):
        formula = number
    elif isinstance(number, SizeExpr):
        formula = Formula(promotion.size_value(number, _size))
    elif isinstance(number, (int, float, np.generic)):
        formula = Formula(promotion.constant(number))
    else:
        hint = "Index every axis of a tensor, and give an array to the kernel through a placeholder."
        raise KernelError(f"a formula is made of numbers, but this is a {type(number).__name__}", hint=hint)
    return formula if dtype is None else formula.astype(dtype)


def scalar(dtype: object = "float32", name: str = "scalar") -> Formula:
    """A number that the kernel takes as a parameter. Python's `int`, `float` and `bool` give a weak one."""
    weak = dtype is int or dtype is float or dtype is bool
    return Formula(Value(Var(identifier(name), as_dtype(dtype), "scalar"), weak))


def origins_of(*formulas: Formula) -> dict[Buffer, object]:
    return {buffer: origin for formula in formulas for buffer, origin in formula.origins.items()}


def call(name: str, *args: Operand) -> Formula:
    """Apply one of `OPERATIONS` by its name."""
    formulas = [const(arg) for arg in args]
    return Formula(OPERATIONS[name].apply(*(formula.value for formula in formulas)), origins_of(*formulas))


def if_then_else(condition: Operand, then: Operand, otherwise: Operand) -> Formula:
    """Evaluates only the side that `condition` picks."""
    return call("if_then_else", condition, then, otherwise)


def integer(number: Operand, what: str) -> tuple[Expr, Mapping[Buffer, object]]:
    formula = const(number)
    return promotion.index(formula.value, what), formula.origins
