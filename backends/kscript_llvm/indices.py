"""int64 values kept as sums, so that constants fold, invariant parts leave loops and the pattern of lanes stays known.

The algebra wraps as int64 does, so it is as right for data as for indices.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from kscript.ir.dtypes import BOOL, FLOAT64, INT32, INT64, DType
from kscript.ir.limits import MAX_INDEX_SCALAR
from kscript.ir.nodes import BinaryOp, CompareOp
from kscript_llvm.operators import Operators
from kscript_llvm.values import Value, constant, constant_vector, wrapped

UNBOUNDED = 1 << 63
_CANNOT_WRAP = 1 << 61  # a bound under which values can be subtracted from each other
_MAX_TERMS = 12

_FOLD: dict[BinaryOp, Callable[[int, int], int]] = {
    "mul": operator.mul,
    "floordiv": lambda left, right: left // right if right else 0,
    "mod": lambda left, right: left % right if right else 0,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": lambda left, right: left << right if 0 <= right < 64 else 0,
    "shr": lambda left, right: left >> (right if 0 <= right < 64 else 63),
}


@dataclass(slots=True)
class Index:
    """`sum(ref * factor for ref, factor in terms.items()) + constant + offsets[lane] + spread[lane]`.

    No lane's magnitude exceeds `bound`. Indices are never changed once made.
    """

    terms: dict[str, int] = field(default_factory=dict)
    constant: int = 0
    bound: int = 0
    offsets: tuple[int, ...] = ()
    spread: Value | None = None

    @property
    def dtype(self) -> DType:
        return INT64

    @property
    def lanes(self) -> int:
        return self.spread.lanes if self.spread else len(self.offsets) or 1

    @property
    def is_literal(self) -> bool:
        """Whether every lane is known now."""
        return not self.terms and self.spread is None

    @property
    def base(self) -> "Index":
        """The part that all lanes share."""
        return Index(self.terms, self.constant, self.bound + max(map(abs, self.offsets), default=0))

    def literals(self, lanes: int) -> list[int]:
        """Each lane's value, apart from `terms` and `spread`."""
        return [_wrap(self.constant + offset) for offset in self.offsets or (0,) * lanes]


Operand: TypeAlias = Value | Index


def _wrap(number: int) -> int:
    return number if -UNBOUNDED <= number < UNBOUNDED else wrapped(number, INT64)


def literal_index(*lanes: int) -> Index:
    first, bound = lanes[0], max(map(abs, lanes))
    offsets = tuple([_wrap(lane - first) for lane in lanes]) if min(lanes) != max(lanes) else ()
    return Index({}, first, bound, offsets)


def as_index(operand: Operand, bound: int = UNBOUNDED) -> Index:
    if isinstance(operand, Index):
        return operand
    if operand.known is not None:
        return literal_index(int(operand.known))
    return Index({operand.ref: 1}, 0, bound) if operand.lanes == 1 else Index({}, 0, bound, (), operand)


def counter_index(ref: str, start_bound: int = 0) -> Index:
    """A size or a loop's counter, neither of which gets further from its start than memory or time allow."""
    return Index({ref: 1}, 0, start_bound + MAX_INDEX_SCALAR)


class Indices:
    def __init__(self, ops: Operators) -> None:
        self._ops = ops

    # From sums to instructions

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        total = None
        for term in self.products(operand):
            total = self._ops.op("add", total, term) if total else term
        if total is None:
            total = constant(operand.constant, INT64)
        elif operand.constant:
            total = self._ops.op("add", total, operand.constant)
        varying = self.varying_part(operand)
        return total if varying is None else varying if total.known == 0 else self._ops.op("add", total, varying)

    def products(self, index: Index) -> list[Value]:
        """The terms, those that change least often first."""
        refs = sorted(index.terms, key=self._ops.function.depth_of)
        values = [(Value(INT64, ref), index.terms[ref]) for ref in refs]
        return [value if factor == 1 else self._ops.op("mul", value, factor) for value, factor in values]

    def varying_part(self, index: Index) -> Value | None:
        if not index.offsets:
            return index.spread
        offsets = constant_vector(index.offsets, INT64)
        return self._ops.op("add", index.spread, offsets) if index.spread else offsets

    def lane(self, index: Index, lane: Value | int) -> Index:
        if isinstance(lane, int) and index.spread is None:
            return Index(index.terms, index.literals(lane + 1)[lane], index.bound)
        varying = self.varying_part(index)
        total = self.add(index.base, as_index(self._ops.lane(varying, lane))) if varying else index
        return Index(total.terms, total.constant, index.bound)

    # Arithmetic

    def binary(self, op: BinaryOp, left: Index, right: Index) -> Index:
        if op == "add":
            return self.add(left, right)
        if op == "sub":
            return self.add(left, self.scale(right, -1))
        if op == "mul" and (product := self._multiply(left, right) or self._multiply(right, left)):
            return product
        if left.is_literal and right.is_literal:
            lanes = max(left.lanes, right.lanes)
            return literal_index(*map(_wrap, map(_FOLD[op], left.literals(lanes), right.literals(lanes))))
        if op in ("floordiv", "mod") and (exact := self._divide_exactly(op, left, right)):
            return exact
        either = max(left.bound, right.bound)
        bounds = {"mul": left.bound * right.bound, "floordiv": left.bound, "mod": right.bound, "shr": left.bound}
        bound = either if op in ("min", "max") else min(bounds.get(op, UNBOUNDED), UNBOUNDED)
        return as_index(self._ops.binary(op, self.value(left), self.value(right)), bound)

    def add(self, left: Index, right: Index) -> Index:
        terms = left.terms or right.terms
        if left.terms and right.terms:
            if len(terms) > _MAX_TERMS:
                terms = {self.value(Index(terms)).ref: 1}
            terms = dict(terms)
            for ref, factor in right.terms.items():
                terms[ref] = _wrap(terms.get(ref, 0) + factor)
                if not terms[ref]:
                    del terms[ref]
        offsets = left.offsets or right.offsets
        if left.offsets and right.offsets:
            offsets = tuple(map(_wrap, map(operator.add, left.offsets, right.offsets)))
            offsets = offsets if any(offsets) else ()
        spread = left.spread or right.spread
        if left.spread and right.spread:
            spread = self._ops.op("add", left.spread, right.spread)
        bound = min(left.bound + right.bound, UNBOUNDED)
        return Index(terms, _wrap(left.constant + right.constant), bound, offsets, spread)

    def scale(self, index: Index, factor: int) -> Index:
        if factor in (0, 1):
            return index if factor else Index()
        return Index(
            {ref: _wrap(old * factor) for ref, old in index.terms.items()},
            _wrap(index.constant * factor),
            min(index.bound * abs(factor), UNBOUNDED),
            tuple([_wrap(offset * factor) for offset in index.offsets]),
            index.spread and self._ops.op("mul", index.spread, factor),
        )

    def _multiply(self, index: Index, factor: Index) -> Index | None:
        """The product with a uniform factor, where it keeps some structure."""
        if factor.lanes > 1:
            return None
        if factor.is_literal:
            return self.scale(index, factor.constant)
        if not index.offsets or index.spread:
            return None
        base = self.binary("mul", index.base, factor)
        spread = self._ops.op("mul", constant_vector(index.offsets, INT64), self.value(factor))
        return Index(base.terms, base.constant, min(index.bound * factor.bound, UNBOUNDED), (), spread)

    def _divide_exactly(self, op: BinaryOp, left: Index, right: Index) -> Index | None:
        """`(16 * i + lane) // 2` is `8 * i + lane // 2`."""
        divisor = right.constant
        if not right.is_literal or right.lanes > 1 or divisor <= 0 or left.spread or left.bound >= _CANNOT_WRAP:
            return None
        if any(factor % divisor for factor in left.terms.values()):
            return None
        rest = literal_index(*[_FOLD[op](lane, divisor) for lane in left.literals(1)])
        if op == "mod":
            return rest
        return Index({ref: old // divisor for ref, old in left.terms.items()}, rest.constant, left.bound, rest.offsets)

    def select(self, condition: Value, then: Index, otherwise: Index) -> Index:
        bound = max(then.bound, otherwise.bound)
        if condition.lanes > 1 or then.spread or otherwise.spread or then.offsets != otherwise.offsets:
            return as_index(self._ops.select(condition, self.value(then), self.value(otherwise)), bound)
        base = as_index(self._ops.select(condition, self.value(then.base), self.value(otherwise.base)))
        return Index(base.terms, base.constant, bound, then.offsets)

    def compare(self, op: CompareOp, left: Index, right: Index) -> Value:
        if left.offsets or right.offsets:
            left, right = self._tamed(left, right), self._tamed(right, left)
        if not left.spread and not right.spread and left.bound + right.bound < UNBOUNDED:
            gap = self.add(right, self.scale(left, -1))
            if gap.is_literal:
                holds = [getattr(operator, op)(0, lane) for lane in gap.literals(1)]
                if len(set(holds)) == 1:
                    return constant(holds[0], BOOL)
                count = constant(sum(holds), INT64) if holds == sorted(holds, reverse=True) else None
                return replace(constant_vector(holds, BOOL), count=count)
            if gap.offsets and (reach := max(map(abs, gap.offsets)) + 1) <= INT32.highest:
                limit, lanes = self._clamp(gap.base, reach), [-offset for offset in gap.offsets]
                result = self._ops.compare(op, constant_vector(lanes, INT32), self._ops.cast(limit, INT32))
                if op == "lt" and lanes == list(range(reach)):
                    return replace(result, count=self._ops.binary("max", limit, constant(0, INT64)))
                return result
        return self._ops.compare(op, self.value(left), self.value(right))

    def _tamed(self, index: Index, other: Index) -> Index:
        """A value that compares with `other` as `index` does, and can be subtracted from it."""
        if index.lanes == 1 and index.bound > 2 * _CANNOT_WRAP and other.bound < _CANNOT_WRAP:
            return as_index(self._clamp(index, _CANNOT_WRAP), _CANNOT_WRAP)
        return index

    def _clamp(self, index: Index, reach: int) -> Value:
        below = self._ops.binary("min", self.value(index), constant(reach, INT64))
        return self._ops.binary("max", below, constant(-reach, INT64))

    def cast(self, index: Index, dtype: DType) -> Value:
        """Converts the base alone where that is exact, because vectors of int64 are wide and slow to convert."""
        ops = self._ops
        if index.offsets and not index.spread:
            if dtype.is_integer:
                offsets = constant_vector([wrapped(offset, dtype) for offset in index.offsets], dtype)
                return ops.op("add", ops.cast(self.value(index.base), dtype), offsets)
            if dtype.is_float and index.bound < 1 << 52:
                base = ops.cast(self.value(index.base), FLOAT64)
                return ops.cast(ops.op("fadd", base, constant_vector(index.offsets, FLOAT64)), dtype)
        return ops.cast(self.value(index), dtype)
