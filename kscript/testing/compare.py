"""Whether a result is as close to the expected one as the computation demands."""

from dataclasses import dataclass

import numpy as np

from kscript.ir import nodes as ir
from kscript.ir.dtypes import FLOAT64, DType
from kscript.ir.nodes import Buffer, Load, Var
from kscript.ir.scalars import as_dtype
from kscript.ir.traverse import all_expressions, find, subexpressions
from kscript.script.elementwise import convert, is_float_type
from kscript.testing.bounded import Array, Freedom, magnitude, precision
from kscript.testing.domain import Domain
from kscript.testing.evaluate import Evaluation
from kscript.testing.oracles import Expected, ReferenceOracle, SourceOracle

_REFERENCE_MARGIN = 4.0  # a reference may round more often than the kernel does
_UNEVALUATED_ROUNDINGS = 64


@dataclass(frozen=True, slots=True)
class Verdict:
    """By cell: what was `wanted` within `tolerance`, whether it is `wrong`, and whether the kernel `wrote` it."""

    wanted: Array
    tolerance: Array
    wrong: Array
    wrote: Array
    is_evidence: bool  # some cell that could have been wrong was right


class Standard:
    """What this kernel is held to, against its own source or against an independent reference."""

    def __init__(self, domain: Domain, oracle: SourceOracle | ReferenceOracle) -> None:
        function, body = domain.function, domain.program.body
        self._independent = independent = oracle.is_independent
        self._rearranged = function.fastmath or oracle.rounds_otherwise
        weak = {param.value for param in domain.params if param.weak}
        typed = [value.dtype for value in domain.inputs if value not in weak]
        self._outputs = [buffer.dtype for buffer in domain.program.arrays(domain.results)]
        self._coarsest = _coarsest([*typed, *self._outputs]) or 1.0
        exprs = list(all_expressions(body))
        has_extremes = any(isinstance(e, ir.Binary) and e.op in ("min", "max") and e.dtype.is_float for e in exprs)
        self._signed_zeros = not (independent or self._rearranged or has_extremes or find(ir.Reduce, body))
        self._skips_terms = independent and _skips_terms(domain)

    def freedom(self, expected: Expected | None = None) -> Freedom:
        if not self._independent:
            return Freedom(self._rearranged)
        answers = [] if expected is None else [a.dtype for a in expected.arrays.values() if a.itemsize <= 8]
        own, finest = _coarsest(self._outputs), _coarsest([*self._outputs, *map(as_dtype, answers)])
        return Freedom(self._rearranged or finest > own, _REFERENCE_MARGIN, finest, self._coarsest)

    def judge(self, buffer: Buffer, got: Array, expected: Expected, evaluation: Evaluation | None) -> Verdict:
        with np.errstate(all="ignore"):
            return self._judge(buffer, got, expected, evaluation)

    def _judge(self, buffer: Buffer, got: Array, expected: Expected, evaluation: Evaluation | None) -> Verdict:
        answer, dtype = expected.arrays[buffer], buffer.dtype
        wanted, exact = convert(answer, dtype.numpy), answer.astype(np.float64)
        got = convert(got, dtype.numpy)
        tolerance, wrote = self._tolerance(buffer, exact, expected, evaluation)
        same = np.asarray(got == wanted)
        wide = got.astype(np.float64)
        if dtype.is_float:
            exact = wanted.astype(np.float64)
            if self._signed_zeros:
                same &= (np.signbit(wide) == np.signbit(exact)) | (tolerance > 0)
            same |= np.isnan(wide) & np.isnan(exact)
        elif is_float_type(answer.dtype) or dtype.kind == "bool":
            # A float answer says nothing where the kernel's integers wrap, but a fraction is a difference.
            fits = (exact >= dtype.lowest) & (exact <= dtype.highest) & (abs(exact) < _exact_below(answer))
            same = np.asarray(wide == exact) if dtype.kind != "bool" else same
            tolerance = np.where(fits | (dtype.kind == "bool"), tolerance, np.inf)
            wanted = answer
        if self._skips_terms:  # a dense reference multiplies the terms that the kernel skips by 0, and 0 * inf is NaN
            tolerance = np.where(np.isnan(exact), np.inf, tolerance)
        if expected.troubles & {"overflow", "underflow"}:
            is_better = np.isfinite(exact) & ~np.isfinite(wide)
            is_suspect = ~np.isfinite(exact) | ("overflow" in expected.troubles) | (abs(exact) < 1e-30)
            tolerance = np.where(is_suspect & ~is_better, np.inf, tolerance)
        close = np.isinf(tolerance) | (tolerance > 0) & (np.abs(wide - exact) <= tolerance)
        wrong = ~(same | close)
        if evaluation is not None and evaluation.memory[buffer].starts_unwritten:
            wrong = np.where(wrote, wrong, self._independent)
        telling = wrote & np.isfinite(exact) & (same | np.isfinite(tolerance))
        return Verdict(np.asarray(wanted), tolerance, np.asarray(wrong), wrote, bool(telling.any()))

    def _tolerance(
        self, buffer: Buffer, exact: Array, expected: Expected, evaluation: Evaluation | None
    ) -> tuple[Array, Array]:
        freedom = self.freedom(expected)
        unit = freedom.unit(buffer.dtype) if buffer.dtype.is_float else 0.0
        if evaluation is None:
            scale = _UNEVALUATED_ROUNDINGS * unit * magnitude(exact).max(initial=0)
            return np.full(exact.shape, min(scale, 0.05 * magnitude(exact).max(initial=0))), np.ones(exact.shape, bool)
        memory = evaluation.memory[buffer]
        cells = memory.load(np.arange(memory.values.size))
        tolerance = np.broadcast_to(cells.spread, cells.value.shape).reshape(exact.shape)
        if self._independent and cells.error is not None:
            # Sums of integers are exact in the kernel, but the reference may reach them by way of a square root.
            roundabout = (tolerance == 0) & (exact != np.rint(exact))
            slack = _REFERENCE_MARGIN**2 * unit * cells.weight.reshape(exact.shape)
            tolerance = np.where(roundabout & cells.is_whole.reshape(exact.shape), slack, tolerance)
        return tolerance, memory.written.reshape(exact.shape)


def _exact_below(answer: Array) -> float:
    return precision(as_dtype(answer.dtype) if is_float_type(answer.dtype) and answer.itemsize < 8 else FLOAT64).whole


def _coarsest(dtypes: list[DType]) -> float:
    return max((precision(dtype).unit for dtype in dtypes if dtype.is_float), default=0.0)


def _skips_terms(domain: Domain) -> bool:
    """Whether the kernel leaves out terms of a float sum by their position, as sparse and padded ones do."""
    body = domain.program.body
    exprs = list(all_expressions(body))
    bounds = [bound for loop in find(ir.For, body) for bound in (loop.start, loop.stop)]
    conditions = [node.condition for node in (*find(ir.If, body), *exprs) if isinstance(node, (ir.If, ir.Select))]
    return any(
        isinstance(expr, ir.Binary) and expr.op in ("add", "mul") and expr.dtype.is_float for expr in exprs
    ) and (
        any(
            isinstance(part, Load) or (isinstance(part, Var) and part.role == "index")
            for part in subexpressions(*bounds)
        )
        or any(not any(part.dtype.is_float for part in subexpressions(condition)) for condition in conditions)
        or any(isinstance(expr, ir.Checked) for expr in exprs)
    )
