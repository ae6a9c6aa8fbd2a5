"""Whole networks give onnxruntime's results, and the passes do to them what they should."""

import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kscript as ks
from kscript.driver import workers
from models import random_networks
from models.networks import assert_matches, classifier, network, reference


def run_both(model, rng, target="cpu"):
    compiled = ks.build(ks.from_onnx(model), target)
    inputs = {port.name: rng.standard_normal(port.shape, np.float32) for port in compiled.inputs}
    assert_matches(compiled(**inputs), reference(model, **inputs))
    return compiled


def operations(model, target=None):
    return Counter(node.name for node in ks.from_onnx(model).optimize(target).operations)


@pytest.mark.parametrize(
    ("shape", "weights", "attributes", "is_winograd"),
    [
        ("1, 64, 13, 18", (64, 64, 3, 3), "pads = [1, 0, 1, 2]", True),
        ("1, 32, 33, 78", (52, 32, 3, 3), "pads = [1, 1, 1, 1]", True),
        ("2, 72, 6, 5", (104, 72, 3, 3), "pads = [1, 1, 1, 1]", True),
        (
            "2, 3, 21, 17",
            (50, 3, 5, 3),
            'auto_pad = "", strides = [2, 1], dilations = [1, 2], pads = [2, 1, 0, 3]',
            False,
        ),
        ("1, 24, 15, 15", (24, 1, 3, 3), "group = 24, strides = [2, 2], pads = [1, 1, 1, 1]", False),
        ("1, 24, 9, 9", (60, 8, 3, 3), 'group = 3, auto_pad = "SAME_LOWER"', False),
        ("1, 40, 11, 11", (128, 40, 1, 1), "group = 1", False),
        ("3, 700, 7", (520, 700, 1), "group = 1", False),
    ],
)
def test_convolutions(shape, weights, attributes, is_winograd, rng):
    text = f"(float[{shape}] x) => (y) {{ c = Conv <{attributes}> (x, w, b)  y = Relu(c) }}"
    model = network(text, w=weights, b=weights[:1])
    assert any("winograd" in name for name in operations(model, "cpu")) == is_winograd
    run_both(model, rng)


@pytest.mark.parametrize("seed", range(6))
def test_random_networks(seed):
    random_networks.check(seed)


def residual_block():
    text = """(float[1, 8, 9, 9] x) => (y) {
        padded = Pad(x, widths)
        first = Conv(padded, w)
        normal = BatchNormalization(first, scale, shift, mean, variance)
        shortcut = Conv(x, v, bias)
        joined = Add(normal, shortcut)
        positive = Relu(joined)
        pooled = MaxPool <kernel_shape = [2, 2]> (positive)
        y = Conv(pooled, u)
    }"""
    vectors = dict.fromkeys(("scale", "shift", "mean", "variance", "bias"), (16,))
    return network(text, widths=[0, 0, 1, 1] * 2, w=(16, 8, 3, 3), v=(16, 8, 1, 1), u=(4, 16, 1, 1), **vectors)


def test_norm_padding_and_biases_fold_and_layouts_carry_between_layers(rng):
    assert operations(residual_block()) == {"conv": 3, "add": 2, "maximum": 1, "pool": 1}
    assert operations(residual_block(), "cpu")["transpose"] == 2
    run_both(residual_block(), rng)


def test_weights_that_outgrow_the_cache_are_fetched_ahead():
    model = network("(float[16, 512] x) => (y) { y = MatMul(x, w) }", w=(512, 1024))
    assert "ks.prefetch(" in ks.lower(ks.from_onnx(model))


def test_shuffled_channels_stay_last(rng):
    text = """(float[1, 12, 5, 4] x) => (y) {
        first = Conv(x, w)
        groups = Reshape(first, split)
        turned = Transpose <perm = [0, 2, 1, 3, 4]> (groups)
        shuffled = Reshape(turned, joined)
        y = Conv(shuffled, w)
    }"""
    model = network(text, w=(12, 12, 1, 1), split=[1, 3, 4, 5, 4], joined=[1, 12, 5, 4])
    assert operations(model, "cpu")["transpose"] == 3
    run_both(model, rng)


def test_a_convolution_that_is_read_twice_keeps_its_weights(rng):
    text = "(float[1, 4, 5, 5] x) => (y, z) { y = Conv(x, w)  z = BatchNormalization(y, a, b, c, d) }"
    run_both(network(text, w=(6, 4, 1, 1), **dict.fromkeys("abcd", (6,))), rng)


def test_equal_layers_share_a_kernel_and_the_arena_is_reused(rng):
    layers = " ".join(f"p{n} = MatMul(x{n}, w{n})  x{n + 1} = Tanh(p{n})" for n in range(6))
    model = network(f"(float[100, 64] x0) => (x6) {{ {layers} }}", **{f"w{n}": (64, 64) for n in range(6)})
    (plan,) = run_both(model, rng).plans
    assert (len(plan.launches), len(plan.kernels), plan.arena_bytes) == (6, 1, 2 * 100 * 64 * 4)


def test_a_bias_joins_a_product_whose_panels_are_padded(rng):
    text = "(float[9, 70] x) => (z) { p = MatMul(x, w)  s = Add(p, b)  y = Relu(s)  z = MatMul(y, v) }"
    (plan,) = run_both(network(text, w=(70, 125), b=(125,), v=(125, 3)), rng).plans
    assert len(plan.launches) == 2


def test_workers_compile_many_kernels_and_the_caller_does_if_they_fail(rng, monkeypatch):
    def chain(rows):
        return network(f"(float[{rows}, 3] x) => (z) {{ y = Softsign(x)  z = MatMul(y, w) }}", w=(3, 5))

    monkeypatch.setattr(workers, "_KERNELS_PER_WORKER", 1)
    monkeypatch.setattr(workers, "get_num_threads", lambda: 2)
    with monkeypatch.context() as patch:
        patch.delattr(ks.Compiled, "generate")
        run_both(chain(2), rng)
    monkeypatch.setattr("sys.executable", shutil.which("false"))
    run_both(chain(3), rng)


def test_opset_7_with_its_attributes_and_a_norm_before_each_convolution(rng):
    text = """(float[1, 16, 6, 6] x) => (y) {
        stem = Conv(x, w)
        normal = BatchNormalization <spatial = 1, momentum = 0.9> (stem, a, b, c, d)
        clipped = Clip <min = 0.0, max = 6.0> (normal)
        branch = Conv(clipped, w)
        joined = Add(branch, stem)
        larger = Upsample <scales = [1.0, 1.0, 2.0, 1.5], mode = "linear"> (joined)
        padded = Pad <pads = [0, 0, 1, -1, 0, 0, 2, 1], value = 0.5> (larger)
        cut = Slice <starts = [1], ends = [-2], axes = [2]> (padded)
        left, right = Split <axis = 1, split = [5, 11]> (cut)
        kept = Dropout <ratio = 0.5> (right)
        summed = ReduceSum <axes = [3], keepdims = 0> (kept)
        y = Softmax(summed)
    }"""
    run_both(network(text, 7, w=(16, 16, 1, 1), **dict.fromkeys("abcd", (16,))), rng)


def test_attention_matches(rng):
    text = """(float[2, 3, 10, 16] q, float[2, 3, 14, 16] k, float[2, 3, 14, 16] v) => (y) {
        turned = Transpose <perm = [0, 1, 3, 2]> (k)
        scores = MatMul(q, turned)
        weights = Softmax(scores)
        mixed = MatMul(weights, v)
        y = LayerNormalization(mixed, scale)
    }"""
    run_both(network(text, scale=(16,)), rng)


def test_a_network_runs_on_the_simulated_gpu(rng):
    run_both(residual_block(), rng, "cuda-sim")


def test_each_batch_size_is_compiled_once_and_threads_share_the_model(rng):
    model = ks.build(ks.from_onnx(classifier()))
    images = [rng.standard_normal((batch, 3, 8, 8), np.float32)[..., ::-1] for batch in (1, 3) * 20]
    expected = [model(image) for image in images]
    assert len(model.plans) == 2
    assert_matches(expected[1], reference(classifier(), image=images[1].copy()))
    with ThreadPoolExecutor(4) as threads:
        assert all(map(np.array_equal, threads.map(model, images), expected))


def test_a_shape_may_depend_on_the_values_of_an_input():
    model = ks.build(ks.from_onnx(network("(float[6] x, int64[2] shape) => (y) { y = Reshape(x, shape) }")))
    x = np.arange(6, dtype=np.float32)
    for shape in ([2, 3], [3, -1], [2, 3]):
        np.testing.assert_array_equal(model(x, np.array(shape)), x.reshape(shape), strict=True)
    assert len(model.plans) == 2


def test_a_bad_index_names_its_layer_and_the_model_works_afterwards():
    table = np.arange(8, dtype=np.float32).reshape(4, 2)
    model = ks.build(ks.from_onnx(network("(int64[2] ids) => (rows) { rows = Gather(table, ids) }", table=table)))
    with pytest.raises(IndexError, match="layer rows"):
        model(np.array([1, 4]))
    np.testing.assert_array_equal(model(np.array([1, -1])), table[[1, -1]])


@pytest.mark.parametrize(
    ("image", "error", "message"),
    [
        (np.zeros((1, 3, 8, 8)), TypeError, "image.*float32.*float64"),
        (np.zeros((1, 8, 8, 3), np.float32), ValueError, r"image: float32\[batch, 3, 8, 8\].*\(1, 8, 8, 3\)"),
    ],
)
def test_a_wrong_input_is_named(image, error, message):
    with pytest.raises(error, match=message):
        ks.build(ks.from_onnx(classifier()))(image)
