"""From a failing case to a small and plain one that fails in the same way."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from kscript.ir.nodes import Buffer, Var
from kscript.testing.bounded import Array
from kscript.testing.cases import Case
from kscript.testing.evaluate import Invalid
from kscript.testing.plans import Plan
from kscript.testing.trial import Failure, Trials
from kscript.testing.values import Style

_MAX_TRIES = 600
_MAX_WORK = 3_000_000
_SINGLE_CELLS = 32  # cells are simplified one at a time only in arrays up to this size


class Shrinker:
    """Sizes that the user chose take only values that were drawn in `plans`, and their elements stay as drawn."""

    def __init__(self, trials: Trials, failure: Failure, plan: Plan, plans: Sequence[Plan]) -> None:
        self.failure, self._trials, self._plan, self._plans = failure, trials, plan, plans
        self._maker, self._domain = trials.maker, trials.domain
        self._tries, self._work_limit = 0, trials.maker.work + _MAX_WORK

    def shrunk(self) -> Failure:
        self._plain_call()
        while any(self._smaller(size) for size in self._domain.sizes) or self._all_smaller():
            pass
        self._plain_call()
        if not self._maker.choices.elements:
            self._accepts(self._redrawn(self.failure.case.scalars, Style.WHOLE))
        for value in self._domain.inputs:
            if not (value in self._maker.choices.elements or value in self._domain.steering):
                self._plain_values(value)
        return self.failure

    def _accepts(self, case: Case | None) -> bool:
        if case is None or self._tries >= _MAX_TRIES or self._maker.work > self._work_limit:
            return False
        self._tries += 1
        failure = self._trials.again(case, self.failure.runner)
        if failure is None or type(failure.what) is not type(self.failure.what):
            return False
        self.failure = failure
        return True

    def _plain_call(self) -> None:
        if self.failure.case.threaded:
            self._accepts(replace(self.failure.case, threaded=False))
        if self.failure.case.layouts and not self._accepts(replace(self.failure.case, layouts={})):
            for buffer in list(self.failure.case.layouts):
                others = {other: layout for other, layout in self.failure.case.layouts.items() if other is not buffer}
                self._accepts(replace(self.failure.case, layouts=others))

    def _smaller(self, size: Var) -> bool:
        current = int(self.failure.case.scalars[size][0])
        if size in self._maker.choices.sizes:
            candidates = {plan.sizes[size] for plan in self._plans}
        else:
            powers = (2**n + step for n in range(3, current.bit_length()) for step in (0, 1))
            candidates = {*range(1, 6), *powers, current // 2, current - 8, current - 2, current - 1}
        return any(self._resized({size: value}) for value in sorted(candidates) if 0 < value < current)

    def _all_smaller(self) -> bool:
        """Sizes that must stay equal can only shrink together."""
        scalars = self.failure.case.scalars
        free = [size for size in self._domain.sizes if size not in self._maker.choices.sizes and scalars[size][0] > 1]
        return len(free) > 1 and self._resized({size: int(scalars[size][0]) - 1 for size in free})

    def _resized(self, sizes: dict[Var, int]) -> bool:
        case = self.failure.case
        scalars = {**case.scalars, **{size: np.array([value], size.dtype.numpy) for size, value in sizes.items()}}
        try:
            self._domain.repaired(scalars, fixed=set(scalars))
        except Invalid:
            return False
        return any(map(self._accepts, self._cropped(case, scalars))) or self._accepts(self._redrawn(scalars))

    def _cropped(self, case: Case, scalars: dict[Var, Array]) -> Iterator[Case]:
        """Keep the front of every array, or else its back."""
        shapes = {buffer: self._domain.shape(buffer, scalars) for buffer in case.arrays}
        fits = all(
            new <= old for b, shape in shapes.items() for new, old in zip(shape, case.arrays[b].shape, strict=True)
        )
        has_structure = any(steering.is_sorted for steering in self._domain.steering.values())
        if fits and not has_structure and not any(map(callable, self._maker.choices.elements.values())):
            for from_back in (False, True):
                arrays = {buffer: _cut(case.arrays[buffer], shape, from_back) for buffer, shape in shapes.items()}
                yield replace(case, scalars=scalars, arrays=arrays)

    def _redrawn(self, scalars: Mapping[Var, Array], style: Style | None = None) -> Case | None:
        try:
            case = self._maker.case(replace(self._plan, style=style or self._plan.style), scalars)
        except Invalid:
            return None
        return replace(self.failure.case, scalars=scalars, arrays=case.arrays)

    def _plain_values(self, value: Buffer | Var) -> None:
        if isinstance(value, Var):
            if value not in self._domain.sizes and value not in self._domain.constrained:
                case, one = self.failure.case, np.ones(1, value.dtype.numpy)
                self._accepts(replace(case, scalars={**case.scalars, value: one}))
        elif value not in self._maker.outputs and (count := self.failure.case.arrays[value].size):
            self._plain_cells(value, 0, count, 1 if count <= _SINGLE_CELLS else count // 8)

    def _plain_cells(self, buffer: Buffer, start: int, stop: int, shortest: int) -> None:
        """Set a stretch to 0 or to 1, or else round it and try its halves."""
        cells = self.failure.case.arrays[buffer].reshape(-1)[start:stop]
        if self._set(buffer, start, np.zeros_like(cells)) or self._set(buffer, start, np.ones_like(cells)):
            return
        if buffer.dtype.is_float:
            self._set(buffer, start, np.rint(cells))
        if stop - start > shortest:
            middle = (start + stop) // 2
            self._plain_cells(buffer, start, middle, shortest)
            self._plain_cells(buffer, middle, stop, shortest)

    def _set(self, buffer: Buffer, start: int, cells: Array) -> bool:
        case = self.failure.case
        array = case.arrays[buffer].copy()
        array.reshape(-1)[start : start + len(cells)] = cells
        is_same = array.tobytes() == case.arrays[buffer].tobytes()
        return is_same or self._accepts(replace(case, arrays={**case.arrays, buffer: array}))


def _cut(array: Array, shape: tuple[int, ...], from_back: bool) -> Array:
    starts = [old - new if from_back else 0 for old, new in zip(array.shape, shape, strict=True)]
    return np.array(array[tuple(slice(start, start + new) for start, new in zip(starts, shape, strict=True))])
