"""Time what a user waits for: a first result, a build, a call. Nothing comes from a cache.

python examples/benchmarks/waiting.py [--kernels]
"""

import argparse
import os
import runpy
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import harness
import kscript as ks
from kscript.driver.threads import forced_threads

HERE = Path(__file__).parent
PEERS = [peer for peer in ("numba", "tvm", "halide") if harness.installed(peer)]
ARRAYS = "import numpy as np\na, b, out = np.ones((3, 1024), np.float32)\n"
FIRST_RESULT = {
    "kscript": """
import kscript as ks
(N,) = ks.sizes("N")
@ks.kernel
def add(a: ks.float32[N], b: ks.float32[N], out: ks.float32[N]):
    for i in range(N):
        out[i] = a[i] + b[i]
add(a, b, out)
""",
    "numba": """
import numba
@numba.njit
def add(a, b, out):
    for i in range(len(a)):
        out[i] = a[i] + b[i]
add(a, b, out)
""",
    "tvm": """
import by_tvm
*inputs, result = map(by_tvm.tvm.runtime.tensor, (a, b, out))
by_tvm.build(by_tvm.add())(*inputs, result)
out = result.numpy()
""",
    "halide": "import by_halide\nby_halide.add()(a, b, out)\n",
}
ONE_KERNEL = """
import ast, time
import kscript as ks
from suite import CASES
kernel, arguments = CASES[{name!r}].kernel, CASES[{name!r}].at().arguments()
start = time.perf_counter()
if kernel.source:
    kernel = ks.parse(ast.unparse(kernel.source.tree).rpartition("@ks.kernel")[2], dict(kernel.source.names))
kernel(*arguments)
print(time.perf_counter() - start)
"""
(N,) = ks.sizes("N")


def fresh_process(program):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "program.py")
        script.write_text(program)
        environment = os.environ | {"PYTHONPATH": str(HERE)}
        return subprocess.run([sys.executable, script], env=environment, check=True, stdout=subprocess.PIPE).stdout


def first_result():
    programs = {name: ARRAYS + FIRST_RESULT[name] + "assert (out == 2).all()" for name in ("kscript", *PEERS)}
    return harness.race({name: partial(fresh_process, program) for name, program in programs.items()}, seconds=0)


def kscript_add():
    @ks.kernel
    def add(a: ks.float32[N], b: ks.float32[N], out: ks.float32[N]):
        for i in range(N):
            out[i] = a[i] + b[i]

    return add


@ks.kernel(auto=False)
def add_in_halves(a: ks.float32[2 * N], b: ks.float32[2 * N], out: ks.float32[2 * N]):
    for half in ks.parallel(2):
        for i in range(N):
            out[half * N + i] = a[half * N + i] + b[half * N + i]


def numba_add(parallel=False):
    import numba

    @numba.njit("void(f4[::1], f4[::1], f4[::1])", parallel=parallel)
    def add(a, b, out):
        for i in numba.prange(len(a)):
            out[i] = a[i] + b[i]

    return add


def build_add():
    """From the definition on."""
    calls = {"kscript": lambda: ks.build(kscript_add())}
    if "numba" in PEERS:
        calls["numba"] = numba_add
    if "tvm" in PEERS:
        import by_tvm

        calls["tvm"] = lambda: by_tvm.build(by_tvm.add())
    if "halide" in PEERS:
        import by_halide

        calls["halide"] = by_halide.add
    return harness.race(calls, seconds=1)


def build_matmul():
    """From a finished schedule on."""
    schedule = runpy.run_path(str(HERE.parent / "lessons" / "04_packed_matmul.py"))["schedule"]()
    calls = {"kscript": schedule.build}
    if "tvm" in PEERS:
        import by_tvm

        calls["tvm"] = partial(by_tvm.build, by_tvm.matmul(1020, 1024, 1024, rows=6))
    if "halide" in PEERS:
        import by_halide

        calls["halide"] = by_halide.matmul
    return harness.race(calls, seconds=1)


def call(parallel):
    arrays = [tvm_aligned(np.ones(16, np.float32)) for _ in range(3)]
    functions = {"kscript": add_in_halves if parallel else kscript_add()}
    if "numba" in PEERS:
        functions["numba"] = numba_add(parallel)
    if "tvm" in PEERS:
        import by_tvm

        functions["tvm"] = by_tvm.build(by_tvm.add(parallel))
    if "halide" in PEERS:
        import by_halide

        functions["halide"] = by_halide.add(parallel)
    for name, function in functions.items():
        arrays[2].fill(0)
        function(*arrays)
        harness.check(name, arrays[2], arrays[0] + arrays[1])
    return harness.race({name: partial(function, *arrays) for name, function in functions.items()})


def tvm_aligned(array):
    padded = np.resize(array, array.size + 64)
    return padded[-padded.ctypes.data % 64 // array.itemsize :][: array.size]


def parallel_call():
    """kscript would not use threads for so little work unless it is made to."""
    with forced_threads():
        return call(parallel=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kernels", action="store_true", help="time each benchmark kernel's first result instead")
    os.environ["KSCRIPT_CACHE_DIR"] = os.devnull
    print(harness.describe_machine(), end="\n\n")
    if parser.parse_args().kernels:
        from suite import CASES

        for name in CASES:
            print(
                f"{name:<24}{harness.format_time(float(fresh_process(ONE_KERNEL.format(name=name)))):>10}", flush=True
            )
        return
    table = harness.Table(PEERS, "Wait")
    table.add("fresh process to first result", first_result())
    table.add("call with three small numpy arrays", call(parallel=False))
    table.add("parallel call", parallel_call())
    table.add("build vector add", build_add())
    table.add("build a scheduled matmul", build_matmul())


if __name__ == "__main__":
    main()
