"""Pretrained networks as ONNX files, which are downloaded or assembled once and kept in the user's cache folder.

Needs `pip install huggingface_hub safetensors`.
"""

import json
from itertools import count, takewhile
from pathlib import Path

import onnx
import platformdirs
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from safetensors.numpy import load_file


class _ResNet:
    """The layers of a ResNet, whose depth and kind of block follow from the names of its weights."""

    def __init__(self, weights):
        self.weights, self.nodes = weights, []
        x = self.node("Relu", self.normalized("image", "conv1", "bn1", stride=2))
        x = self.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage in range(1, 5):
            blocks = (f"layer{stage}.{n}" for n in count())
            for n, block in enumerate(takewhile(lambda block: f"{block}.conv1.weight" in weights, blocks)):
                x = self.block(x, block, stride=2 if stage > 1 and n == 0 else 1)
        features = self.node("Flatten", self.node("GlobalAveragePool", x))
        self.node("Gemm", features, "fc.weight", "fc.bias", name="logits", transB=1)

    def node(self, operator, *inputs, name=None, **attributes):
        name = name or f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def normalized(self, x, conv, norm, stride=1):
        reach = self.weights[f"{conv}.weight"].shape[-1] // 2
        x = self.node("Conv", x, f"{conv}.weight", name=conv, strides=[stride] * 2, pads=[reach] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return self.node("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    def block(self, x, name, stride):
        depth = 3 if f"{name}.conv3.weight" in self.weights else 2
        y = x
        for n in range(1, depth + 1):
            y = self.normalized(y, f"{name}.conv{n}", f"{name}.bn{n}", stride if n == depth - 1 else 1)
            y = self.node("Relu", y) if n < depth else y
        if f"{name}.downsample.0.weight" in self.weights:
            x = self.normalized(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return self.node("Relu", self.node("Add", y, x))


def resnet(depth):
    """The path of ResNet-18 or ResNet-50, which takes `image` and gives `logits`."""
    path = platformdirs.user_cache_path("kscript-examples", ensure_exists=True) / f"resnet{depth}.onnx"
    if not path.exists():
        stored = load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors"))
        weights = {name: array for name, array in stored.items() if array.dtype == "float32"}
        image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 3, 224, 224])
        logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", 1000])
        tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
        graph = helper.make_graph(_ResNet(weights).nodes, path.stem, [image], [logits], tensors)
        unfinished = path.with_suffix(".part")
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), unfinished)
        unfinished.replace(path)
    return path


def minilm():
    """The path of a sentence encoder with six layers."""
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def imagenet_labels():
    labels = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]
    return [labels[str(number)] for number in range(len(labels))]
