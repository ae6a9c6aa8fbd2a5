"""ONNX's Scan and Loop, unrolled."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from kscript.graph.tracing.shapes import on_axis
from kscript.onnx.operators import UnsupportedError, Value, fixed

_Body: TypeAlias = Callable[[Sequence[Value]], Sequence[Value]]

_MOST_STEPS = 256


def scan(
    body: _Body,
    inputs: Sequence[Value],
    *,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    """`body` takes the states and a slice of each sequence, and gives the new states and a slice of each result."""
    states, sequences, zeros = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:], (0,) * num_scan_inputs
    walks = list(zip(sequences, scan_input_axes or zeros, scan_input_directions or zeros, strict=True))
    count, *others = {x.shape[axis] for x, axis, _ in walks}
    if others:
        raise ValueError("its sequences differ in length")
    if not 0 < count <= _MOST_STEPS:
        raise UnsupportedError(f"a scan may have 1 to {_MOST_STEPS} steps, but this one has {count}")
    steps = []
    for step in range(count):
        made = body([*states, *(on_axis(x, axis, ~step if backward else step) for x, axis, backward in walks)])
        states = made[: len(states)]
        steps.append(made[len(states) :])
    zeros = (0,) * len(steps[0])
    results = zip(zip(*steps, strict=True), scan_output_axes or zeros, scan_output_directions or zeros, strict=True)
    return [*states, *(np.stack(parts[::-1] if backward else parts, axis) for parts, axis, backward in results)]


def loop(body: _Body, inputs: Sequence[Value], *, outputs: int) -> list[Value]:
    """`body` is like a scan's, but first takes the step's number and the condition, and gives the condition."""
    most, condition, *states = inputs
    steps: list[Sequence[Value]] = []
    goes_on = np.True_ if condition is None else condition
    while (most is None or len(steps) < fixed(most)) and (condition is None or fixed(goes_on)):
        if len(steps) == _MOST_STEPS:
            raise UnsupportedError(f"a loop may have up to {_MOST_STEPS} steps")
        goes_on, *made = body([np.array(len(steps), np.int64), goes_on, *states])
        states = made[: len(states)]
        steps.append(made[len(states) :])
    if not steps and outputs > len(states):
        raise UnsupportedError("a loop that collects results must have a step")
    return [*states, *map(np.stack, zip(*steps, strict=True))]
