"""C's `fmod`. LLVM's own for a GPU rounds the quotient, and so is not exact."""

from kscript_llvm.operators import Operators
from kscript_llvm.values import Value, constant


def remainder(ops: Operators, dividend: Value, divisor: Value) -> Value:
    """Long division in base 2. Each subtraction is of a number within a factor of two, and so is exact."""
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
