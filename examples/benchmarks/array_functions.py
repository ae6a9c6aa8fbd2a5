"""numpy code under `@ks.function`, beside the same code in numpy and, where numba can fuse it, in parallel numba.

python examples/benchmarks/array_functions.py
"""

from functools import partial

import numpy as np

import harness
import kscript as ks


def compare(a, b):
    return a * b - 4.1 * a > 2.5 * b


def add(a, b):
    return a + b


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def layer_norm(x, scale, shift):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + shift


def distances(a, b):
    return np.sqrt(((a[:, None] - b) ** 2).sum(-1))


def laplacian(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def perceptron(x, w, v):
    return np.maximum(x @ w, 0) @ v


def standardize(x):
    return (x - x.mean(0)) / x.std(0)


WORKLOADS = [
    (compare, np.float64, [1_000_000] * 2),
    (softmax, np.float32, [(4096, 1024)]),
    (layer_norm, np.float32, [(4096, 768), 768, 768]),
    (distances, np.float32, [(1000, 16), (800, 16)]),
    (laplacian, np.float64, [(1000, 1000)]),
    (perceptron, np.float32, [(256, 784), (784, 512), (512, 10)]),
    (standardize, np.float64, [(20_000, 50)]),
    (add, np.float32, [10] * 2),
    (compare, np.float64, [10] * 2),
    (softmax, np.float32, [10]),
    (perceptron, np.float32, [(2, 4), (4, 8), (8, 3)]),
]


def main():
    print(harness.describe_machine(), end="\n\n")
    table, rng = harness.Table(["numpy", "numba"]), np.random.default_rng(0)
    for function, dtype, shapes in WORKLOADS:
        arrays = [rng.standard_normal(shape, dtype) for shape in shapes]
        forms = {"kscript": ks.function(function), "numpy": function}
        if function in (compare, add) and harness.installed("numba"):
            import numba

            forms["numba"] = numba.njit(parallel=arrays[0].size > 1000)(function)
        harness.check(function.__name__, forms["kscript"](*arrays), function(*arrays))
        label = f"{function.__name__}, {dtype.__name__} {'x'.join(map(str, arrays[0].shape))}"
        table.add(label, harness.race({name: partial(form, *arrays) for name, form in forms.items()}))


if __name__ == "__main__":
    main()
