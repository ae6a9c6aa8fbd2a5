"""Transposed, strided, reversed and broadcast arguments, beside numpy doing the same on the same arrays."""

from functools import partial

import numpy as np

import kscript as ks
from harness import Table, check, describe_machine, race

M, N, K = ks.sizes("M N K")


@ks.kernel
def add(a: ks.float32[M, N], b: ks.float32[M, N], out: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        out[i, j] = a[i, j] + b[i, j]


@ks.kernel
def exponential(x: ks.float32[M, N], out: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        out[i, j] = ks.exp(x[i, j])


@ks.kernel
def row_sums(x: ks.float32[M, N], out: ks.float32[M]):
    for i in range(M):
        out[i] = 0.0
        for j in range(N):
            out[i] += x[i, j]


@ks.kernel
def matmul(a: ks.float32[M, K], b: ks.float32[K, N], out: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        out[i, j] = 0.0
        for k in range(K):
            out[i, j] += a[i, k] * b[k, j]


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": np.asfortranarray,
    "every other column": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "every other row": lambda x: np.repeat(x, 2, axis=0)[::2],
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
}


def cases(x, dense):
    out = np.empty_like(dense)
    yield "add", add, np.add, (x, dense, out)
    yield "add, all alike", add, np.add, (x, x, np.empty_like(x))
    yield "exp", exponential, np.exp, (x, out)
    yield "row sums", row_sums, lambda x, out: np.add.reduce(x, 1, None, out), (x, out[0])
    yield "matmul, left", matmul, np.matmul, (x, dense, out)
    yield "matmul, right", matmul, np.matmul, (dense, x, out)


def main():
    print(describe_machine(), end="\n\n")
    table = Table(["numpy"])
    for size in (10, 100, 1000):
        dense = np.random.default_rng(0).random((size, size), np.float32)
        for layout, arrange in LAYOUTS.items():
            for name, kernel, function, arguments in cases(arrange(dense.copy()), dense):
                function(*arguments)
                expected, arguments[-1][...] = arguments[-1].copy(), np.nan
                kernel(*arguments)
                check(name, arguments[-1], expected)
                contenders = {"kscript": partial(kernel, *arguments), "numpy": partial(function, *arguments)}
                table.add(f"{name}, {size}, {layout}", race(contenders, seconds=0.015))
    table.summarize()


if __name__ == "__main__":
    main()
