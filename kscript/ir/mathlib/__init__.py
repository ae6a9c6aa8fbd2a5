"""The math functions, each written once as an expression that serves scalars, vectors and any target."""

from collections.abc import Callable

from kscript.ir.dtypes import FLOAT32
from kscript.ir.intrinsics import MATH
from kscript.ir.mathlib import erf, exponential, inverse_trigonometric, logarithm, power, trigonometric
from kscript.ir.mathlib.value import Value, constant
from kscript.ir.nodes import Call, Const, Expr

_MODULES = (erf, exponential, inverse_trigonometric, logarithm, power, trigonometric)
_DEFINITIONS: dict[str, Callable[..., Value]] = {
    name: definition for module in _MODULES for name, definition in vars(module).items() if name in MATH
}


def expand(call: Call) -> Expr:
    """A call of a function in `intrinsics.MATH`, as operators and primitives on its own argument nodes.

    The result shares nodes by identity: walked as a tree, it is exponentially large.
    """
    dtype = call.dtype
    working = FLOAT32 if dtype.is_float and dtype.bits == 16 else dtype
    arguments = (
        constant(arg.value, working) if isinstance(arg, Const) else Value(arg, dtype).to(working) for arg in call.args
    )
    return _DEFINITIONS[call.name](*arguments).to(dtype).expr
