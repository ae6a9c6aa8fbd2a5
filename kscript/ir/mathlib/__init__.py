"""The math functions, each written once as an expression that serves scalars, vectors and any target."""

from collections.abc import Callable

from kscript.ir.dtypes import FLOAT32
from kscript.ir.mathlib import erf, exponential, inverse_trigonometric, logarithm, power, trigonometric
from kscript.ir.mathlib.value import Value, constant
from kscript.ir.nodes import Call, Const, Expr

_DEFINITIONS: dict[str, Callable[..., Value]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "sigmoid": exponential.sigmoid,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": inverse_trigonometric.asin,
    "acos": inverse_trigonometric.acos,
    "atan": inverse_trigonometric.atan,
    "atan2": inverse_trigonometric.atan2,
    "erf": erf.erf,
    "pow": power.power,
    "rsqrt": power.rsqrt,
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
