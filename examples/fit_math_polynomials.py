"""Fit the polynomials of the math functions and print the module that holds them.

python examples/fit_math_polynomials.py > coefficients.py && mv coefficients.py kscript/ir/mathlib/
"""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from mpmath import mp

mp.prec = 160
POINTS = 300
LAWSON_STEPS = 100
TURN_WORDS = 20


@dataclass(frozen=True)
class Fit:
    """Minimise the largest `weight(x) * |function(x) - polynomial(x)|`, with a number of terms for each type."""

    name: str
    meaning: str
    function: Callable
    weight: Callable
    interval: tuple[float, float]
    terms: dict[str, int]


def both(single, double):
    return {"float32": single, "float64": double}


def odd_tail(name, meaning, function, limit, terms):
    """Fit `function(x) = x + x^3 P(x^2)` to a small relative error."""
    return Fit(
        name,
        meaning,
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        (0, limit**2),
        terms,
    )


def even_tail(name, meaning, function, limit, terms):
    """Fit `function(x) = 1 + x^2 P(x^2)` to a small relative error."""
    return Fit(
        name,
        meaning,
        lambda z: (function(mp.sqrt(z)) - 1) / z,
        lambda z: z / function(mp.sqrt(z)),
        (0, limit**2),
        terms,
    )


def erf_root(name, limit, terms):
    return Fit(
        name,
        f"8 (1 - erfc(x)^(1/8)) = x + x P(x), up to {limit}",
        lambda x: 8 * (1 - mp.erfc(x) ** 0.125) / x - 1,
        lambda x: x * mp.erfc(x) ** 0.875 / mp.erf(x),
        (0, limit),
        terms,
    )


def atanh_twice(s):
    return 2 * mp.atanh(s / 2)


HALF_LN2 = 0.3467
EIGHTH_TURN = 0.795  # a little over pi / 4, since the quadrant comes from a rounded product
LOG_RATIO = 0.34315  # the largest 2 (m - 1) / (m + 1) for m between the square roots of 1/2 and 2

FITS = [
    Fit("EXP", "exp(r) = 1 + r P(r)", lambda r: mp.expm1(r) / r, lambda r: r / mp.exp(r),
        (-HALF_LN2, HALF_LN2), both(5, 10)),
    Fit("EXP2", "2^r = 1 + r P(r)", lambda r: (2**r - 1) / r, lambda r: r / 2**r, (-0.5, 0.5), both(5, 10)),
    Fit("EXPM1", "exp(r) = 1 + r + r^2 P(r)", lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / mp.expm1(r),
        (-HALF_LN2, HALF_LN2), both(5, 10)),
    even_tail("COTH", "r coth(r) = 1 + r^2 P(r^2)", lambda r: r * mp.coth(r), HALF_LN2 / 2, both(2, 5)),
    Fit("LOG", "log(1 + f) = f + f^2 P(f)", lambda f: (mp.log1p(f) - f) / f**2, lambda f: f**2 / mp.log1p(f),
        (-0.2929, 0.4143), {"float32": 8}),
    odd_tail("ATANH", "2 atanh(s / 2) = s + s^3 P(s^2)", atanh_twice, LOG_RATIO, {"float64": 7}),
    odd_tail("ATANH_SHORT", "The same, as closely as a float32 power needs", atanh_twice, LOG_RATIO,
             {"float64": 4}),
    Fit("ATANH_LONG", "2 atanh(s / 2) = s + s^3 / 12 + s^5 P(s^2), as closely as a float64 power needs",
        lambda z: (atanh_twice(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 12) / z**2, lambda z: z**2,
        (0, LOG_RATIO**2), {"float64": 7}),
    Fit("EXP2_SHORT", "2^r = 1 + r P(r), as closely as a float32 power needs", lambda r: (2**r - 1) / r,
        lambda r: r / 2**r, (-0.5, 0.5), {"float64": 6}),
    odd_tail("SIN", "sin(r) = r + r^3 P(r^2)", mp.sin, EIGHTH_TURN, both(3, 6)),
    even_tail("COS", "cos(r) = 1 + r^2 P(r^2)", mp.cos, EIGHTH_TURN, both(3, 6)),
    even_tail("COT", "r cot(r) = 1 + r^2 P(r^2)", lambda r: r * mp.cot(r), EIGHTH_TURN, both(4, 9)),
    odd_tail("ASIN", "asin(s) = s + s^3 P(s^2)", mp.asin, 0.5, both(5, 12)),
    odd_tail("ATAN", "atan(t) = t + t^3 P(t^2)", mp.atan, 1, both(8, 19)),
    erf_root("ERF_SHORT", 4, {"float32": 8}),
    erf_root("ERF_LONG", 6, {"float64": 25}),
]  # fmt: skip


def lawson(basis, target):
    """The combination of columns with the least maximum error, by reweighted least squares."""
    emphasis = np.ones(len(target))
    for _ in range(LAWSON_STEPS):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis * root[:, None], target * root)[0]
        error = np.abs(basis @ solution - target)
        emphasis = np.maximum(emphasis * error / (emphasis * error).max(), 1e-12)
    return solution


def solve(fit, dtype):
    """Round the coefficients from the lowest up, and let those still free make up for each rounding."""
    terms = fit.terms[dtype]
    low, high = fit.interval
    points = [low + (high - low) * mp.sinpi(mp.mpf(n + 0.5) / POINTS / 2) ** 2 for n in range(POINTS)]
    columns = mp.matrix([[fit.weight(x) * x**power for power in reversed(range(terms))] for x in points])
    residual = mp.matrix([fit.weight(x) * fit.function(x) for x in points])
    # Powers are nearly dependent, so float64 only ever sees orthonormal columns and a small residual.
    orthonormal, triangle = mp.qr(columns, mode="skinny")
    basis = np.array(orthonormal.tolist(), float)
    coefficients = mp.zeros(terms, 1)
    for free in (terms, *range(terms, 0, -1)):
        step = mp.matrix(lawson(basis[:, :free], np.array(list(residual), float)))
        change = mp.U_solve(triangle[:free, :free], step)
        lowest = coefficients[free - 1] + change[free - 1]
        change[free - 1] = float(np.dtype(dtype).type(lowest)) - coefficients[free - 1]
        coefficients[:free, 0] += change
        residual -= columns[:, :free] * change
    return [float(value) for value in coefficients][::-1], float(mp.norm(residual, mp.inf))


def wrapped(values, indent):
    return textwrap.fill(", ".join(values) + ",", 120, initial_indent=indent, subsequent_indent=indent)


def main():
    print('"""Minimax coefficients, lowest power first, as printed by examples/fit_math_polynomials.py."""\n')
    print("from kscript.ir.dtypes import FLOAT32, FLOAT64\n\n# fmt: off")
    for fit in FITS:
        print(f"# {fit.meaning}\n{fit.name} = {{")
        for dtype in fit.terms:
            coefficients, error = solve(fit, dtype)
            digits = [str(np.dtype(dtype).type(value)) for value in coefficients]
            print(f"    {dtype.upper()}: (  # relative error {error:.1e}\n{wrapped(digits, ' ' * 8)}\n    ),")
        print("}\n")
    with mp.workprec(64 * (TURN_WORDS + 1)):
        bits = int(mp.ldexp(1 / (2 * mp.pi), 64 * (TURN_WORDS - 1)))
    words = [f"0x{(bits >> 64 * n) % 2**64:016X}" for n in reversed(range(TURN_WORDS))]
    print("# 1 / (2 pi) in 64-bit words, of which the first is the integer part")
    print(f"TURNS_PER_RADIAN = (\n{wrapped(words, ' ' * 4)}\n)\n# fmt: on")


if __name__ == "__main__":
    main()
