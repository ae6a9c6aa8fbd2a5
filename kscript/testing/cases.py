"""From a plan to arguments that the kernel accepts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kscript.ir.nodes import Buffer, Var
from kscript.ir.traverse import variables
from kscript.testing import values
from kscript.testing.bounded import Array, Freedom
from kscript.testing.containers import from_columns
from kscript.testing.domain import Domain, Input, Steering
from kscript.testing.evaluate import Evaluation, Invalid, ReadsUnwritten, TooLong
from kscript.testing.layouts import STRIDING, Layout, Placed, place
from kscript.testing.plans import Choices, Plan
from kscript.testing.values import Style

MAX_WORK = 5_000_000  # statements that one case may run when its sizes cannot be made smaller
_WHILE_WORK = 20_000
_ATTEMPTS = 40
_USUAL_TRIPS = 8
# Each step of caution draws tamer values, after the kernel refused the last ones or did not finish.
_ANY_INDEX, _IN_RANGE, _POSITIVE, _FRACTIONS, _ZERO_INDEX = range(5)


@dataclass(frozen=True, slots=True)
class Case:
    """Each of `scalars`, which include the sizes, is an array of one element."""

    scalars: Mapping[Var, Array]
    arrays: Mapping[Buffer, Array]
    layouts: Mapping[Input, Layout]
    threaded: bool

    @property
    def is_strided(self) -> bool:
        return any(layout in STRIDING for layout in self.layouts.values())

    def scalar(self, domain: Domain, var: Var) -> Any:
        typed = any(param.value is var and not param.weak for param in domain.function.params)
        return self.scalars[var][0] if typed else self.scalars[var].item()

    def arguments(self, domain: Domain, plain: bool = False) -> dict[str, Any]:
        """Fresh copies, by parameter. If `plain`, lists and dicts are Python's own."""

        def argument(value: Input) -> Any:
            if isinstance(value, Var):
                return self.scalar(domain, value)
            if value.container:
                return from_columns(value, [self.arrays[column] for column in domain.columns[value]], plain)
            return self.arrays[value].copy()

        return {param.name: argument(param.value) for param in domain.params}

    def placed(self, domain: Domain) -> dict[Buffer, Placed]:
        """Guarded copies of the arrays, in their layouts."""
        arrays = {buffer: array for buffer, array in self.arrays.items() if not domain.is_column(buffer)}
        return {buffer: place(array, self.layouts.get(buffer, Layout.DENSE)) for buffer, array in arrays.items()}


class CaseMaker:
    """`refused` collects the cases whose sizes sent an index out of range, and `work` adds up all evaluations."""

    def __init__(
        self, domain: Domain, choices: Choices, outputs: set[Buffer], allowance: int, negative_indices: bool
    ) -> None:
        self.domain, self.choices, self.outputs, self.negative_indices = domain, choices, outputs, negative_indices
        self.allowance = min(allowance, _WHILE_WORK) if domain.has_while else allowance
        self.refused: list[tuple[Case, Invalid]] = []
        self.work = 0
        self._evaluated_in_vain: set[tuple[int, ...]] = set()

    def evaluate(self, case: Case, freedom: Freedom, allowance: float) -> Evaluation:
        evaluation = Evaluation(self.domain.program, freedom, allowance)
        try:
            evaluation.run(case.scalars, case.arrays)
        finally:
            self.work += min(evaluation.work, int(allowance))
        if evaluation.counted_from_end and not self.negative_indices and self._has_negative_index(case):
            raise Invalid("an index is negative")
        return evaluation

    def _has_negative_index(self, case: Case) -> bool:
        indices = (buffer for buffer in case.arrays if buffer in self.domain.steering)
        return any((case.arrays[buffer] < 0).any() for buffer in indices if buffer not in self.choices.elements)

    def make(self, plan: Plan, freedom: Freedom) -> tuple[Case, Evaluation | ReadsUnwritten | None]:
        """A valid case near the plan with its evaluation, which is None if it is too large. Raises `Invalid`."""
        sizes, allowance = dict(plan.sizes), self.allowance
        free = [size for size in sizes if size not in self.choices.sizes]
        caution = _ANY_INDEX if plan.seed % 3 == 0 and self.domain.steering else _IN_RANGE
        reason, seen = Invalid("the kernel does not finish"), set()
        for _ in range(_ATTEMPTS):
            case = None
            try:
                scalars = self._scalars(plan, sizes, caution)
                sizes = {size: int(scalars[size][0]) for size in sizes}
                key = tuple(sizes.values())
                cells = sum(math.prod(self.domain.shape(buffer, scalars)) for buffer in self.domain.buffers)
                if allowance == self.allowance and (cells > 4 * allowance or key in seen):
                    raise TooLong
                case = self.case(plan, scalars, caution)
                if key in self._evaluated_in_vain:
                    return case, None
                return case, self.evaluate(case, freedom, allowance)
            except ReadsUnwritten as error:
                assert case is not None
                return case, error
            except Invalid as error:
                reason = error
                growing = [] if error.size is None else [size for size in free if size in variables(error.size)]
                if case is not None and error.size is not None and not self.domain.steering:
                    self.refused.append((case, error))
                if growing and (case is None or caution >= _POSITIVE or not self.domain.steering):
                    sizes[growing[0]] += error.excess
                elif case is None or caution == _ZERO_INDEX:
                    break
                else:
                    caution += 1
            except TooLong as error:
                large = [size for size in free if sizes[size] > 2]
                if error.endless and caution < _POSITIVE:
                    caution += 1
                elif large and key not in seen:
                    seen.add(key)
                    largest = max(large, key=lambda size: (size is not plan.focus, sizes[size]))
                    sizes[largest] = sizes[largest] // 2 + sizes[largest] % 2
                elif allowance == self.allowance:
                    allowance = 10 * _WHILE_WORK if error.endless else MAX_WORK
                elif error.endless or self.domain.has_while or case is None:
                    raise Invalid("a while loop does not finish") from None
                else:
                    self._evaluated_in_vain.add(key)
        raise reason

    def _scalars(self, plan: Plan, sizes: Mapping[Var, int], caution: int) -> dict[Var, Array]:
        scalars = {size: np.array([min(n, size.dtype.highest)], size.dtype.numpy) for size, n in sizes.items()}
        for scalar in self.domain.scalars:
            scalars[scalar] = self._contents(plan, scalar, (1,), scalars, caution)
        fixed = {var for var in scalars if var in self.choices.sizes or var in self.choices.elements}
        return self.domain.repaired(scalars, fixed)

    def case(self, plan: Plan, scalars: Mapping[Var, Array], caution: int = _IN_RANGE) -> Case:
        arrays = {
            buffer: self._contents(plan, buffer, self.domain.shape(buffer, scalars), scalars, caution)
            for buffer in self.domain.buffers
        }
        return Case(scalars, arrays, plan.layouts, plan.threaded)

    def _contents(
        self, plan: Plan, value: Input, shape: tuple[int, ...], scalars: Mapping[Var, Array], caution: int
    ) -> Array:
        dtype, choice = value.dtype, self.choices.elements.get(value)
        random = np.random.default_rng([plan.seed, self.domain.inputs.index(value)])
        if value in self.outputs:
            return values.poison(dtype, shape)
        if value in plan.pools:
            pool, count = _held(plan.pools[value], value), math.prod(shape)
            return (pool[:count] if count <= len(pool) else random.choice(pool, count)).reshape(shape)
        if isinstance(choice, tuple):
            return values.between(*choice, dtype, shape, random)
        if choice is not None and not callable(choice):
            return np.full(shape, _held([choice], value)[0])
        style = plan.style if caution <= _IN_RANGE else Style.POSITIVE if caution == _POSITIVE else Style.FRACTION
        if isinstance(value, Var) and style in (Style.SPECIAL, Style.WIDE, Style.LARGE):
            style = Style.PLAIN  # a special scalar would spoil every cell
        steering = self.domain.steering.get(value)
        if steering is None or (caution == _ANY_INDEX and not steering.bounds_loop):
            contents = values.drawn(style, dtype, shape, random)
        elif dtype.is_float:
            contents = values.drawn(Style.FRACTION, dtype, shape, random)
        else:
            contents = self._indices(value, steering, shape, scalars, caution, random)
        return contents if choice is None else np.asarray(choice(contents), dtype.numpy).reshape(shape)

    def _indices(
        self,
        value: Input,
        steering: Steering,
        shape: tuple[int, ...],
        scalars: Mapping[Var, Array],
        caution: int,
        random: np.random.Generator,
    ) -> Array:
        limits = [int(limit[0]) for limit in self.domain.values(steering.limits, scalars)]
        highest = min(limits, default=_USUAL_TRIPS) - (not steering.bounds_loop)
        if highest < 0 and 0 not in shape:
            raise Invalid(f"{value.name} has nothing to index", steering.limits[limits.index(min(limits))], 1)
        highest = min(max(highest, 0) >> max(caution - _IN_RANGE, 0), int(value.dtype.highest))
        highest = 0 if caution == _ZERO_INDEX else highest
        from_end = self.negative_indices and caution == _IN_RANGE and not steering.bounds_loop and random.random() < 0.3
        indices = values.between(-highest - 1 if from_end else 0, highest, value.dtype, shape, random)
        if steering.is_sorted and indices.ndim and indices.size:
            indices.sort()
            indices[..., -1] = highest
            indices[..., 0] = 0
        return indices


def _held(numbers: Any, value: Input) -> Array:
    try:
        with np.errstate(all="ignore"):
            return np.array(numbers, value.dtype.numpy)
    except (OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"elements gives {value.name} a value that {value.dtype} cannot hold: {error}") from None
