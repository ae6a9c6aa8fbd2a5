"""Time the math functions beside numpy's and torch's, on arrays that fit the cache.

python examples/benchmarks/math_speed.py [--dtype float64] [--size N] [function ...]
"""

import argparse
from functools import partial

import numpy as np

import harness
import kscript as ks
from kscript.ir.intrinsics import MATH

POSITIVE = ("log", "log2", "log10", "log1p", "rsqrt", "pow")


def kernel(name, dtype):
    inputs = "xy"[: MATH[name]]
    params = ", ".join(f"{param}: ks.{dtype}[N]" for param in (*inputs, "out"))
    call = f"ks.{name}({', '.join(f'{param}[i]' for param in inputs)})"
    source = f"def apply({params}):\n    for i in range(N):\n        out[i] = {call}"
    return ks.parse(source, names={"N": ks.sizes("N")[0]})


def contenders(name, arrays, out):
    calls = {"kscript": partial(kernel(name, out.dtype), *arrays, out)}
    if hasattr(np, name):
        calls["numpy"] = partial(getattr(np, name), *arrays, out)
    if harness.installed("torch"):
        import torch

        calls["torch"] = partial(getattr(torch, name), *map(torch.from_numpy, arrays), out=torch.from_numpy(out))
    return calls


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("functions", nargs="*", default=list(MATH))
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--size", type=int, default=1_000_000)
    options = parser.parse_args()
    print(harness.describe_machine(), end="\n\n")
    table, rng = harness.Table(["numpy", "torch"], "Function", width=14), np.random.default_rng(0)
    for name in options.functions:
        low, high = (0.01, 10) if name in POSITIVE else (-1, 1) if name in ("asin", "acos") else (-5, 5)
        arrays = rng.uniform(low, high, (MATH[name], options.size)).astype(options.dtype)
        out = np.empty_like(arrays[0])
        calls = contenders(name, arrays, out)
        calls["kscript"]()
        ours = out.copy()
        for peer, call in calls.items():
            out.fill(np.nan)
            call()
            harness.check(f"kscript or {peer}", ours, out)
        table.add(name, harness.race(calls))
    table.summarize()


if __name__ == "__main__":
    main()
