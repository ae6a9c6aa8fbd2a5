"""The simulator's tensor-core layouts, on PTX from Triton: a wrong layout would give a wrong product."""

import re

import ml_dtypes
import numpy as np
import pytest

from cuda.ptx_tools import simulate
from kscript_cuda.simulator.hopper import tensor_map
from kscript_cuda.simulator.run import SimulationError

triton = pytest.importorskip("triton")
tl = triton.language

SIZE, DEPTH = 64, 256
TYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}


@triton.jit
def matmul(a, b, c, depth, TRANSPOSED: tl.constexpr):
    rows, columns, steps = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :], tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, depth, 64):
        k = start + steps
        right = tl.load(b + columns * depth + k[:, None] if TRANSPOSED else b + k[:, None] * 64 + columns)
        total += tl.dot(tl.load(a + rows * depth + k[None, :]), right)
    tl.store(c + rows * 64 + columns, total)


@triton.jit
def matmul_by_tensor_maps(a, b, c, depth):
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, depth, 64):
        total += tl.dot(a.load([0, start]), b.load([start, 0]))
    tl.store(c + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :], total)


def compile_for(arch, function, operand, **constants):
    signature = {"a": operand, "b": operand, "c": "*fp32", "depth": "i32", **dict.fromkeys(constants, "constexpr")}
    aligned = {(n,): [["tt.divisibility", 16]] for n in range(0 if operand[0] == "*" else 2, 4)}
    source = triton.compiler.ASTSource(function, signature, constants, aligned)
    target = triton.backends.compiler.GPUTarget("cuda", arch, 32)
    compiled = triton.compile(source, target, {"enable_fp_fusion": True})
    return compiled.asm["ptx"], compiled.metadata.shared


def operands(type):
    random = np.random.default_rng(0)
    return [random.integers(-8, 8, shape).astype(TYPES[type]) for shape in ((SIZE, DEPTH), (DEPTH, SIZE))]


def run(ptx, shared_bytes, a, b):
    c, scratch = np.zeros((SIZE, SIZE), np.float32), np.uint64(0)
    simulate(ptx, "matmul", 1, 128, a, b, c, np.int32(DEPTH), scratch, scratch, shared_bytes=shared_bytes)
    return c


@pytest.mark.parametrize(
    ("arch", "type", "transposed", "instruction"),
    [
        (80, "fp16", False, "mma.sync"),
        (80, "bf16", True, "mma.sync"),
        (90, "bf16", False, "wgmma"),
        (90, "fp16", True, "wgmma"),
    ],
)
def test_products(arch, type, transposed, instruction):
    ptx, shared_bytes = compile_for(arch, matmul, f"*{type}", TRANSPOSED=transposed)
    a, b = operands(type)
    assert instruction in ptx and "cp.async" in ptx
    np.testing.assert_array_equal(
        run(ptx, shared_bytes, a, b.T.copy() if transposed else b), a.astype("f4") @ b.astype("f4")
    )


def test_attention_which_keeps_a_factor_in_registers():
    from by_triton import attention

    signature = dict.fromkeys(("q", "k", "v", "out"), "*bf16") | {"length": "i32", "DEPTH": "constexpr"}
    aligned = {(n,): [["tt.divisibility", 16]] for n in range(5)}
    source = triton.compiler.ASTSource(attention, signature, {"DEPTH": 64}, aligned)
    compiled = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32), {"num_warps": 8})
    q, k, v, out = (each.copy() for each in np.random.default_rng(0).standard_normal((4, 256, 64)).astype("bfloat16"))
    arguments = q, k, v, out, np.int32(256), np.uint64(0), np.uint64(0)
    simulate(compiled.asm["ptx"], "attention", 2, 256, *arguments, shared_bytes=compiled.metadata.shared)
    weights = np.exp(q.astype("f8") @ k.astype("f8").T / 8)
    np.testing.assert_allclose(out.astype("f8"), weights / weights.sum(1)[:, None] @ v.astype("f8"), atol=0.01)


def test_a_missing_wait_for_a_copy_is_a_race():
    ptx, shared_bytes = compile_for(80, matmul, "*fp16", TRANSPOSED=False)
    with pytest.raises(SimulationError, match="asynchronous copy is still writing"):
        run(re.sub(r"cp\.async\.wait_group\s+\d+", "cp.async.wait_group 9", ptx), shared_bytes, *operands("fp16"))


def test_tensor_copies():
    ptx, shared_bytes = compile_for(90, matmul_by_tensor_maps, "tensordesc<fp16[64, 64]>")
    (a, b), c = operands("fp16"), np.zeros((SIZE, SIZE), np.float32)
    assert "cp.async.bulk.tensor" in ptx

    def described(matrix):
        def encode(address_of):
            return tensor_map(address_of(matrix), 2, matrix.shape, matrix.strides, (64, 64))

        return encode, *map(np.int32, matrix.shape), np.int64(matrix.shape[1]), np.int64(1)

    # Triton's two scratch pointers are never used, so they can keep the matrices allocated.
    arguments = *described(a), *described(b), c, np.int32(DEPTH), a, b
    simulate(ptx, "matmul_by_tensor_maps", 1, 128, *arguments, shared_bytes=shared_bytes)
    np.testing.assert_array_equal(c, a.astype("f4") @ b.astype("f4"))
