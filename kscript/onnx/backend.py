"""The standard `onnx.backend` interface. Its devices are "CPU" and "CUDA"; the option `target` names any other."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, defs, helper
from onnx.backend import base

from kscript.errors import DeviceError
from kscript.graph.model import Model
from kscript.onnx import from_onnx
from kscript.onnx.operators import UnsupportedError
from kscript.runtime.device import device_named


class Prepared(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """`inputs` is a sequence, a dict by name or a lone array. The outputs can be had by position or by name."""
        if isinstance(inputs, Mapping):
            made = self.model(**inputs)
        else:
            made = self.model(*inputs) if isinstance(inputs, (list, tuple)) else self.model(inputs)
        outputs: tuple[Any, ...] = base.namedtupledict("Outputs", self.model.outputs)(
            *(made if isinstance(made, tuple) else [made])
        )
        return outputs


def _kind(device: str) -> str:
    return device.partition(":")[0].lower()


class Backend(base.Backend):
    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **options: Any) -> bool:
        try:
            from_onnx(model)
        except UnsupportedError:
            return False
        return True

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **options: Any) -> Prepared:
        return Prepared(from_onnx(model).build(options.get("target", _kind(device))))

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        names: Sequence[str] = list(filter(None, node.input))
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        arrays = {name: np.asarray(value) for name, value in given.items()}
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        graph = helper.make_graph(
            [node], node.op_type, ports, [helper.make_empty_tensor_value_info(x) for x in node.output if x]
        )
        opset = helper.make_opsetid("", options.get("opset_version", defs.onnx_opset_version()))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device, **options).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            device_named(_kind(device))
        except (DeviceError, ValueError):
            return False
        return True


is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
