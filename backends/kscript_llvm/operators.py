"""numpy's operators and casts as LLVM instructions. None of them traps. `expansions` reduces the others to these."""

import operator
from collections.abc import Sequence

from kscript.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType
from kscript.ir.nodes import BinaryOp, CompareOp, UnaryOp
from kscript.target import Target
from kscript_llvm.builder import FunctionBuilder
from kscript_llvm.instructions import Instructions
from kscript_llvm.values import ELEMENT, FALSE, Value, constant, constant_vector, literal, vector_type, wrapped

_FLOAT_INTRINSICS = {"abs": "fabs", "muladd": "fmuladd"}
_FLOAT_PREDICATES = {"lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge", "eq": "oeq", "ne": "une"}


def converts_float16(target: Target) -> bool:
    """Whether the machine has instructions between float16 and float32."""
    return not target.is_x86 or target.has("f16c") or target.vector_bytes >= 32


class Operators(Instructions):
    """`flags` are the fast-math flags, each followed by a space, that float arithmetic gets."""

    def __init__(self, function: FunctionBuilder, target: Target) -> None:
        super().__init__(function, target)
        self.flags = ""
        self._halves: dict[str, Value] = {}  # the float16 behind each single float32 that was one

    def broadcast(self, value: Value, lanes: int) -> Value:
        """x86 loads a single float16 into a register's old contents, and so waits for them."""
        if lanes > 1 and self.target.is_x86 and (half := self._halves.get(value.ref)):
            return self._convert_float16(super().broadcast(half, lanes), FLOAT32)
        return super().broadcast(value, lanes)

    def prefix(self, op: UnaryOp, value: Value) -> Value:
        if value.dtype is BOOL:
            return self.negate(value)
        if op == "invert":
            return self.op("xor", value, -1)
        return self.unary("fneg", value) if value.dtype.is_float else self.op("sub", constant(0, value.dtype), value)

    def binary(self, op: BinaryOp, left: Value, right: Value) -> Value:
        if op in ("min", "max"):
            return self._extreme(op, left, right)
        if left.dtype.is_float:
            return self.op(f"f{op} {self.flags}", left, right)
        if op in ("floordiv", "mod"):
            quotient, remainder = self._divide(left, right)
            return quotient if op == "floordiv" else remainder
        if op in ("shl", "shr"):
            return self._shift(op, left, right)
        return self.op(op, left, right)

    def compare(self, op: CompareOp, left: Value, right: Value) -> Value:
        if left.known is not None and right.known is not None:
            return constant(getattr(operator, op)(left.known, right.known), BOOL)
        if left.dtype.is_float:
            return self.test(f"fcmp {_FLOAT_PREDICATES[op]}", left, right)
        sign = "" if op in ("eq", "ne") else "s" if left.dtype.kind == "int" else "u"
        return self.test(f"icmp {sign}{op}", left, right)

    def primitive(self, name: str, dtype: DType, args: Sequence[Value]) -> Value:
        """A function in `intrinsics.PRIMITIVES` or `INTERNAL`."""
        first = args[0]
        match name:
            case "reinterpret":
                return self.convert("bitcast", first, dtype)
            case "lookup":
                return self._lookup(first, args[1:])
            case "isnan" | "isinf" if not first.dtype.is_float:
                return FALSE
            case "isnan":
                return self.test("fcmp uno", first, 0.0)
            case "isinf":
                return self.test("fcmp oeq", self.elementwise("fabs", first), float("inf"))
            case "fmod":
                return self.op("frem", first, args[1])
            case "abs" if dtype.kind == "int":
                return self.pure_call(f"abs.{first.suffix}", dtype, first.lanes, first, FALSE)
            case "muladd" if dtype.is_float and "reassoc" in self.flags:  # Apart, a chain of sums can be regrouped.
                return self.op(f"fadd contract {self.flags}", self.op("fmul contract", first, args[1]), args[2])
            case "fma" | "muladd" if not dtype.is_float:
                return self.op("add", self.op("mul", first, args[1]), args[2])
        if not dtype.is_float:
            return first  # Rounding an integer, or the magnitude of an unsigned one.
        return self.elementwise(_FLOAT_INTRINSICS.get(name, name), *args)

    def _extreme(self, op: BinaryOp, left: Value, right: Value) -> Value:
        if not left.dtype.is_float:
            return self.elementwise(("s" if left.dtype.kind == "int" else "u") + op, left, right)
        if not self.target.is_x86:
            return self.elementwise(f"{op}imum", left, right)
        beats = "gt" if op == "max" else "lt"
        if right.known is not None and right.known == right.known:
            return self.select(self.test(f"fcmp u{beats}", left, right), left, right)
        # This is x86's own instruction, which gives its right operand if either is NaN.
        winner = self.select(self.test(f"fcmp o{beats}", left, right), left, right)
        is_nan = self.test("fcmp uno", left, 0.0)
        if winner.lanes > 1:
            return self.select(is_nan, left, winner)

        def rarely() -> str:
            self.function.do(self.intrinsic("sideeffect", "void"))  # or LLVM would make it a blend again
            return left.ref

        # A recurrence waits for a blend, but not for a branch.
        return Value(left.dtype, self.function.choose(is_nan.ref, rarely, lambda: winner.ref, left.type, False))

    def extreme_so_far(self, op: BinaryOp, total: Value, value: Value) -> Value:
        """A step of a float reduction, which need not keep the bits of a NaN and so can do without a blend."""
        if not self.target.is_x86 or value.lanes == 1:
            return self._extreme(op, value, total)
        bits = INT32 if value.dtype is FLOAT32 else INT64
        winner = self.select(self.test(f"fcmp o{'gt' if op == 'max' else 'lt'}", value, total), value, total)
        nan = self.unary("freeze", self.convert("sext", self.test("fcmp uno", value, 0.0), bits))
        return self.convert("bitcast", self.op("or", self.convert("bitcast", winner, bits), nan), value.dtype)

    def _shift(self, op: BinaryOp, value: Value, count: Value) -> Value:
        last = value.dtype.bits - 1
        opcode = "shl" if op == "shl" else "ashr" if value.dtype.kind == "int" else "lshr"
        if count.known is not None and 0 <= count.known <= last:
            return self.op(opcode, value, count)
        if opcode == "ashr":
            return self.op(opcode, value, self.elementwise("umin", count, constant(last, count.dtype)))
        return self.select(self.test("icmp ule", count, last), self.op(opcode, value, count), constant(0, value.dtype))

    def _divide(self, dividend: Value, divisor: Value) -> tuple[Value, Value]:
        """The floored quotient and its remainder."""
        if divisor.known is not None and divisor.known > 0:
            return self._divide_by_constant(dividend, int(divisor.known))
        dtype, signed = dividend.dtype, dividend.dtype.kind == "int"
        divisor = self.unary("freeze", divisor)
        # Division by 0 traps, and so can division by -1. Multiplying gives the right quotient for both.
        traps = self.test("icmp ule", self.op("add", divisor, int(signed)), int(signed))
        safe = self.select(traps, constant(1, dtype), divisor)
        quotient = self._truncated_quotient(dividend, safe)
        remainder = self.op("sub", dividend, self.op("mul", quotient, safe))
        if signed:
            differ = self.test("icmp slt", self.op("xor", remainder, safe), 0)
            rounded_up = self.op("and", differ, self.test("icmp ne", remainder, 0))
            quotient = self.op("add", quotient, self.convert("sext", rounded_up, dtype))
            remainder = self.select(rounded_up, self.op("add", remainder, safe), remainder)
        return self.select(traps, self.op("mul", dividend, divisor), quotient), remainder

    def _truncated_quotient(self, dividend: Value, divisor: Value) -> Value:
        dtype, sign = dividend.dtype, "s" if dividend.dtype.kind == "int" else "u"
        if dtype.bits == 64 or max(dividend.lanes, divisor.lanes) == 1:
            return self.op(f"{sign}div", dividend, divisor)
        # Machines divide vectors only as floats, which is exact enough with twice the bits.
        wide = FLOAT64 if dtype.bits == 32 else FLOAT32
        ratio = self.op("fdiv", self.cast(dividend, wide), self.cast(divisor, wide))
        return self.convert(f"fpto{sign}i", ratio, dtype)

    def _divide_by_constant(self, dividend: Value, divisor: int) -> tuple[Value, Value]:
        signed = dividend.dtype.kind == "int"
        if divisor.bit_count() == 1:
            shifted = self.op("ashr" if signed else "lshr", dividend, divisor.bit_length() - 1)
            return shifted, self.op("and", dividend, divisor - 1)
        if signed:  # For a negative x, x // d is ~(~x // d).
            sign = self.op("ashr", dividend, dividend.dtype.bits - 1)
            quotient = self.op("xor", self.op("udiv", self.op("xor", dividend, sign), divisor), sign)
        else:
            quotient = self.op("udiv", dividend, divisor)
        return quotient, self.op("sub", dividend, self.op("mul", quotient, divisor))

    # Casts

    def cast(self, value: Value, dtype: DType) -> Value:
        source = value.dtype
        if source is dtype:
            return value
        if value.known is not None and not source.is_float and dtype.is_integer:
            return constant(wrapped(int(value.known), dtype), dtype, value.lanes)
        if dtype is BOOL:
            return self.compare("ne", value, constant(0, source))
        if FLOAT16 in (source, dtype):
            return self._convert_float16(value, dtype)
        if source.is_float and dtype.is_float:
            return self.convert("fpext" if dtype.bits > source.bits else "fptrunc", value, dtype)
        if source.is_float:
            return self._saturate(value, dtype)
        if dtype.is_float:
            return self.convert("sitofp" if source.kind == "int" else "uitofp", value, dtype)
        return self.convert(
            "trunc" if dtype.bits < source.bits else "sext" if source.kind == "int" else "zext", value, dtype
        )

    def _convert_float16(self, value: Value, dtype: DType) -> Value:
        """To or from float32."""
        half, wanted = vector_type("half", value.lanes), vector_type(ELEMENT[dtype], value.lanes)
        first, second = ("fptrunc", "bitcast") if dtype is FLOAT16 else ("bitcast", "fpext")
        between = self.function.pure(f"{first} {value.typed} to {half}", value.ref)
        ref = self.function.pure(f"{second} {half} {between} to {wanted}", between)
        if dtype is FLOAT32 and value.lanes == 1:
            self._halves[ref] = value
        return Value(dtype, ref, value.lanes)

    def _saturate(self, value: Value, dtype: DType) -> Value:
        if not self.target.is_x86:
            name = f"fpto{'s' if dtype.kind == 'int' else 'u'}i.sat.{Value(dtype, '', value.lanes).suffix}"
            return self.pure_call(f"{name}.{value.suffix}", dtype, value.lanes, value)
        if value.lanes > 1 or dtype.kind != "int" or dtype.bits < 32:
            return self._clamp_and_convert(value, dtype)
        outside = self.test("fcmp uge", self.elementwise("fabs", value), float(dtype.highest + 1))
        ref = self.function.choose(
            outside.ref,
            lambda: self._clamp_and_convert(value, dtype).ref,
            lambda: self.convert("fptosi", value, dtype).ref,
            ELEMENT[dtype],
            False,
        )
        return Value(dtype, ref)

    def _clamp_and_convert(self, value: Value, dtype: DType) -> Value:
        """LLVM would saturate an x86 vector lane by lane."""
        wide, lowest = INT32 if dtype.bits < 32 else dtype, constant(float(dtype.lowest), value.dtype)
        clamped = self.select(self.test("fcmp ogt", value, lowest), value, lowest)
        if dtype.bits < 32:
            highest = constant(float(dtype.highest), value.dtype)
            clamped = self.select(self.test("fcmp olt", clamped, highest), clamped, highest)
        result = self.convert("fptosi" if wide.kind == "int" else "fptoui", clamped, wide)
        if dtype.bits >= 32:  # The highest may be no float.
            too_high = self.test("fcmp oge", value, float(dtype.highest + 1))
            result = self.select(too_high, constant(dtype.highest, wide), result)
        if dtype.kind == "int":
            result = self.select(self.test("fcmp uno", value, 0.0), constant(0, wide), result)
        return self.convert("trunc", result, dtype)

    # Tables

    def _lookup(self, index: Value, entries: Sequence[Value]) -> Value:
        """Whatever the index, this stays inside the table: lanes that are not selected may hold anything."""
        dtype, size = entries[0].dtype, 1 << (len(entries) - 1).bit_length()
        table = [entry.known for entry in entries if entry.known is not None]
        table += [0] * (size - len(table))
        width = self.target.vector_bytes // dtype.bytes
        if self.target.is_x86 and index.lanes > 1 and size <= self._permutable_entries(dtype):
            return self._permute(index, table + [0] * (2 * width - size), dtype)
        element = ELEMENT[dtype]
        listed = ", ".join(f"{element} {literal(entry, dtype)}" for entry in table)
        data = self.function.module.constant(f"[{size} x {element}] [{listed}]")
        position = self.op("and", self.unary("freeze", self.cast(index, INT64)), size - 1)
        addresses = [self.function.element(element, data, self.lane(position, n).ref) for n in range(index.lanes)]
        found = [Value(dtype, self.function.pure(f"load {element}, ptr {address}", address)) for address in addresses]
        return self.shuffle(found, range(index.lanes))

    def _permutable_entries(self, dtype: DType) -> int:
        if self.target.vector_bytes == 64 and dtype.bits >= 32:
            return 128 // dtype.bytes
        return 8 if self.target.vector_bytes == 32 and dtype.bits == 32 else 0

    def _permute(self, index: Value, table: Sequence[int | float], dtype: DType) -> Value:
        width = len(table) // 2
        integer, real = (INT32, FLOAT32) if dtype.bits == 32 else (INT64, FLOAT64)
        low, high = (
            self.convert("bitcast", constant_vector(half, dtype), real) for half in (table[:width], table[width:])
        )
        index, parts = self.cast(index, integer), []
        for start in range(0, index.lanes, width):
            picks = self.shuffle([index], [(start + lane) % index.lanes for lane in range(width)])
            if self.target.vector_bytes == 64:
                name = f"x86.avx512.vpermi2var.{'ps' if real is FLOAT32 else 'pd'}.512"
                parts.append(self.pure_call(name, real, width, low, picks, high))
            else:
                parts.append(self.pure_call("x86.avx2.permps", real, width, low, picks))
        return self.convert("bitcast", self.shuffle(parts, range(index.lanes)), dtype)
