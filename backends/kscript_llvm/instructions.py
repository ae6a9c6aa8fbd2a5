"""Single LLVM instructions on typed values, with uniform operands broadcast. Every intrinsic is named through here."""

from collections.abc import Sequence
from dataclasses import replace

from kscript.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from kscript.target import Target
from kscript_llvm.builder import FunctionBuilder
from kscript_llvm.values import ELEMENT, FALSE, TRUE, Value, constant, constant_vector, vector_type


class Instructions:
    def __init__(self, function: FunctionBuilder, target: Target) -> None:
        self.function = function
        self.target = target
        self._conditions: dict[str, tuple[str, Value, Value]] = {}  # how each vector of them was made
        self._parts: dict[tuple[str, int, int], Value] = {}  # for the select at hand

    def intrinsic(self, name: str, returns: str, *args: tuple[str, str], flags: str = "") -> str:
        """Declare `llvm.<name>` and give the text of a call to it with `(type, value)` pairs."""
        callee = self.function.module.declare(f"llvm.{name}", returns, *(type for type, _ in args))
        return f"call {flags}{returns} {callee}({', '.join([f'{type} {ref}' for type, ref in args])})"

    def pure_call(self, name: str, dtype: DType, lanes: int, *args: Value, flags: str = "") -> Value:
        returns = vector_type(ELEMENT[dtype], lanes)
        call = self.intrinsic(name, returns, *[(arg.type, arg.ref) for arg in args], flags=flags)
        return Value(dtype, self.function.pure(call, *[arg.ref for arg in args]), lanes)

    def elementwise(self, name: str, *args: Value, flags: str = "") -> Value:
        """An intrinsic whose arguments and result have one type."""
        lanes = max([arg.lanes for arg in args])
        wide = [self.broadcast(arg, lanes) for arg in args]
        return self.pure_call(f"{name}.{wide[0].suffix}", wide[0].dtype, lanes, *wide, flags=flags)

    def op(self, opcode: str, left: Value, right: Value | int | float, dtype: DType | None = None) -> Value:
        """A two-operand instruction, whose result has the operands' type unless `dtype` is given."""
        if not isinstance(right, Value):
            right = constant(right, left.dtype, left.lanes)
        elif left.lanes != right.lanes:
            left, right = self.broadcast(left, right.lanes), self.broadcast(right, left.lanes)
        ref = self.function.pure(f"{opcode} {left.type} {left.ref}, {right.ref}", left.ref, right.ref)
        if left.lanes > 1 and (dtype or left.dtype) is BOOL:
            self._conditions[ref] = opcode, left, right
        return Value(dtype or left.dtype, ref, left.lanes)

    def test(self, comparison: str, left: Value, right: Value | int | float) -> Value:
        return self.op(comparison, left, right, BOOL)

    def unary(self, opcode: str, value: Value) -> Value:
        return Value(value.dtype, self.function.pure(f"{opcode} {value.typed}", value.ref), value.lanes)

    def convert(self, opcode: str, value: Value, dtype: DType) -> Value:
        if ELEMENT[dtype] == ELEMENT[value.dtype]:
            return Value(dtype, value.ref, value.lanes)
        wanted = vector_type(ELEMENT[dtype], value.lanes)
        return Value(dtype, self.function.pure(f"{opcode} {value.typed} to {wanted}", value.ref), value.lanes)

    def fenced(self, value: Value) -> Value:
        """The same vector, at no cost, but LLVM no longer sees how it was made."""
        if value.lanes == 1 or value.known is not None:
            return value
        wide = self.shuffle([value], [lane % value.lanes for lane in range(max(value.lanes, 16 // value.dtype.bytes))])
        lanes = wide.lanes * wide.dtype.bytes // FLOAT32.bytes
        floats = Value(FLOAT32, self.function.pure(f"bitcast {wide.typed} to <{lanes} x float>", wide.ref), lanes)
        floats = self.elementwise("arithmetic.fence", floats)
        wide = replace(wide, ref=self.function.pure(f"bitcast {floats.typed} to {wide.type}", floats.ref))
        return self.shuffle([wide], range(value.lanes))

    def select(self, condition: Value, then: Value, otherwise: Value) -> Value:
        if condition.known is not None:
            return then if condition.known else otherwise
        lanes = max(condition.lanes, then.lanes, otherwise.lanes)
        then, otherwise = self.broadcast(then, lanes), self.broadcast(otherwise, lanes)
        width = self.target.vector_bytes // then.dtype.bytes
        if then.dtype is not BOOL and lanes > width and self._is_compound(condition):
            starts, self._parts = range(0, lanes, width), {}
            parts = [
                self.select(*(self._part(each, at, width) for each in (condition, then, otherwise))) for at in starts
            ]
            return self.shuffle(parts, range(lanes))
        instruction = f"select {condition.typed}, {then.typed}, {otherwise.typed}"
        ref = self.function.pure(instruction, condition.ref, then.ref, otherwise.ref)
        if then.dtype is BOOL and condition.lanes > 1 and (otherwise.known == 0 or then.known == 1):
            self._conditions[ref] = ("and", condition, then) if otherwise.known == 0 else ("or", condition, otherwise)
        return Value(then.dtype, ref, lanes)

    def _is_compound(self, condition: Value) -> bool:
        """With no registers for masks, LLVM would pack such a condition into bytes and then unpack it again."""
        return not self.target.has_cheap_masks and self._conditions.get(condition.ref, ("",))[0] in ("and", "or", "xor")

    def _part(self, value: Value, start: int, width: int) -> Value:
        """Some of the lanes. Those of a condition are worked out afresh from the same lanes of its operands."""
        if value.known is not None:
            return constant(value.known, value.dtype, width)
        if value.ref not in self._conditions:
            return self.shuffle([value], range(start, start + width))
        if (key := (value.ref, start, width)) not in self._parts:
            opcode, left, right = self._conditions[value.ref]
            left, right = self._part(left, start, width), self._part(right, start, width)
            if opcode in ("and", "or"):
                self._parts[key] = self.both(left, right) if opcode == "and" else self.select(left, TRUE, right)
            else:
                self._parts[key] = self.test(opcode, left, right)
        return self._parts[key]

    # Conditions

    def both(self, first: Value, second: Value) -> Value:
        """Unlike LLVM's `and`, this is false where `first` is, even if `second` is poison there."""
        if second.known is not None:
            return first if second.known else FALSE
        return self.select(first, second, FALSE)

    def negate(self, condition: Value) -> Value:
        if condition.known is not None:
            return FALSE if condition.known else TRUE
        return self.op("xor", condition, True)

    def any(self, condition: Value) -> Value:
        if condition.known is not None:
            return TRUE if condition.known else FALSE
        if condition.lanes == 1:
            return condition
        bits = self._bits(condition)
        return Value(BOOL, self.function.pure(f"icmp ne i{condition.lanes} {bits}, 0", bits))

    def first_lane(self, condition: Value) -> Value:
        """The lowest lane in which `condition` holds. There must be one."""
        type, bits = f"i{condition.lanes}", self._bits(condition)
        zeros = self.function.value(self.intrinsic(f"cttz.{type}", type, (type, bits), ("i1", "false")))
        if condition.lanes != 64:
            zeros = self.function.value(f"{'zext' if condition.lanes < 64 else 'trunc'} {type} {zeros} to i64")
        return Value(INT64, zeros)

    def _bits(self, condition: Value) -> str:
        return self.function.pure(f"bitcast {condition.typed} to i{condition.lanes}", condition.ref)

    # Lanes

    def broadcast(self, value: Value, lanes: int) -> Value:
        """Widen a uniform value, and leave any other as it is."""
        if value.lanes >= lanes:
            return value
        if value.known is not None:
            return constant(value.known, value.dtype, lanes)
        return Value(value.dtype, self.splat(ELEMENT[value.dtype], value.ref, lanes), lanes)

    def splat(self, element: str, ref: str, lanes: int) -> str:
        type, pure = f"<{lanes} x {element}>", self.function.pure
        first = pure(f"insertelement {type} poison, {element} {ref}, i32 0", ref)
        return pure(f"shufflevector {type} {first}, {type} poison, <{lanes} x i32> zeroinitializer", first)

    def lane(self, value: Value, lane: Value | int) -> Value:
        if value.known is not None:
            return constant(value.known, value.dtype)
        if value.lanes == 1:
            return value
        position = lane.ref if isinstance(lane, Value) else str(lane)
        ref = self.function.pure(f"extractelement {value.typed}, i64 {position}", value.ref, position)
        return Value(value.dtype, ref)

    def from_lanes(self, lanes: Sequence[Value]) -> Value:
        result = constant(0, lanes[0].dtype, len(lanes))
        for position, lane in enumerate(lanes):
            instruction = f"insertelement {result.typed}, {lane.typed}, i32 {position}"
            result = Value(lane.dtype, self.function.pure(instruction, result.ref, lane.ref), len(lanes))
        return result

    def shuffle(self, parts: Sequence[Value], picks: Sequence[int]) -> Value:
        """The lanes at `picks` in the concatenation of `parts`, which have one type."""
        width = parts[0].lanes
        if width == 1:
            return self.from_lanes([parts[pick] for pick in picks]) if len(picks) > 1 else parts[picks[0]]
        if len(picks) == 1:
            return self.lane(parts[picks[0] // width], picks[0] % width)
        if len(parts) == width > 2 and list(picks) == list(range(picks[0], width * width, width)):
            return self._column(parts, picks[0])
        if len(parts) > 2:
            joined = [self.shuffle(self._pair(parts[n:]), range(2 * width)) for n in range(0, len(parts), 2)]
            return self.shuffle(joined, picks)
        if list(picks) == list(range(width)):
            return parts[0]
        first, second = self._pair(parts)
        instruction = f"shufflevector {first.typed}, {second.typed}, {constant_vector(picks, INT32).typed}"
        return Value(first.dtype, self.function.pure(instruction, first.ref, second.ref), len(picks))

    def _column(self, rows: Sequence[Value], column: int) -> Value:
        """One column of a square. All of them together take `log2(side)` shuffles each, since they share steps.

        Machines interleave elements within 16 bytes, and move whole groups of 16 bytes.
        """
        side = len(rows)
        group = min(16 // rows[0].dtype.bytes, side)

        def interleaved(vectors: Sequence[Value], unit: int, span: int, wanted: int) -> Value:
            """Row `wanted` after transposing, in each `span` lanes of `vectors`, the square of `unit`-lane cells."""
            for half in reversed([wanted >> bit & 1 for bit in range(len(vectors).bit_length() - 1)]):
                picks = [
                    source + start + half * span // 2 + cell + lane
                    for start in range(0, side, span)
                    for cell in range(0, span // 2, unit)
                    for source in (0, side)
                    for lane in range(unit)
                ]
                middle = len(vectors) // 2
                vectors = [self.shuffle(pair, picks) for pair in zip(vectors[:middle], vectors[middle:], strict=True)]
            return vectors[0]

        bands = [interleaved(rows[first : first + group], 1, group, column % group) for first in range(0, side, group)]
        return interleaved(bands, group, side, column // group)

    @staticmethod
    def _pair(parts: Sequence[Value]) -> tuple[Value, Value]:
        return parts[0], parts[1] if len(parts) > 1 else constant(0, parts[0].dtype, parts[0].lanes)
