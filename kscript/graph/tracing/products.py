"""numpy's sums of products on tracers."""

import string
from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from math import prod
from typing import Any

import numpy as np

from kscript import ops
from kscript.graph.assumptions import value_at
from kscript.graph.tracing.trace import current
from kscript.graph.tracing.tracer import Tracer, implements, lift, traced
from kscript.ops.sizes import as_poly, axes_of, shown


@implements(np.matmul, np.linalg.matmul)
def _matmul(x1: Any, x2: Any) -> Any:
    return traced(ops.matmul, x1, x2)


def _explicit(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The labels of each operand and of the output, with ellipses written out."""
    given, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    letters = given.replace("...", "").replace(",", "")
    if len(terms) != len(ranks) or not set(letters + output.replace("...", "")) <= set(string.ascii_letters):
        raise ValueError(f"{subscripts!r} are not einsum subscripts for {len(ranks)} operand(s)")
    spans = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    if any(span < 0 or (span and "..." not in term) for span, term in zip(spans, terms, strict=True)):
        raise ValueError(f"the einsum subscripts {subscripts!r} do not fit operands of ranks {tuple(ranks)}")
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)[: max(spans)]
    if not arrow:
        output = "..." + "".join(sorted(letter for letter, count in Counter(letters).items() if count == 1))
    if spare and "..." not in output:
        raise ValueError(f"the output of {subscripts!r} needs an ellipsis, as its operands have one")
    output = output.replace("...", spare)
    if len(set(output)) < len(output) or not set(output) <= set(letters + spare):
        raise ValueError(f"each label in the output of {subscripts!r} must be in an operand, and appear once")
    return [term.replace("...", spare[len(spare) - span :]) for term, span in zip(terms, spans, strict=True)], output


def _contract(terms: list[tuple[str, Tracer]], output: str) -> Tracer:
    """Two operands at a time, the cheapest pair at the example's sizes first."""
    example = current().assumptions.example
    sizes = {k: value_at(as_poly(n), example) for labels, x in terms for k, n in zip(labels, x.shape, strict=True)}
    while len(terms) > 2:
        pairs = combinations(range(len(terms)), 2)
        pair = min(pairs, key=lambda pair: prod(sizes[label] for label in {*terms[pair[0]][0], *terms[pair[1]][0]}))
        chosen, terms = [terms[at] for at in pair], [term for at, term in enumerate(terms) if at not in pair]
        wanted = output + "".join(labels for labels, _ in terms)
        kept = "".join(label for label in dict.fromkeys(chosen[0][0] + chosen[1][0]) if label in wanted)
        terms.append((kept, _contract(chosen, kept)))
    subscripts = f"{','.join(labels for labels, _ in terms)}->{output}"
    result = traced(ops.einsum, *(x for _, x in terms), subscripts=subscripts)
    is_view = len(terms) == 1 and set(output) == set(terms[0][0])
    return terms[0][1].view(lambda _: result.node) if is_view else result


def _letters(axes: Sequence[Any]) -> str:
    """Subscripts for axes that are given by number."""
    return "".join("..." if axis is ... else string.ascii_letters.swapcase()[axis] for axis in axes)


@implements(np.einsum)
def _einsum(subscripts: Any, *operands: Any, optimize: Any = False, dtype: Any = None) -> Any:
    if not isinstance(subscripts, str):
        given = (subscripts, *operands)
        arrow = f"->{_letters(given[-1])}" if len(given) % 2 else ""
        subscripts, operands = ",".join(map(_letters, given[1::2])) + arrow, given[:-1:2]
    common = dtype or np.result_type(*map(lift, operands))
    arrays = [lift(operand).astype(common, copy=False) for operand in operands]
    inputs, output = _explicit(subscripts, [x.ndim for x in arrays])
    return _contract(list(zip(inputs, arrays, strict=True)), output)


@implements(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    left, right = lift(a), lift(b)
    pairs = axes if isinstance(axes, (tuple, list)) else (range(-axes, 0), range(axes))
    first, second = axes_of(pairs[0], left.ndim), axes_of(pairs[1], right.ndim)
    if [left.shape[n] for n in first] != [right.shape[n] for n in second]:
        raise ValueError(f"shapes {shown(left.shape)} and {shown(right.shape)} are not aligned on the summed axes")
    own = string.ascii_letters[: left.ndim]
    other = "".join(
        own[first[second.index(n)]] if n in second else string.ascii_letters[left.ndim + n] for n in range(right.ndim)
    )
    kept = "".join(label for label in own + other if label not in own or label not in other)
    return traced(ops.einsum, left, right, subscripts=f"{own},{other}->{kept}")


@implements(np.dot)
def _dot(a: Any, b: Any) -> Any:
    left, right = lift(a), lift(b)
    if not left.ndim or not right.ndim:
        return left * right
    return _matmul(left, right) if right.ndim <= 2 else _tensordot(left, right, (-1, -2))


@implements(np.inner)
def _inner(a: Any, b: Any, /) -> Any:
    return _tensordot(a, b, (-1, -1)) if lift(a).ndim and lift(b).ndim else lift(a) * lift(b)


@implements(np.vdot)
def _vdot(a: Any, b: Any, /) -> Any:
    return _matmul(lift(a).ravel(), lift(b).ravel())


@implements(np.outer)
def _outer(a: Any, b: Any) -> Any:
    return lift(a).ravel()[:, None] * lift(b).ravel()


@implements(np.vecdot)
def _vecdot(x1: Any, x2: Any) -> Any:
    return _matmul(lift(x1)[..., None, :], lift(x2)[..., None])[..., 0, 0].copy()


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    signal, taps = lift(a), lift(v)
    if signal.ndim != 1 or taps.ndim != 1 or mode not in ("valid", "same", "full"):
        raise ValueError("np.convolve and np.correlate take two vectors, and the mode 'valid', 'same' or 'full'")
    if taps.shape[0] > signal.shape[0]:
        return _correlate(taps, signal, mode)[::-1].copy()
    count = taps.shape[0]
    widths = {"valid": (0, 0), "same": (count // 2, (count - 1) // 2), "full": (count - 1, count - 1)}[mode]
    return np.lib.stride_tricks.sliding_window_view(np.pad(signal, widths), count) @ taps


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    signal, taps = np.atleast_1d(lift(a), lift(v))
    if taps.shape[0] > signal.shape[0]:
        signal, taps = taps, signal
    return _correlate(signal, taps[::-1], mode)
