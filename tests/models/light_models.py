"""Compares the onnx package's nine light models, given random weights, with onnxruntime.

PYTHONPATH=tests python -m models.light_models [NAME...]
"""

import sys
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import kscript as ks
from models.networks import assert_matches, random_weights, reference

FOLDER = Path(onnx.__file__).parent / "backend/test/data/light"


def with_random_weights(name):
    """The files make their weights with ConstantOfShape. A last softmax would hide errors, so it is dropped."""
    model, rng = onnx.load(FOLDER / f"light_{name}.onnx"), np.random.default_rng(0)
    graph = model.graph
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        weights = random_weights(rng, tuple(shapes[node.input[0]]))
        graph.initializer.append(numpy_helper.from_array(weights, node.output[0]))
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":
        graph.output[0].CopyFrom(helper.make_tensor_value_info(graph.node.pop().input[0], onnx.TensorProto.FLOAT, None))
    model.ir_version = max(model.ir_version, 4)  # from which initializers need not be inputs
    return model


def check(name):
    model = with_random_weights(name)
    compiled = ks.build(ks.from_onnx(model))
    (port,) = compiled.inputs
    image = np.random.default_rng(0).standard_normal(port.shape, np.float32)
    assert_matches(compiled(image), reference(model, **{port.name: image}))


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(path.stem.removeprefix("light_") for path in FOLDER.glob("*.onnx")):
        start = time.process_time()
        check(name)
        print(f"{name} matches ({time.process_time() - start:.0f} s)", flush=True)
