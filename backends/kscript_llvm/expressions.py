"""Expressions to instructions, for one lane or many."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from kscript.ir.build import is_const
from kscript.ir.containers import ACCESSES
from kscript.ir.dtypes import BOOL, INT64
from kscript.ir.intrinsics import MATH
from kscript.ir.nodes import Binary, Buffer, Call, Cast, Checked, Compare, Const, Expr, Load, Select, Unary, Var
from kscript.ir.program import escaped
from kscript.ir.traverse import operands, variables
from kscript.target import Target
from kscript_llvm import containers, expansions
from kscript_llvm.abi import Fault
from kscript_llvm.builder import FunctionBuilder
from kscript_llvm.indices import Index, Indices, Operand, as_index, literal_index
from kscript_llvm.memory import FULL, Mask, Memory, Storage
from kscript_llvm.operators import Operators, converts_float16
from kscript_llvm.values import ELEMENT, FALSE, Value, constant, vector_type

_FASTMATH = "contract reassoc arcp "


class ExpressionEmitter(ABC):
    """Writes into one function. Inside a vectorized loop `lanes` is its extent, and `mask` says which are running."""

    def __init__(self, function: FunctionBuilder, target: Target, fastmath: bool, for_optimizer: bool) -> None:
        self.function = function
        self.target = target
        self.for_optimizer = for_optimizer
        self.ops = Operators(function, target)
        self.ops.flags = _FASTMATH if fastmath else ""
        self.indices = Indices(self.ops)
        self.memory = Memory(self.ops, self.indices, tag_groups=for_optimizer)
        self.variables: dict[Var, Operand] = {}
        self.storages: dict[Buffer, Storage] = {}
        self.lanes = 1
        self.mask = FULL
        self.known: dict[Expr, Operand] = {}  # what the current statement has evaluated so far
        self._expansions: dict[Expr, Expr | None] = {}
        self._converts_float16 = converts_float16(target)

    @abstractmethod
    def fail(self, fault: Fault | None, values: Sequence[Value]) -> None:
        """Stop the kernel with a fault and the int64 values of its message, or with None decline the arguments."""

    def value(self, expr: Expr) -> Value:
        return self.indices.value(self.evaluate(expr))

    def index(self, expr: Expr) -> Index:
        return as_index(self.evaluate(expr))

    def evaluate(self, expr: Expr) -> Operand:
        if isinstance(expr, Var):
            return self.variables[expr]
        result = self.known.get(expr)
        if result is None:
            result = self.known[expr] = self._translate(expr)
        return result

    def bound(self, operand: Operand) -> Var:
        """A new variable that stands for `operand`."""
        var = Var("value", operand.dtype)
        self.variables[var] = operand
        return var

    @contextmanager
    def under(self, mask: Mask) -> Iterator[None]:
        """Code that runs for some lanes or on one path only, so that what it evaluates is of no use afterwards."""
        outer, count = self.mask, len(self.known)
        self.mask = mask
        yield
        self.mask = outer
        while len(self.known) > count:
            self.known.popitem()

    @contextmanager
    def with_flags(self, flags: str) -> Iterator[None]:
        outer, self.ops.flags = self.ops.flags, flags
        yield
        self.ops.flags = outer

    def narrowed(self, condition: Value) -> Mask:
        """The running lanes in which `condition` holds."""
        if condition.known:
            return self.mask
        return Mask(self.ops.broadcast(self.ops.both(self.mask.lanes, condition), self.lanes))

    def in_running_lanes(self, condition: Value) -> Value:
        if condition.lanes == 1:
            return condition if self.mask.nonempty else self.ops.both(self.ops.any(self.mask.lanes), condition)
        return self.ops.both(self.mask.lanes, condition)

    def check(self, failed: Value, fault: Fault | None, values: Callable[[], Sequence[Value]]) -> None:
        """Stop if a running lane has `failed`, and report the values of the first that has."""
        failed = self.in_running_lanes(failed)
        if failed.known is not None and not failed.known:
            return
        with (
            self.function.when(self.ops.any(failed).ref, likely=False),
            self.under(self.mask if failed.lanes == 1 else Mask(failed, nonempty=True)),
        ):
            reported = failed if failed.lanes > 1 else self.mask.lanes
            lane: Value | int = self.ops.first_lane(reported) if reported.lanes > 1 else 0
            self.fail(fault, [self.ops.lane(value, lane) for value in values()])

    def _translate(self, expr: Expr) -> Operand:
        if isinstance(expr, Const):
            return literal_index(int(expr.value)) if expr.dtype is INT64 else constant(expr.value, expr.dtype)
        if isinstance(expr, Binary) and expr.dtype is INT64:
            return self.indices.binary(expr.op, self.index(expr.left), self.index(expr.right))
        if isinstance(expr, Load):
            return self._load(expr)
        if isinstance(expr, Select):
            return self._select(expr)
        if isinstance(expr, Checked):
            return self._checked(expr)
        if isinstance(expr, Call) and expr.name == "address":
            return self._address(expr.args[0])
        if isinstance(expr, Call) and expr.name in ACCESSES:
            return containers.access(self, expr)
        assert not isinstance(expr, Var)
        args = [self.evaluate(operand) for operand in operands(expr)]
        if expr not in self._expansions:
            self._expansions[expr] = expansions.expand(expr, self._converts_float16)
        expansion = self._expansions[expr]
        if expansion is None:
            return self._operate(expr, args)
        with self.with_flags(""):  # Expansions rely on every rounding in them.
            return self.evaluate(expansion)

    def _operate(self, expr: Cast | Unary | Binary | Compare | Call, args: list[Operand]) -> Operand:
        first = args[0]
        match expr:
            case Compare(op) if first.dtype is INT64:
                return self.indices.compare(op, as_index(first), as_index(args[1]))
            case Unary("neg") if first.dtype is INT64:
                return self.indices.scale(as_index(first), -1)
            case Call("opaque"):  # LLVM's strength reduction takes longer than all its other passes.
                index = as_index(first)
                return (
                    index
                    if index.is_literal or index.lanes > 1
                    else as_index(self.ops.unary("freeze", self.indices.value(index)), index.bound)
                )
            case Cast(dtype) if isinstance(first, Index):
                return first if dtype is INT64 else self.indices.cast(first, dtype)
        values = [self.indices.value(arg) for arg in args]
        match expr:
            case Binary():
                return self.ops.binary(expr.op, *values)
            case Compare():
                return self.ops.compare(expr.op, *values)
            case Unary():
                return self.ops.prefix(expr.op, *values)
            case Call(name, _, dtype):
                return self.ops.primitive(name, dtype, values)
        result = self.ops.cast(values[0], expr.dtype)
        return as_index(result, 1 << first.dtype.bits) if expr.dtype is INT64 and first.dtype.is_integer else result

    def _load(self, cell: Load) -> Value:
        def load() -> Value:
            return self.memory.load(self.storages[cell.buffer], self.index(cell.indices[0]), self.mask)

        if not (shifted := self.shifted_runs(cell.indices[0])):
            return load()
        type = vector_type(ELEMENT[cell.dtype], self.lanes)
        return Value(cell.dtype, self.unless_negative(shifted, lambda: load().ref, type), self.lanes)

    def shifted_runs(self, index: Expr) -> list[Checked]:
        """The checks in a flat index on a run of lanes that starts where data says, as in `x[start[i] + j]`."""
        if self.lanes == 1 or index in self.known:
            return []
        if isinstance(index, Binary):
            return self.shifted_runs(index.left) + self.shifted_runs(index.right)
        if isinstance(index, Checked) and index.from_end:
            given = self.index(index.value)
            return [index] if given.offsets and not given.spread else []
        return []

    def unless_negative(self, checks: Sequence[Checked], access: Callable[[], str | None], type: str = "") -> str:
        """Emit an access twice: lane by lane in case an index counts from the end, and as a run in case none does."""
        unusual = FALSE
        for check in checks:
            negative = self.indices.compare("lt", self.index(check.value), literal_index(0))
            unusual = self.ops.op("or", unusual, self.ops.any(self.in_running_lanes(negative)))

        def arm(as_runs: Sequence[Checked]) -> str | None:
            with self.under(self.mask):
                for check in as_runs:
                    self.known[check] = self._checked(replace(check, from_end=False))
                return access()

        return self.function.choose(unusual.ref, lambda: arm(()), lambda: arm(checks), type, False)

    def _address(self, cell: Expr) -> Index:
        assert isinstance(cell, Load)
        pointer = self.storages[cell.buffer].pointer
        start = Value(INT64, self.function.pure(f"ptrtoint ptr {pointer} to i64", pointer))
        return self.indices.add(as_index(start), self.indices.scale(self.index(cell.indices[0]), cell.dtype.bytes))

    def _checked(self, expr: Checked) -> Operand:
        index, size = self.index(expr.value), self.value(expr.size)
        given = self.indices.value(index)
        if not index.offsets:  # An index from a temporary that nothing wrote must not change after its check.
            given = self.ops.unary("freeze", given) if given.known is None else given
        fault = Fault("index", f"index {{}} is out of bounds for {escaped(expr.label)} with size {{}}", expr.span)
        outside = self.ops.test("icmp uge", given, size)
        if not expr.from_end:
            self.check(outside, fault, lambda: [given, size])
            return index if index.offsets else given

        def from_end() -> str:
            position = self.ops.select(outside, self.ops.op("add", given, size), given)
            self.check(self.ops.test("icmp uge", position, size), fault, lambda: [given, size])
            return position.ref

        # Most indices are not negative, and they pass with a single comparison.
        unusual = self.ops.any(self.in_running_lanes(outside)).ref
        return Value(INT64, self.function.choose(unusual, from_end, lambda: given.ref, given.type, False), given.lanes)

    # Lazy choices

    def _select(self, expr: Select) -> Operand:
        condition = self.value(expr.condition)
        if condition.known is not None:
            return self.evaluate(expr.then if condition.known else expr.otherwise)
        if expr.rare:
            return self._select_rarely(expr, condition)
        if condition.lanes == 1 and self._is_lazy(expr.then, expr.otherwise, also_costly=True):
            return self._branch(expr, condition)
        then = self._side(expr.then, lambda: self.narrowed(condition))
        loaded_under = self.memory.zero_outside.get(then.ref) if isinstance(then, Value) else None
        if loaded_under and _is_zero(expr.otherwise) and loaded_under == self.narrowed(condition).lanes.ref:
            return then
        otherwise = self._side(expr.otherwise, lambda: self.narrowed(self.ops.negate(condition)))
        if expr.dtype is INT64:
            return self.indices.select(condition, as_index(then), as_index(otherwise))
        if expr.dtype is BOOL and is_const(expr.otherwise, False):
            return self.ops.both(condition, self.indices.value(then))
        return self.ops.select(condition, self.indices.value(then), self.indices.value(otherwise))

    def _side(self, side: Expr, mask: Callable[[], Mask]) -> Operand:
        if not self._is_lazy(side):
            return self.evaluate(side)
        with self.under(mask()):
            return self.evaluate(side)

    def _is_lazy(self, *sides: Expr, also_costly: bool = False) -> bool:
        """Whether what is left to evaluate of `sides` could fault."""
        seen: set[Expr] = set()
        pending = list(sides)
        while pending:
            expr = pending.pop()
            if expr not in seen and expr not in self.known:
                if isinstance(expr, (Load, Checked)) or (also_costly and isinstance(expr, Call) and expr.name in MATH):
                    return True
                if isinstance(expr, Call) and expr.name in ACCESSES:
                    return True
                seen.add(expr)
                pending += operands(expr)
        return False

    def _lanes_of(self, expr: Expr) -> int:
        return max([self.variables[var].lanes for var in variables(expr)], default=1) if self.lanes > 1 else 1

    def _branch(self, expr: Select, condition: Value) -> Value:
        lanes = self._lanes_of(expr)

        def arm(side: Expr) -> str:
            with self.under(self.mask):
                return self.ops.broadcast(self.value(side), lanes).ref

        type = vector_type(ELEMENT[expr.dtype], lanes)
        merged = self.function.choose(condition.ref, lambda: arm(expr.then), lambda: arm(expr.otherwise), type)
        return Value(expr.dtype, merged, lanes)

    def _select_rarely(self, expr: Select, condition: Value) -> Value:
        if condition.lanes == 1 and self._is_lazy(expr.otherwise):
            return self._branch(expr, condition)
        lanes = self._lanes_of(expr)
        usual = self._side(expr.otherwise, lambda: self.narrowed(self.ops.negate(condition)))
        usual_lanes = self.ops.broadcast(self.indices.value(usual), lanes)
        needed = self.in_running_lanes(condition)

        def rare() -> str:
            with self.under(Mask(needed if needed.lanes > 1 else self.mask.lanes, nonempty=True)):
                return self.ops.select(condition, self.value(expr.then), usual_lanes).ref

        merged = self.function.choose(self.ops.any(needed).ref, rare, lambda: usual_lanes.ref, usual_lanes.type, False)
        return Value(expr.dtype, merged, lanes)


def _is_zero(expr: Expr) -> bool:
    """Whether all its bits are clear, which those of -0.0 are not."""
    return isinstance(expr, Const) and repr(expr.value) in ("0", "0.0")
