"""The math functions that a GPU does its own way."""

from kscript.ir.dtypes import FLOAT32, INT32
from kscript_llvm.operators import Operators
from kscript_llvm.values import Value, constant

_LOG2_E_PARTS = (1.4426950216293335, 1.925963033500011e-08)  # both positive, so that an infinity stays one
_ROUNDER = 1.5 * 2**23 + 127  # A sum with it has the nearest integer in its low bits, as a biased exponent.


def exponential(ops: Operators, x: Value, base_two: bool) -> Value:
    """`2 ** n * 2 ** r` for a normal `2 ** n`. The instruction is within 2 ULP, and `r` adds less than 1."""
    parts = (1.0,) if base_two else _LOG2_E_PARTS

    def fma(factor: float, addend: Value) -> Value:
        return ops.elementwise("fma", x, constant(factor, FLOAT32), addend)

    shifted = fma(parts[0], constant(_ROUNDER, FLOAT32))
    for name, limit in (("maxnum", -126), ("minnum", 127)):
        shifted = ops.elementwise(name, shifted, constant(_ROUNDER + limit, FLOAT32))
    rest = ops.op("fsub", constant(_ROUNDER, FLOAT32), shifted)
    for part in parts:
        rest = fma(part, rest)
    call = f'call float asm "ex2.approx.ftz.f32 $0, $1;", "=f,f"({rest.typed}) memory(none)'
    power = ops.convert("bitcast", ops.op("shl", ops.convert("bitcast", shifted, INT32), 23), FLOAT32)
    return ops.op("fmul", power, Value(FLOAT32, ops.function.pure(call, rest.ref)))


def remainder(ops: Operators, dividend: Value, divisor: Value) -> Value:
    """C's `fmod`, by long division in base 2, where LLVM's own would round the quotient.

    Each subtraction is of a number within a factor of two, and so is exact.
    """
    function, dtype = ops.function, dividend.dtype
    magnitude, unit = ops.elementwise("fabs", dividend), ops.elementwise("fabs", divisor)
    is_defined = ops.both(ops.test("fcmp olt", magnitude, float("inf")), ops.test("fcmp ogt", unit, 0.0))
    rest, step = function.alloca(unit.type), function.alloca(unit.type)

    def read(slot: str) -> Value:
        return Value(dtype, function.load(unit.type, slot))

    function.store(unit.type, ops.select(is_defined, magnitude, constant(float("nan"), dtype)).ref, rest)
    function.store(unit.type, unit.ref, step)
    with function.when(ops.test("fcmp oge", read(rest), unit).ref):
        with function.loop() as growing:
            doubled = ops.op("fmul", read(step), 2.0)
            function.jump_unless(ops.test("fcmp ole", doubled, magnitude).ref, growing.done)
            function.store(unit.type, doubled.ref, step)
        with function.loop() as shrinking:
            left, multiple = read(rest), read(step)
            reduced = ops.select(ops.test("fcmp oge", left, multiple), ops.op("fsub", left, multiple), left)
            function.store(unit.type, reduced.ref, rest)
            function.jump_unless(ops.test("fcmp ogt", multiple, unit).ref, shrinking.done)
            function.store(unit.type, ops.op("fmul", multiple, 0.5).ref, step)
    return ops.elementwise("copysign", read(rest), dividend)
