"""The same four kernels in every element type, beside numpy and torch, on tiny, usual and large arrays."""

from functools import partial

import ml_dtypes
import numpy as np
import torch

import kscript as ks
from harness import Table, check, describe_machine, race

TYPES = ["int8", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
SIDES = (7, 301, 951)
KERNELS = {
    "add": """
def add(a: T[N, N], b: T[N, N], out: T[N, N]):
    for i, j in ks.grid(N, N):
        out[i, j] = a[i, j] + b[i, j]
""",
    "row maxima": """
def row_maxima(a: T[N, N], b: T[N, N], out: T[N, N]):
    for i in range(N):
        out[0, i] = LOWEST
        for j in range(N):
            out[0, i] = max(out[0, i], a[i, j])
""",
    "transpose": """
def transpose(a: T[N, N], b: T[N, N], out: T[N, N]):
    for i, j in ks.grid(N, N):
        out[i, j] = a[j, i]
""",
    "matmul": """
def matmul(a: T[N, N], b: T[N, N], out: T[N, N]):
    for i, j in ks.grid(N, N):
        out[i, j] = 0
        for k in range(N):
            out[i, j] += a[i, k] * b[k, j]
""",
}
PEERS = {
    "add": lambda xp, a, b, out: partial(xp.add, a, b, out=out),
    "row maxima": lambda xp, a, b, out: partial(xp.amax, a, 1, out=out[0]),
    "transpose": lambda xp, a, b, out: partial(np.copyto, out, a.T) if xp is np else partial(out.copy_, a.T),
    "matmul": lambda xp, a, b, out: partial(xp.matmul, a, b, out=out),
}
SLOWEST_NUMPY_SIDE = 400  # of a product without BLAS


def tensor(array):
    is_brain = array.dtype == ml_dtypes.bfloat16
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_brain else torch.from_numpy(array)


def measure(kernel, name, dtype, side):
    a, b = np.random.default_rng(0).integers(0, 2, (2, side, side)).astype(dtype)
    ours, theirs = np.zeros_like(a), np.zeros_like(a)
    calls = {"kscript": partial(kernel, a, b, ours), "torch": PEERS[name](torch, *map(tensor, (a, b, theirs)))}
    if name != "matmul" or side < SLOWEST_NUMPY_SIDE or dtype in ("float32", "float64"):
        calls["numpy"] = PEERS[name](np, a, b, np.zeros_like(a))
    times = race(calls, 0.03)
    check(name, ours.astype(np.float64), theirs.astype(np.float64), 0.01)
    return times


def main():
    print(describe_machine(), end="\n\n")
    table = Table(["numpy", "torch"], width=26)
    for name, text in KERNELS.items():
        for dtype in TYPES:
            lowest = np.iinfo(dtype).min if "int" in dtype else -np.inf
            kernel = ks.parse(text, {"T": getattr(ks, dtype), "N": ks.sizes("N")[0], "LOWEST": lowest})
            for side in SIDES:
                table.add(f"{name} {dtype} {side}", measure(kernel, name, dtype, side))
    table.summarize()


if __name__ == "__main__":
    main()
