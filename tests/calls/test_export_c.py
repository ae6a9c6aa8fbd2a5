import platform
import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kscript as ks
from calls.kernels import M, N, add, gather, matmul, poison, whole_numbers


@ks.kernel
def softmax(x: ks.float32[M, N], out: ks.float32[M, N]):
    for i in range(M):
        top = -np.inf
        for j in range(N):
            top = max(top, x[i, j])
        total = 0.0
        for j in range(N):
            total += ks.exp(x[i, j] - top)
        for j in range(N):
            out[i, j] = ks.exp(x[i, j] - top) / total


@ks.kernel
def curves(x: ks.float32[N], gain: ks.float32, bias: ks.int8):
    out = np.empty(N, np.float64)
    halves = np.empty(N, np.float16)
    for i in range(N):
        out[i] = ks.tanh(x[i] * gain) + ks.sin(ks.float64(x[i])) + ks.log(abs(x[i])) + bias
        halves[i] = x[i]
    return out, halves, N


PROGRAM = """
#include <stdio.h>
#include "matmul.h"
#include "softmax.h"
#include "curves.h"

enum { M = 131, K = 67, N = 203 };
static float a[M * K], b[K * N], c[M * N], small[2 * 3], soft[M * N];
static double curve[M * K];
static uint16_t halves[M * K];
#define READ(x) (fread(x, sizeof x, 1, stdin) != 1)
#define WRITE(x) fwrite(x, sizeof x, 1, stdout)

int main(void) {
    int64_t count;
    kscript_num_threads = 3;
    if (READ(a) || READ(b)) return 1;
    if (ks_matmul(a, b, c, M, K, N) || ks_matmul(a, b, small, 2, 4, 3) || ks_softmax(c, soft, M, N)) return 2;
    if (ks_curves(a, 0.5f, -3, curve, halves, &count, M * K) || count != M * K) return 3;
    WRITE(c), WRITE(small), WRITE(soft), WRITE(curve), WRITE(halves);
    return 0;
}
"""

QEMU_ARM = ["qemu-aarch64", "-cpu", "cortex-a53"]
is_x86 = platform.machine() == "x86_64"


def run_c(folder, source, compiler="cc", runner=(), given=b""):
    if not all(map(shutil.which, (compiler, *runner[:1]))):
        pytest.skip(f"needs {' and '.join((compiler, *runner[:1]))}")
    (folder / "main.c").write_text(source)
    flags = ["-Wall", "-Werror", "-Wl,--fatal-warnings", "-pthread", "-lm", *["-static"] * bool(runner)]
    subprocess.run([compiler, "main.c", *folder.glob("*.o"), "-o", "main", *flags], cwd=folder, check=True)
    return subprocess.run(
        [*runner, folder / "main"], input=given, stdout=subprocess.PIPE, check=True, timeout=60
    ).stdout


@pytest.mark.parametrize(
    ("target", "compiler", "runner"),
    [
        pytest.param({}, "cc", [], id="host"),
        pytest.param({"triple": "aarch64-linux-gnu"}, "aarch64-linux-gnu-gcc", QEMU_ARM, id="aarch64"),
        pytest.param({"cpu": "x86-64"}, "x86_64-linux-gnu-gcc", ["qemu-x86_64", "-cpu", "qemu64"], id="baseline"),
    ],
)
def test_a_c_program_agrees_with_numpy(tmp_path, rng, target, compiler, runner):
    for kernel in (matmul, softmax, curves):
        ks.build(kernel, ks.Target("cpu", **target)).export_c(tmp_path)
    a, b = rng.normal(size=(131, 67)).astype(np.float32), rng.normal(size=(67, 203)).astype(np.float32)
    fields = [("c", "f4", (131, 203)), ("small", "f4", (2, 3)), ("soft", "f4", (131, 203))]
    fields += [("curve", "f8", a.shape), ("halves", "f2", a.shape)]
    (found,) = np.frombuffer(run_c(tmp_path, PROGRAM, compiler, runner, a.tobytes() + b.tobytes()), fields)

    assert_allclose(found["c"], a @ b, atol=1e-4)
    assert_allclose(found["small"], a.flat[:8].reshape(2, 4) @ b.flat[:12].reshape(4, 3), atol=1e-5)
    weights = np.exp(found["c"] - found["c"].max(1, keepdims=True))
    assert_allclose(found["soft"], weights / weights.sum(1, keepdims=True), rtol=1e-5, atol=1e-30)
    assert_allclose(found["curve"], np.tanh(a / 2) + np.sin(a.astype(float)) + np.log(abs(a)) - 3, atol=5e-6)
    assert_array_equal(found["halves"], a.astype(np.float16))


def test_a_c_program_gets_statuses(tmp_path):
    for kernel in (add, gather):
        ks.build(kernel).export_c(tmp_path / "new folder")
    source = """
        #include <stdio.h>
        #include "add.h"
        #include "gather.h"

        int main(void) {
            float x[3] = {1, 2, 3}, y[3];
            int64_t index[2] = {0, 3};
            puts(ks_add_error(ks_add(x, x, x, 3)));
            puts(ks_add_error(ks_add(NULL, NULL, NULL, 0)));
            puts(ks_add_error(ks_add(x, x, x + 1, 2)));
            puts(ks_add_error(ks_add(x, NULL, y, 3)));
            puts(ks_add_error(ks_add(x, x, y, -1)));
            puts(ks_gather_error(ks_gather(x, index, y, 3, 2)));
            printf("%g %g %g", x[0], x[1], x[2]);
        }
    """
    lines = run_c(tmp_path / "new folder", source).decode().splitlines()
    expected = ["no error", "no error", "a and c overlap", "b is a null", "N is negative", "x[index[i]]", "2 4 6"]
    assert all(part in line for part, line in zip(expected, lines, strict=True)), lines


def test_names_stay_names_in_c(tmp_path):
    text = """
        def größe(double: ks.float64[:], int: bool, 長さ: float, int64_t: int, I: ks.uint8):
            assert int64_t > 0, '*/ "%s{0}" \\\\'
            double[0] = 長さ + int64_t + I if int else 0.0
    """
    _, header = ks.build(ks.parse(text)).export_c(tmp_path)
    name = f"ks_{header.stem}"
    source = f"""
        #include <complex.h>
        #include <stdio.h>
        #include "{header.name}"
        int main(void) {{
            double x;
            {name}(&x, true, 0.5, 2, 200, 1);
            printf("%g %s", x, {name}_error({name}(&x, true, 0.5, 0, 0, 1)));
        }}
    """
    printed = run_c(tmp_path, source).decode()
    assert printed.startswith("202.5 ")
    assert '*/ "%s{0}" \\' in printed


@pytest.mark.parametrize(("cpu", "register"), [("skylake-avx512", "zmm"), ("x86-64-v3", "ymm"), ("neoverse-n1", ".4s")])
def test_each_machine_gets_its_vectors(cpu, register):
    assert register in ks.build(add, ks.Target(cpu=cpu)).source("asm")


def test_code_for_another_machine_is_not_called():
    x = whole_numbers(4)
    with pytest.raises(ks.DeviceError, match="another machine"):
        ks.build(add, ks.Target(arch="aarch64" if is_x86 else "x86_64"))(x, x, poison(4))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kind": "tpu"}, "unknown target 'tpu'"),
        ({"triple": "armv7-linux-gnueabihf"}, "x86_64 and aarch64"),
        ({"triple": 'x86_64-linux"\n'}, "x86_64 and aarch64"),
        ({"triple": "x86_64-linux-gnu", "cpu": "i386"}, "unknown CPU 'i386'.* haswell"),
        ({"triple": "aarch64-linux-gnu", "cpu": "x86-64-v3"}, "unknown CPU .* cortex-a72"),
        ({"features": "avx2"}, r"\+avx2"),
    ],
)
def test_an_unknown_machine_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        ks.Target(**fields)
