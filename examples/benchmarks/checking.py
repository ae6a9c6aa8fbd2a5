"""How long `ks.testing.check` takes on a matmul with its default settings, in a new process.

python examples/benchmarks/checking.py
"""

import os
import tempfile
import time

import kscript as ks

M, N, K = ks.sizes("M N K")


def matmul(A: ks.float32[M, K], B: ks.float32[K, N], C: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        C[i, j] = 0.0
        for k in range(K):
            C[i, j] += A[i, k] * B[k, j]


def main():
    with tempfile.TemporaryDirectory() as os.environ["KSCRIPT_CACHE_DIR"]:
        for label in ("first check, with its imports and an empty cache", "second check"):
            start = time.perf_counter()
            ks.testing.check(ks.kernel(matmul), lambda A, B: A @ B)
            print(f"{label}: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
