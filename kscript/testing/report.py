"""A failure in words, with Python that reproduces it."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kscript.ir.dtypes import BFLOAT16, BOOL, DType
from kscript.ir.nodes import Buffer
from kscript.ir.traverse import all_expressions
from kscript.testing.bounded import Array, precision
from kscript.testing.cases import Case
from kscript.testing.domain import Domain
from kscript.testing.layouts import Layout
from kscript.testing.trial import Difference, Failure, Trials

_MAX_PRINTED_CELLS = 2000
_WIDTH = 110


def _number(value: Any) -> str:
    """The shortest literal that gives this numpy scalar back."""
    if value.dtype.kind in "biu":
        return repr(value.item())
    text = str(value) if value.dtype.kind == "f" else repr(float(value))
    return text.replace("nan", "np.nan").replace("inf", "np.inf")


def _type(dtype: DType) -> str:
    return "ks.bfloat16" if dtype is BFLOAT16 else f"np.{dtype.name}"


def _nested(array: Array) -> str:
    return _number(array) if array.ndim == 0 else f"[{', '.join(map(_nested, array))}]"


def _cell(name: str, index: tuple[int, ...]) -> str:
    return f"{name}[{', '.join(map(str, index)) or '()'}]"


def _array_lines(buffer: Buffer, array: Array) -> list[str] | None:
    """None if it would take too many."""
    bits = array.reshape(-1).view(f"u{array.itemsize}")
    if array.size == 0:
        return [f"{buffer.name} = np.empty({array.shape}, {_type(buffer.dtype)})"]
    _, firsts, counts = np.unique(bits, return_index=True, return_counts=True)
    usual = firsts[counts.argmax()]
    others = np.argwhere((bits != bits[usual]).reshape(array.shape))
    if len(others) <= min(array.size // 8, 8):
        fill = f"{buffer.name} = np.full({array.shape}, {_number(array.flat[usual])}, {_type(buffer.dtype)})"
        return [fill, *(f"{_cell(buffer.name, tuple(at))} = {_number(array[tuple(at)])}" for at in others)]
    if array.size > _MAX_PRINTED_CELLS:
        return None
    literal = f"{buffer.name} = np.array({_nested(array)}, {_type(buffer.dtype)})"
    return textwrap.wrap(literal, _WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def _snippet(domain: Domain, failure: Failure) -> list[str] | None:
    case, function, lines = failure.case, domain.function, []
    for buffer, array in case.arrays.items():
        if (made := _array_lines(buffer, array)) is None:
            return None
        lines += made
        if (layout := case.layouts.get(buffer, Layout.DENSE)) is not Layout.DENSE and not domain.is_column(buffer):
            lines.append(f'{buffer.name} = ks.testing.laid_out({buffer.name}, "{layout.value}")')
    arguments = []
    for param in domain.params:
        if kind := getattr(param.value, "container", None):
            columns = ", ".join(column.name for column in domain.columns[param.value])
            types = ", ".join(f"ks.{'bool_' if dtype is BOOL else dtype}" for dtype in kind.elements)
            lines.append(f"{param.name} = ks.{kind.kind}[{types}]({f'zip({columns})' if kind.key else columns})")
        text = param.name if isinstance(param.value, Buffer) else _number(case.scalars[param.value][0])
        arguments.append(f"{param.name}={text}" if param.keyword_only else text)
    call = f"{failure.runner.spelling}({', '.join(arguments)})"
    if domain.returned:
        names = ", ".join(value.name for value in domain.returned)
        call = f"{names}{',' * (function.returns_tuple and len(domain.returned) == 1)} = {call}"
    lines += ["with ks.testing.forced_threads():", f"    {call}"] if case.threaded else [call]
    for name in (result.name for result in domain.results if result.container and result.container.key):
        lines.append(f"{name}_keys, {name}_values = sorted({name}), [{name}[key] for key in sorted({name})]")
    lines += filter(None, [failure.assertion])
    if isinstance(difference := failure.what, Difference):
        at, verdict = difference.first, difference.verdict
        got, wanted = _result_cell(domain, difference), _number(verdict.wanted[at])
        if difference.buffer.dtype.is_float:
            wanted = f"{_type(difference.buffer.dtype)}({wanted})"
        if 0 < (tolerance := verdict.tolerance[at]) < np.inf:
            lines.append(f"assert abs({got} - {wanted}) <= {tolerance:.3g}")
        else:
            lines.append(f"np.testing.assert_equal({got}, {wanted})")
    return lines


def _result_cell(domain: Domain, difference: Difference) -> str:
    is_number = any(result.scalar and result.buffer is difference.buffer for result in domain.function.results)
    return difference.buffer.name if is_number else _cell(difference.buffer.name, difference.first)


def _difference(domain: Domain, difference: Difference, oracle: str) -> str:
    at, verdict = difference.first, difference.verdict
    tolerance = verdict.tolerance[at]
    allowed = f"rounding explains up to {tolerance:.2g}" if 0 < tolerance < np.inf else "they should be equal"
    others = f" Cells that differ: {verdict.wrong.sum()} of {verdict.wrong.size}." * (verdict.wrong.size > 1)
    cell = _result_cell(domain, difference)
    return f"{cell} is {difference.got[at]}, but {oracle} gives {verdict.wanted[at]}; {allowed}.{others}"


def _hints(trials: Trials, failure: Failure) -> Iterator[str]:
    case, difference, domain = failure.case, failure.what, trials.domain
    if failure.runner.is_forced:
        yield "It shows in code that is compiled for other sizes, and was forced to run at these."
    if case.threaded:
        yield "It showed only with parallel loops sent to the thread pool."
    if not isinstance(difference, Difference) or not trials.oracle.is_independent:
        return
    buffer, outputs = difference.buffer, trials.maker.outputs
    keep = f" If {buffer.name} is an input too, add it to the reference's parameters." * (buffer in outputs)
    inputs = [array for other, array in case.arrays.items() if other.dtype.is_float and other not in outputs]
    floats = [other.dtype for other in domain.function.arguments if other.dtype.is_float]
    inner = [expr.dtype for expr in all_expressions(domain.program.body) if expr.dtype.is_float]
    if not difference.verdict.wrote[difference.first]:
        yield f"The kernel never writes this cell.{keep}"
    elif buffer in outputs and buffer in domain.read and _depends_on_contents(trials, failure, buffer):
        yield f"The result depends on what {buffer.name} held before the call: is an init missing?{keep}"
    elif not all(np.isfinite(array).all() for array in inputs):
        yield "It takes NaN or infinity to show this. If the kernel need not handle them, pass elements=(-100, 100)."
    elif floats and _unit(narrowest := max(inner, key=_unit, default=floats[0])) > max(map(_unit, floats)):
        yield f"The kernel computes in {narrowest}, which is narrower than any of its arrays."


def _unit(dtype: DType) -> float:
    return precision(dtype).unit


def _depends_on_contents(trials: Trials, failure: Failure, buffer: Buffer) -> bool:
    case = failure.case
    cleared = Case(case.scalars, {**case.arrays, buffer: np.zeros_like(case.arrays[buffer])}, {}, False)
    other = trials.again(cleared, failure.runner)
    assert isinstance(failure.what, Difference)
    return (
        other is None
        or not isinstance(other.what, Difference)
        or other.what.got.tobytes() != failure.what.got.tobytes()
    )


def describe(trials: Trials, failure: Failure, step: str, seed: int, preamble: Sequence[str]) -> str:
    domain, case, oracle = trials.domain, failure.case, trials.oracle.name
    sizes = ", ".join(f"{size.name}={case.scalars[size][0]}" for size in domain.sizes)
    lines = [
        f"{domain.function.name} differs from {oracle}{' at ' * bool(sizes)}{sizes}.",
        _difference(domain, failure.what, oracle) if isinstance(failure.what, Difference) else failure.what,
        *filter(None, [step]),
        *_hints(trials, failure),
    ]
    if (snippet := _snippet(domain, failure)) is None:
        return "\n".join([*lines, f"To reproduce it, pass seed={seed}.", *preamble])
    lines.append(f"To reproduce it, pass seed={seed}, or run:")
    return "\n".join(
        [*lines, "", *(f"    {line}" for line in ("import numpy as np", "import kscript as ks", *preamble, *snippet))]
    )
