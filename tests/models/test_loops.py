"""The operators with loops of their own give onnxruntime's results."""

import numpy as np
import pytest

import kscript as ks
from models.networks import assert_matches, network, reference


@pytest.mark.parametrize(
    ("node", "gates", "units"),
    [
        ('y, h, c = LSTM <direction = "bidirectional", clip = 0.8, {}> (x, w, r, b, lengths, h0, h0, p)', 4, 40),
        ('y, h = GRU <direction = "reverse", activations = ["HardSigmoid", "Relu"], {}> (x, w, r, b, lengths)', 3, 7),
        ('y, h = GRU <linear_before_reset = 1, {}> (x, w, r, b, "", h0)', 3, 33),
        ("y, h = RNN <{}> (x, w, r)", 1, 5),
    ],
)
def test_recurrent_layers(node, gates, units, rng):
    sides = 1 + ("bidirectional" in node)
    shapes = {"w": (gates * units, 6), "r": (gates * units, units), "b": (2 * gates * units,), "h0": (3, units)}
    weights = {name: (sides, *shape) for name, shape in (shapes | {"p": (3 * units,)}).items()}
    weights = {name: rng.uniform(-0.4, 0.4, shape).astype(np.float32) for name, shape in weights.items()}
    outputs, body = node.partition(" = ")[0], node.format(f"hidden_size = {units}")
    model = network(f"(float[9, 3, 6] x, int32[3] lengths) => ({outputs}) {{ {body} }}", **weights)
    inputs = {"x": rng.standard_normal((9, 3, 6), np.float32), "lengths": np.array([9, 1, 4], np.int32)}
    assert_matches(ks.build(ks.from_onnx(model))(**inputs), reference(model, **inputs))


@pytest.mark.parametrize(("count", "largest"), [(7, 1), (50, 0)])
def test_top_k_keeps_ties_in_order(count, largest, rng):
    text = f"(int64[50, 3] x) => (values, places) {{ values, places = TopK <axis = 0, largest = {largest}> (x, k) }}"
    model, x = network(text, k=[count]), rng.integers(0, 12, (50, 3))
    assert_matches(ks.build(ks.from_onnx(model))(x), reference(model, x=x), 0)


def test_a_loop_ends_by_its_count_or_its_condition(rng):
    text = """(float[4] x, int64 most) => (last, all) {
        last, all = Loop(most, start, x) <body = step (int64 n, bool go, float[4] old) => (bool on, new, shown) {
            new = Add(old, x)
            shown = Neg(new)
            on = Less(n, three)
        }>
    }"""
    model, x = network(text, start=True, three=3), rng.standard_normal(4, np.float32)
    compiled = ks.build(ks.from_onnx(model))
    for most in map(np.array, (2, 100)):
        assert_matches(compiled(x, most), reference(model, x=x, most=most))
