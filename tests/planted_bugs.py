"""Right kernels with numpy references, and the edits that plant a realistic bug in each."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

import kscript as ks


@dataclass(frozen=True)
class Example:
    """`bugs` maps a name to the text to find in the kernel and the text to put in its place."""

    text: str
    reference: object
    bugs: dict

    def kernel(self, bug=None):
        old, new = self.bugs[bug] if bug else ("", "")
        assert old in self.text
        return ks.parse(self.text.replace(old, new, 1), dict(zip("MNK", ks.sizes("M N K"), strict=True)))


def softmax(x):
    shifted = np.exp(x - x.max(axis=1, keepdims=True))
    return shifted / shifted.sum(axis=1, keepdims=True)


def sparse_product(starts, columns, data, x):
    return np.array([data[a:b] @ x[columns[a:b]] for a, b in itertools.pairwise(starts)], np.float32)


def scatter_add(at, x, out):
    np.add.at(out, at, x)
    return out


EXAMPLES = {
    "matmul": Example(
        """
        def matmul(A: ks.float32[M, K], B: ks.float32[K, N], C: ks.float32[M, N]):
            for i, j in ks.grid(M, N):
                C[i, j] = 0.0
                for k in range(K):
                    C[i, j] += A[i, k] * B[k, j]
        """,
        lambda A, B: A @ B,
        {
            "missing init": ("C[i, j] = 0.0", "pass"),
            "last term dropped": ("range(K)", "range(K - 1)"),
            "assigns instead of adding": ("+=", "="),
            "half precision product": ("A[i, k] * B[k, j]", "ks.float16(A[i, k] * B[k, j])"),
            "last row left out": ("grid(M, N)", "grid(M - 1, N)"),
        },
    ),
    "square product": Example(
        """
        def product(A: ks.float64[N, N], x: ks.float64[N], y: ks.float64[N]):
            for i in range(N):
                acc = 0.0
                for j in range(N):
                    acc += A[i, j] * x[j]
                y[i] = acc
        """,
        lambda A, x: A @ x,
        {
            "swapped indices": ("A[i, j]", "A[j, i]"),
            "wrong loop variable": ("x[j]", "x[i]"),
            "single precision total": ("acc = 0.0", "acc: ks.float32 = 0.0"),
        },
    ),
    "blocked sum": Example(
        """
        def total(x: ks.float32[N]):
            acc = 0.0
            for block, lane in ks.grid(N // 64, 64):
                acc += x[block * 64 + lane]
            for i in range(N // 64 * 64, N):
                acc += x[i]
            return acc
        """,
        lambda x: x.sum(),
        {
            "tail starts late": ("range(N // 64 * 64, N)", "range(N // 64 * 64 + 1, N)"),
            "wrong stride of blocks": ("block * 64 + lane", "block * 63 + lane"),
            "tail overlaps the body": ("range(N // 64 * 64, N)", "range(N // 64 * 32, N)"),
        },
    ),
    "softmax": Example(
        """
        def softmax(x: ks.float32[M, N], y: ks.float32[M, N]):
            for i in range(M):
                top = -math.inf
                for j in range(N):
                    top = max(top, x[i, j])
                total = 0.0
                for j in range(N):
                    total += ks.exp(x[i, j] - top)
                for j in range(N):
                    y[i, j] = ks.exp(x[i, j] - top) / total
        """,
        softmax,
        {
            "maximum never taken": ("top = max(top, x[i, j])", "top = 0.0"),
            "epsilon in the total": ("total = 0.0", "total = 1e-3"),
        },
    ),
    "row maximum": Example(
        """
        def row_max(x: ks.float32[M, N], y: ks.float32[M]):
            for i in range(M):
                y[i] = -math.inf
                for j in range(N):
                    y[i] = max(y[i], x[i, j])
        """,
        lambda x: x.max(axis=1),
        {
            "maximum starts from zero": ("-math.inf", "0.0"),
            "NaN is skipped": ("max(y[i], x[i, j])", "x[i, j] if x[i, j] > y[i] else y[i]"),
        },
    ),
    "argmax": Example(
        """
        def argmax(x: ks.int32[N + 1]):
            best, at = x[0], 0
            for i in range(1, N + 1):
                if x[i] > best:
                    best, at = x[i], i
            return at
        """,
        lambda x: x.argmax(),
        {"last of equals wins": ("x[i] > best", "x[i] >= best")},
    ),
    "blur": Example(
        """
        def blur(x: ks.uint8[M + 2], y: ks.uint8[M]):
            for i in range(M):
                y[i] = (ks.int32(x[i]) + x[i + 1] + x[i + 2]) // 3
        """,
        lambda x: (x[:-2].astype(int) + x[1:-1] + x[2:]) // 3,
        {"sum wraps in eight bits": ("ks.int32(x[i])", "x[i]"), "tap repeated": ("x[i + 2]", "x[i + 1]")},
    ),
    "padded convolution": Example(
        """
        def convolve(x: ks.float32[N], w: ks.float32[3], y: ks.float32[N]):
            for i in range(N):
                y[i] = 0.0
                for k in range(3):
                    if 0 <= i + k - 1 < N:
                        y[i] += x[i + k - 1] * w[2 - k]
        """,
        lambda x, w: np.convolve(x, w)[1:-1],
        {"filter not flipped": ("w[2 - k]", "w[k]"), "border off by one": ("0 <= i", "0 < i")},
    ),
    "variance": Example(
        """
        def variance(x: ks.float64[N]):
            mean, squares = 0.0, 0.0
            for i in range(N):
                mean += x[i] / N
            for i in range(N):
                squares += (x[i] - mean) ** 2
            return squares / N
        """,
        lambda x: x.var(),
        {"divides by N - 1": ("squares / N", "squares / (N - 1)")},
    ),
    "gelu": Example(
        """
        def gelu(x: ks.float32[N], y: ks.float32[N]):
            for i in range(N):
                y[i] = 0.5 * x[i] * (1.0 + ks.erf(x[i] * 0.7071067811865476))
        """,
        lambda x: 0.5 * x * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))),
        {"constant cut short": ("0.7071067811865476", "0.707")},
    ),
    "prefix sums": Example(
        """
        def scan(x: ks.int64[N], y: ks.int64[N]):
            acc = 0
            for i in range(N):
                acc += x[i]
                y[i] = acc
        """,
        lambda x: x.cumsum(),
        {
            "exclusive instead of inclusive": ("y[i] = acc", "y[i] = acc - x[i]"),
            "narrow total": ("acc = 0", "acc: ks.int32 = 0"),
        },
    ),
    "floor division": Example(
        """
        def halve(x: ks.int32[N], y: ks.int32[N]):
            for i in range(N):
                y[i] = x[i] // 2
        """,
        lambda x: x // 2,
        {"rounds towards zero": ("x[i] // 2", "x[i] / 2")},
    ),
    "sparse product": Example(
        """
        def csr(starts: ks.int32[M + 1], columns: ks.int32[K], data: ks.float32[K], x: ks.float32[N], y: ks.float32[M]):
            for i in range(M):
                y[i] = 0.0
                for p in range(starts[i], starts[i + 1]):
                    y[i] += data[p] * x[columns[p]]
        """,
        sparse_product,
        {"row ends early": ("starts[i + 1]", "starts[i + 1] - 1")},
    ),
    "scatter": Example(
        """
        def scatter_add(at: ks.int64[N], x: ks.int32[N], out: ks.int32[M]):
            for i in range(N):
                out[at[i]] += x[i]
        """,
        scatter_add,
        {"repeated indices overwrite": ("+=", "=")},
    ),
    "axpy": Example(
        """
        def axpy(alpha: ks.float32, x: ks.float32[N], y: ks.float32[N]):
            for i in range(N):
                y[i] = alpha * x[i] + y[i]
        """,
        lambda alpha, x, y: alpha * x + y,
        {
            "scales the wrong operand": ("alpha * x[i] + y[i]", "x[i] + alpha * y[i]"),
            "reads past the end": ("x[i] +", "x[2 * i] +"),
        },
    ),
}
