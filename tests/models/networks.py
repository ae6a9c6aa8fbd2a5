"""Small networks in ONNX's text form, and onnxruntime as their reference."""

import os

import numpy as np
import onnx
from onnx import numpy_helper

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime


def random_weights(rng, shape):
    """Scaled so that values keep their size from layer to layer. Vectors are positive, as variances must be."""
    if len(shape) < 2:
        return rng.uniform(0.5, 1, shape).astype(np.float32)
    return rng.standard_normal(shape, np.float32) * np.float32(np.prod(shape[1:]) ** -0.5)


def network(text, opset=17, **weights):
    """A weight is an array, or the shape of a random one."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}, "custom": 1]> net {text}')
    rng = np.random.default_rng(1)
    for name, value in weights.items():
        array = random_weights(rng, value) if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def classifier():
    return network(
        """(float[batch, 3, 8, 8] image) => (float[batch, 5] scores) {
            convolved = Conv <pads = [1, 1, 1, 1]> (image, w)
            positive = Relu(convolved)
            pooled = ReduceMean <axes = [2, 3], keepdims = 0> (positive)
            scores = MatMul(pooled, v)
        }""",
        w=(48, 3, 3, 3),
        v=(48, 5),
    )


def reference(model, **inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def assert_matches(found, expected, tolerance=1e-4):
    """`tolerance` is a share of each output's largest value."""
    for mine, theirs in zip(found if isinstance(found, tuple) else [found], expected, strict=True):
        np.testing.assert_allclose(mine, theirs, 0, tolerance * abs(theirs).max(), strict=True)
