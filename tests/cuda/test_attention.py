"""Attention in its usual spellings becomes one launch on tensor cores, and keeps the meaning of its loops."""

import numpy as np
import pytest

import kscript as ks

SIZES = dict(zip("MND", ks.sizes("M N D"), strict=True))

MASKED_AND_GROUPED = """
def attention(Q: ks.bfloat16[N, 4, 40], K: ks.bfloat16[M, 2, 40], V: ks.bfloat16[M, 2, 72], keep: ks.bool_[N, M],
              out: ks.float32[N, 4, 72], log_total: ks.float32[4, N]):
    scale = 1 / np.sqrt(ks.float32(16))
    for h, i in ks.grid(4, N):
        scores = np.empty(M, np.float32)
        top = -np.inf
        for j in range(M):
            acc = ks.float32(0)
            for d in range(40):
                acc += K[j, h // 2, d] * Q[i, h, d]
            scores[j] = acc * scale if keep[i, j] else -np.inf
            top = max(top, scores[j])
        total = 0.0
        for j in range(M):
            scores[j] = ks.exp(scores[j] - top)
            total += scores[j]
        for d in range(72):
            out[i, h, d] = 0.0
        for j, d in ks.grid(M, 72):
            out[i, h, d] += ks.bfloat16(scores[j]) * V[j, h // 2, d]
        for d in range(72):
            out[i, h, d] /= total
        log_total[h, i] = top + ks.log(total)
"""
CAUSAL = """
def attention(Q: ks.float16[N, D], K: ks.float16[N, D], V: ks.float16[N, D], out: ks.float32[N, D]):
    for i in range(N):
        scores = np.empty(N, np.float32)
        top = -np.inf
        for j in range(i + 1):
            acc = 0.0
            for d in range(D):
                acc += ks.float32(Q[i, d]) * ks.float32(K[j, d])
            scores[j] = acc / 4
            top = max(top, scores[j])
        total = 0.0
        for j in range(i + 1):
            total += ks.exp(scores[j] - top)
        for d in range(D):
            mixed = 0.0
            for j in range(i + 1):
                mixed += ks.exp(scores[j] - top) / total * V[j, d]
            out[i, d] = mixed
"""


@pytest.fixture(params=["sm_80", "sm_90a"])
def machine(request, target):
    machine = ks.Target(target, arch=request.param)
    return machine if machine.runs_here else pytest.skip(f"this GPU cannot run code for {request.param}")


def softmax(q, k, keep):
    scores = np.where(keep, q.astype("f8") @ k.astype("f8").mT / 4, -np.inf)
    with np.errstate(all="ignore"):
        weights = np.exp(scores - (top := scores.max(-1, keepdims=True)))
        return weights / weights.sum(-1, keepdims=True), top[..., 0] + np.log(weights.sum(-1))


def test_masks_grouped_heads_and_a_second_result(machine, rng):
    q, k, v = (rng.integers(-2, 3, shape).astype("bfloat16") for shape in ((20, 4, 40), (150, 2, 40), (150, 2, 72)))
    keep = rng.random((20, 150)) < 0.7
    keep[3, :130] = False
    out, log_total = np.empty((20, 4, 72), np.float32), np.empty((4, 20), np.float32)
    built = ks.build(kernel := ks.parse(MASKED_AND_GROUPED, SIZES), machine)
    assert 'tensorize("attention")' in ks.auto_schedule(kernel, machine).script()
    built(q, k, v, keep, out, log_total)
    q, k, v = (each.repeat(4 // each.shape[1], 1).swapaxes(0, 1) for each in (q, k, v))
    weights, expected = softmax(q, k, keep)
    np.testing.assert_allclose(out.swapaxes(0, 1), weights @ v.astype("f8"), atol=2**-8)
    np.testing.assert_allclose(log_total, expected, rtol=1e-5)


def test_weights_keep_their_precision_and_an_infinity_stays_behind_the_mask(machine, rng):
    sch = ks.Schedule(ks.parse(CAUSAL, SIZES).specialize(D=16))
    sch.tensorize("i", "attention")
    built = ks.build(ks.parse(sch.script()), machine)
    (q, k, v), out = rng.standard_normal((3, 140, 16)).astype(np.float16), np.empty((140, 16), np.float32)
    expected = softmax(q, k, np.tri(140))[0] @ v.astype("f8")
    built(q, k, v, out)
    np.testing.assert_allclose(out, expected, atol=2e-6)
    v[5, 3] = expected[5:, 3] = np.inf
    built(q[:8], k[:8], v[:8], out[:8])
    np.testing.assert_allclose(out[:8], expected[:8], atol=2e-6)


def test_vectors_longer_than_the_tiles_are_still_right(rng):
    sch = ks.Schedule(ks.parse(CAUSAL, SIZES))
    sch.tensorize("i", "attention")
    (q, k, v), out = rng.standard_normal((3, 3, 131)).astype(np.float16), np.empty((3, 131), np.float32)
    sch.build("cuda-sim")(q, k, v, out)
    np.testing.assert_allclose(out, softmax(q, k, np.tri(3))[0] @ v.astype("f8"), atol=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("total += ks.exp(scores[j] - top)", "total += ks.exp(scores[j])", "its weights are no softmax"),
        ("/ total * V", "* total * V", "its weights are no softmax"),
        ("range(i + 1):\n            total", "range(i):\n            total", "not read over the range"),
        ("V[j, d]", "V[i, d]", "its rows share no keys"),
        ("out[i, d] =", "out[0, d] =", "one result for each row"),
        ("out[i, d] =", "out[i, d] +=", "not read over the range"),
        ("V: ks.float16", "V: ks.float32", "not 16-bit floats"),
    ],
)
def test_what_only_looks_like_attention_is_refused(old, new, reason):
    assert old in CAUSAL
    sch = ks.Schedule(ks.parse(CAUSAL.replace(old, new), SIZES))
    sch.tensorize("i", "attention")
    with pytest.raises(ks.ScheduleError, match=reason):
        sch.build("cuda-sim")
