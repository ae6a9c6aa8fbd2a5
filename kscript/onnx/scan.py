"""ONNX's Scan, unrolled."""

from collections.abc import Callable, Sequence

import numpy as np

from kscript.onnx.operators import UnsupportedError, Value, on_axis

_MOST_STEPS = 256


def scan(
    body: Callable[[Sequence[Value]], Sequence[Value]],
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
