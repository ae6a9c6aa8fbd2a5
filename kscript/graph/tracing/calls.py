"""Calls of a `@ks.kernel` from traced code."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kscript.driver.kernel import Kernel
from kscript.graph.nodes import KernelCall, Node, constant
from kscript.graph.steps import bind_shapes
from kscript.graph.tracing.numbers import Number, as_dim
from kscript.graph.tracing.trace import current, refusal
from kscript.graph.tracing.tracer import Traced, Tracer, lift
from kscript.ir.evaluate import evaluate
from kscript.ir.nodes import Buffer, Function, Var
from kscript.ir.traverse import variables
from kscript.ops.sizes import Dim
from kscript.runtime.arguments import scalar
from kscript.runtime.interface import Interface, Parameter


def _argument(interface: Interface, parameter: Parameter, value: Any) -> Node:
    subject = f"{interface.name}: {parameter.name}"
    if parameter.rank is None:
        if not isinstance(value, Traced):
            return constant(scalar(interface.name, parameter, value))
        if lift(value).ndim or (value.node.dtype.is_float and not parameter.dtype.is_float):
            raise TypeError(f"{subject} must be a {parameter.dtype} number, but got {value.node.type}")
        if isinstance(value, Number) and not parameter.dtype.is_float and parameter.dtype.bits < 64:
            return constant(scalar(interface.name, parameter, as_dim(value)))
        return lift(value).astype(parameter.dtype.numpy, copy=False).node
    if parameter.written and not isinstance(value, Tracer):
        hint = "Make it in this function, with np.empty or np.empty_like."
        raise refusal(f"{subject} is written with traced values, but is an array that is not traced", hint)
    node = lift(value).node
    if node.dtype is not parameter.dtype:
        raise TypeError(f"{subject} must be a {parameter.dtype} array, but got {node.dtype}")
    if node.ndim != parameter.rank:
        raise ValueError(f"{subject} must have rank {parameter.rank}, but got rank {node.ndim}")
    return node


def _shaping_scalars(function: Function, values: Sequence[Any]) -> dict[Var, Dim]:
    needed = variables(*(size for buffer in function.arguments for size in buffer.shape))
    given = zip((param.value for param in function.params), values, strict=True)
    return {var: as_dim(value) for var, value in given if isinstance(var, Var) and var in needed}


def call_kernel(kernel: Kernel, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    function, interface = kernel.function, kernel.interface
    values = interface.bind(args, options)
    for first, second in interface.conflicts():
        if isinstance(values[first], Tracer) and values[first].shares_memory(values[second]):
            names = " and ".join(interface.parameters[at].name for at in (first, second))
            raise refusal(f"{function.name}: {names} are parts of one array, and one is written", "Pass a .copy().")
    inputs = tuple(_argument(interface, *pair) for pair in zip(interface.parameters, values, strict=True))
    sizes = bind_shapes(function, [node.shape for node in inputs], _shaping_scalars(function, values))

    def made(position: int, buffer: Buffer) -> KernelCall:
        shape = tuple(evaluate(size, sizes) for size in buffer.shape)
        current().nodes.append(node := KernelCall(shape, buffer.dtype, inputs, function.name, kernel, position))
        return node

    for position, (param, parameter) in enumerate(zip(function.params, interface.parameters, strict=True)):
        if parameter.written and isinstance(param.value, Buffer):
            values[position].write(made(position, param.value))
    results = [
        (Number if result.weak and result.buffer.dtype.numpy != np.bool_ else Tracer)(made(position, result.buffer))
        for position, result in enumerate(function.results, len(inputs))
    ]
    return tuple(results) if function.returns_tuple else results[0] if results else None
