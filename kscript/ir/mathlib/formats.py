"""The layouts of float32 and float64, and steps that work on their bits."""

from dataclasses import dataclass

from kscript.ir.dtypes import FLOAT32, FLOAT64
from kscript.ir.mathlib.value import Value, muladd


@dataclass(frozen=True, slots=True)
class Format:
    fraction_bits: int
    bias: int

    @property
    def fraction_mask(self) -> int:
        return (1 << self.fraction_bits) - 1

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    def power_bits(self, exponent: int) -> int:
        """The bits of `2 ** exponent`."""
        return exponent + self.bias << self.fraction_bits


_FORMATS = {FLOAT32: Format(23, 127), FLOAT64: Format(52, 1023)}


def format_of(x: Value) -> Format:
    return _FORMATS[x.dtype]


def nearest_integer(x: Value, factor: float = 1.0, *, offset: int = 0) -> tuple[Value, Value]:
    """The integer n nearest to `x * factor`, as a float and as bits whose low end is `n + offset`.

    Adding a number so large that no fraction remains gives both at once, with no conversion.
    """
    magic = 1.5 * 2.0 ** format_of(x).fraction_bits + offset
    shifted = x + magic if factor == 1.0 else muladd(x, factor, magic)
    return shifted - magic, shifted.bits


def is_not_positive_normal(x: Value) -> Value:
    """Zero, negative, subnormal, infinite or NaN, in one comparison."""
    form = format_of(x)
    lowest, infinity = form.power_bits(1 - form.bias), form.power_bits(form.bias + 1)
    return x.bits - lowest >= infinity - lowest
