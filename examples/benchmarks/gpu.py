"""Plain loops on a GPU, beside a copy of as many bytes, torch (which calls cuBLAS for products) and Triton.

It needs pycuda, torch with CUDA, Triton and ml-dtypes. With no GPU, `--offline` times what does not need one.
"""

import argparse
import functools
import os
import subprocess
import tempfile
import time

import numpy as np

import harness
import kscript as ks
from gpu_kernels import DEPTH, bfloat16_attention, bfloat16_matmul
from kscript.target import device_name
from suite import CASES

MEMORY_BOUND = [
    CASES["add"].at(N=1 << 27),
    CASES["swiglu"].at(N=1 << 27),
    CASES["dot"].at(N=1 << 27),
    CASES["gemv"].at(M=16384, K=16384),
    CASES["column_sums"].at(M=65536, N=2048),
    *(CASES[name].at(M=(1 << 27) // n, N=n) for name in ("softmax", "layer_norm") for n in (1024, 4096)),
    CASES["transpose"].at(H=16384, W=8192),
]
CALLS = 10  # queued between two events, so that launching hides behind the work


def race_on_gpu(torch, contenders):
    times = dict.fromkeys(contenders, float("inf"))
    for _ in range(harness.ROUNDS):
        for name, call in contenders.items():
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            call()
            start.record()
            for _ in range(CALLS):
                call()
            stop.record()
            stop.synchronize()
            times[name] = min(times[name], start.elapsed_time(stop) / 1e3 / CALLS)
    return times


def compare(torch, kernel, arguments, by_torch, by_triton=None):
    """The kernel and Triton's write the last argument. torch returns its result, or writes it there."""
    out, contenders = arguments[-1], {"kscript": functools.partial(kernel, *arguments), "torch": by_torch}
    returned = by_torch()
    expected = (out if returned is None else returned).float().cpu().numpy().copy()
    contenders |= {"triton": by_triton} if by_triton else {}
    for name in contenders.keys() - {"torch"}:
        out.fill_(float("nan"))
        contenders[name]()
        harness.check(name, out.float().cpu().numpy(), expected, 2e-2 if out.dtype is torch.bfloat16 else 2e-3)
    return contenders


def memory_bound(torch, triton_kernels, workload):
    case, sizes = workload.case, workload.sizes
    arguments = [torch.rand(workload.shape(buffer), device="cuda") for buffer in case.buffers]
    takes = case.torch.__code__.co_argcount - 1
    by_triton = {
        "add": lambda: triton_kernels.add[(sizes["N"] // 1024,)](*arguments, sizes["N"]),
        "softmax": lambda: triton_kernels.softmax[(sizes["M"],)](*arguments, sizes["N"], num_warps=8),
    }
    by_torch = functools.partial(case.torch, torch, *arguments[:takes])
    source, destination = torch.empty((2, workload.bytes // 32 * 16), dtype=torch.uint8, device="cuda")
    contenders = compare(torch, case.kernel, arguments, by_torch, by_triton.get(case.name))
    return contenders | {"copy": lambda: destination.copy_(source)}


def product(torch, triton_kernels, dtype, size):
    a, b, c = torch.randn((3, size, size), dtype=dtype, device="cuda")
    by_torch = functools.partial(torch.mm, a, b, out=c)
    if dtype is torch.float32:
        return compare(torch, CASES["matmul"].kernel, (a, b, c), by_torch)
    launch = triton_kernels.matmul[(size * size // (128 * 256),)]
    return compare(torch, bfloat16_matmul, (a, b, c), by_torch, lambda: launch(a, b, c, size, num_warps=8))


def attention(torch, triton_kernels, heads, length):
    q, k, v, out = arguments = tuple(torch.randn((4, heads, length, DEPTH), dtype=torch.bfloat16, device="cuda"))
    launch = triton_kernels.attention[(length // 128, heads)]
    return compare(
        torch,
        bfloat16_attention,
        arguments,
        lambda: torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None])[0],
        lambda: launch(q, k, v, out, length, DEPTH, num_warps=8),
    )


def on_gpu(table):
    import torch

    import by_triton

    torch.set_float32_matmul_precision("highest")
    for workload in MEMORY_BOUND:
        table.add(workload.label, race_on_gpu(torch, memory_bound(torch, by_triton, workload)))
    for dtype in (torch.float32, torch.bfloat16):
        for size in (4096, 8192):
            table.add(f"matmul:{dtype},{size}", race_on_gpu(torch, product(torch, by_triton, dtype, size)))
    table.add(f"attention:H=64,N=4096,D={DEPTH}", race_on_gpu(torch, attention(torch, by_triton, 64, 4096)))
    a, b, c = torch.rand((3, 1024), device="cuda")
    launches = {
        "kscript": functools.partial(ks.build(CASES["add"].kernel, "cuda"), a, b, c),
        "torch": lambda: torch.add(a, b, out=c),
        "triton": lambda: by_triton.add[(1,)](a, b, c, 1024),
    }
    table.add("launch", harness.race(launches))


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def compile_times(table):
    """From source to machine code for an H100, once both compilers have been imported."""
    import triton

    import by_triton

    target, ptxas = ks.Target("cuda", arch="sm_90a"), triton.knobs.nvidia.ptxas.path

    def ours(kernel):
        (variant,) = (built := ks.build(kernel, target)).known_variants(built.dense)
        subprocess.run([ptxas, "-arch=sm_90a", "-o", os.devnull, "-"], input=variant.binary.code, check=True)

    def theirs(function, element, pointers, **constants):
        types = {name: f"*{element}" if n < pointers else "i32" for n, name in enumerate(function.arg_names)}
        aligned = {(n,): [["tt.divisibility", 16]] for n in range(len(types) - len(constants))}
        source = triton.compiler.ASTSource(function, types | dict.fromkeys(constants, "constexpr"), constants, aligned)
        triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32), {"num_warps": 8})

    ours(CASES["swiglu"].kernel)
    theirs(by_triton.add, "fp16", 3)
    for kernel, *peer, constants in (
        (CASES["add"].kernel, by_triton.add, "fp32", 3, {}),
        (CASES["softmax"].kernel, by_triton.softmax, "fp32", 2, {"LENGTH": 1024}),
        (bfloat16_matmul, by_triton.matmul, "bf16", 3, {}),
        (bfloat16_attention, by_triton.attention, "bf16", 4, {"DEPTH": DEPTH}),
    ):
        builds = {"kscript": functools.partial(ours, kernel), "triton": functools.partial(theirs, *peer, **constants)}
        table.add(f"compile {kernel.function.name}", {name: seconds(build) for name, build in builds.items()})


def simulation_time(table):
    a, b, c = np.random.default_rng(0).random((3, 128, 128), np.float32)
    call = functools.partial(ks.build(CASES["matmul"].kernel.specialize(M=128, N=128, K=128), "cuda-sim"), a, b, c)
    table.add("simulate matmul:M=128,K=128,N=128", {"kscript": seconds(call)})
    harness.check("the simulator", c, a @ b)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--offline", action="store_true", help="only the times to compile and to simulate")
    offline = parser.parse_args().offline
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(KSCRIPT_CACHE_DIR=os.devnull, TRITON_CACHE_DIR=empty)
        if not offline:
            ks.empty(1, device="cuda")  # which says what is missing, if anything is
            print(device_name(), end="\n\n")
        table = harness.Table(["triton"] if offline else ["copy", "torch", "triton"])
        compile_times(table)
        simulation_time(table)
        if not offline:
            on_gpu(table)


if __name__ == "__main__":
    main()
