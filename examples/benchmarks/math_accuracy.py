"""Measure the largest error of each compiled math function, in units in the last place (ULP).

python examples/benchmarks/math_accuracy.py [--stride N] [--samples N] [function ...]
"""

import argparse
import functools
import math

import mpmath
import numpy as np

import kscript as ks

UNARY = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "rsqrt", "sin", "cos", "tan", "asin", "acos", "atan",
    "sinh", "cosh", "tanh", "erf", "sigmoid",
)  # fmt: skip
BINARY = ("atan2", "pow")
CHUNK = 1 << 18
MPMATH_SLOWDOWN = 20
ERF_SCALE = 128  # keeps the remainder of a subnormal value from underflowing


@functools.cache
def compile_function(name, dtype, loop="ks.vectorized", target="cpu", fastmath=False):
    """A function of arrays that runs `ks.<name>` in a compiled loop."""
    inputs = "xy" if name in BINARY else "x"
    params = ", ".join(f"{param}: ks.{np.dtype(dtype).name}[N]" for param in (*inputs, "out"))
    source = f"""
@ks.kernel(auto=False, fastmath={fastmath})
def apply({params}):
    for i in {loop}(N):
        out[i] = ks.{name}({", ".join(f"{param}[i]" for param in inputs)})
"""
    kernel = ks.build(ks.parse(source, names={"N": ks.sizes("N")[0]}), target)

    def run(*arrays):
        out = np.empty_like(arrays[0])
        kernel(*arrays, out)
        return out

    return run


def apply(name, *arrays):
    return compile_function(name, arrays[0].dtype)(*arrays)


def long_erf(x):
    """numpy has no erf, so this one comes from mpmath, as a float64 and the remainder that it leaves."""
    with mpmath.workprec(120):
        values = [mpmath.ldexp(mpmath.erf(value), ERF_SCALE) for value in np.clip(x, -10, 10).tolist()]
        high = np.array(values, float)
        low = np.array([value - part for value, part in zip(values, high.tolist(), strict=True)], float)
    return np.copysign(np.ldexp(high.astype(np.longdouble) + low, -ERF_SCALE), x)


def reference(name, *arrays):
    """The true values, in a type with at least 11 more bits than the arguments have."""
    double = arrays[0].dtype == np.float64
    with np.errstate(all="ignore"):
        wide = [array.astype(np.longdouble if double else np.float64) for array in arrays]
        if name == "erf":
            return long_erf(*arrays) if double else np.vectorize(math.erf)(*wide)
        if name == "rsqrt":
            return 1 / np.sqrt(*wide)
        if name == "sigmoid":
            return 1 / (1 + np.exp(-wide[0]))
        return getattr(np, name)(*wide)


def ulp_errors(found, true):
    """Distances in steps of `found`'s type. A wrong sign or a wrong NaN is infinitely far off."""
    info = np.finfo(found.dtype)
    with np.errstate(all="ignore"):
        # Infinity counts as the number after the largest finite one.
        overflow = np.ldexp(true.dtype.type(1), info.maxexp)
        near, exact = (np.clip(values.astype(true.dtype), -overflow, overflow) for values in (found, true))
        exponent = np.frexp(np.clip(np.abs(exact), info.smallest_normal, info.max))[1]
        errors = np.ldexp(np.abs(near - exact), info.nmant + 1 - exponent).astype(float)
    errors[np.isnan(errors) | (np.signbit(found) != np.signbit(true))] = np.inf
    errors[np.isnan(found) & np.isnan(true)] = 0
    return errors


def random_values(rng, dtype, count):
    """Equal shares of any bit pattern, and of the ranges in which some function is hardest."""
    info, share = np.finfo(dtype), count // 8
    exponents = info.nmant - info.minexp + 2
    sizes = [
        rng.uniform(0, 1, share),
        rng.uniform(0, 4, share),
        rng.uniform(0, 20, share),
        rng.uniform(0, exponents, share),
        2 ** rng.uniform(-info.nmant - 2, info.nmant, share),
        1 + rng.choice([-1, 1], share) * 2 ** rng.uniform(-info.nmant, 0, share),
        np.rint(2 ** rng.uniform(0, info.nmant, share)) * (np.pi / 2),
    ]
    ranged = (np.concatenate(sizes) * rng.choice([-1, 1], 7 * share)).astype(dtype)
    return np.concatenate([ranged, np.frombuffer(rng.bytes(share * info.bits // 8), dtype)])


def random_arguments(name, rng, dtype, count):
    x = random_values(rng, dtype, count)
    if name not in BINARY:
        return (x,)
    y = rng.permutation(random_values(rng, dtype, count))
    if name == "pow":
        # Most random pairs overflow, so aim every other result somewhere in the finite range.
        info = np.finfo(dtype)
        with np.errstate(all="ignore"):
            y[::2] = (rng.uniform(info.minexp - info.nmant, info.maxexp, len(x)) / np.log2(np.abs(x)))[::2]
            y[::4] = np.rint(y[::4])
            x[2::4] = np.abs(x[2::4])
    return x, y


def batches(name, dtype, stride, samples):
    if dtype == np.float32 and name in UNARY:
        for start in range(0, 1 << 32, CHUNK * stride):
            patterns = np.arange(start, min(start + CHUNK * stride, 1 << 32), stride)
            yield (patterns.astype(np.uint32).view(np.float32),)
        return
    rng = np.random.default_rng(0)
    samples //= MPMATH_SLOWDOWN if name == "erf" else 1
    for start in range(0, samples, CHUNK):
        yield random_arguments(name, rng, dtype, min(CHUNK, samples - start))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("functions", nargs="*", default=UNARY + BINARY)
    parser.add_argument("--stride", type=int, default=251, help="take every nth float32 bit pattern")
    parser.add_argument("--samples", type=int, default=1_000_000, help="random arguments where there is no sweep")
    options = parser.parse_args()
    if np.finfo(np.longdouble).nmant < 63:
        parser.error("the float64 reference needs a long double that is wider than float64")
    targets = [ks.Target("cpu")]
    if targets[0].is_x86:
        targets.append(ks.Target("cpu", cpu="x86-64"))
    columns = [f"{dtype}{note}" for dtype in ("float32", "float64") for note in ("", ", no FMA")[: len(targets)]]
    print(f"| Function | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for name in options.functions:
        row = []
        for dtype in (np.float32, np.float64):
            functions = [compile_function(name, dtype, target=target) for target in targets]
            worst = np.zeros(len(targets))
            for arrays in batches(name, dtype, options.stride, options.samples):
                true = reference(name, *arrays)
                worst = np.maximum(worst, [ulp_errors(function(*arrays), true).max() for function in functions])
            row += [f"{error:.2f}" for error in worst]
        print(f"| `{name}` | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
