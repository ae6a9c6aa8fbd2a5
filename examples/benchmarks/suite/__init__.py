"""Kernels written as naive loops, each with the same computation for numpy and torch.

`CASES` has them all by name. `STANDARD` is the fixed list of workloads, and `OTHERS` the kernels that it omits.
"""

from suite import contractions, convolutions, elementwise, irregular, reductions, rows, stencils
from suite.case import Case

CASES = {
    value.name: value
    for module in (elementwise, reductions, contractions, rows, stencils, convolutions, irregular)
    for value in vars(module).values()
    if isinstance(value, Case)
}

STANDARD = [
    *(CASES["add"].at(N=size) for size in (100, 1_000_000, 16_000_000)),
    CASES["compare"].at(),
    CASES["total"].at(),
    *(CASES["matmul"].at(M=size, K=size, N=size) for size in (64, 256, 1024)),
    CASES["matmul"].at(M=1000, K=777, N=513),
    *(CASES[name].at() for name in ("gemv", "dense_gelu", "softmax", "layer_norm", "transpose", "blur")),
    *(CASES[name].at() for name in ("conv2d", "depthwise", "attention", "distances")),
]

OTHERS = [case for case in CASES.values() if all(workload.case is not case for workload in STANDARD)]
