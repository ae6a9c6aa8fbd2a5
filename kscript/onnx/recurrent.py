"""ONNX's RNN, LSTM and GRU: one product over the whole input, and then a kernel with a loop over time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import kscript as ks
from kscript.graph.tracing import lift
from kscript.onnx import loops
from kscript.onnx.operators import UnsupportedError, Value, computes

_WIDEST_PANEL = 32
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ACTIVATIONS = {"sigmoid": ks.sigmoid, "tanh": ks.tanh, "relu": loops.relu}


class _Layer(NamedTuple):
    """The inputs and the attributes of the three operators. Only an LSTM has `c` and `peepholes`."""

    x: Value
    w: Value
    r: Value
    bias: Value = None
    lengths: Value = None
    h: Value = None
    c: Value = None
    peepholes: Value = None
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[bytes] = ()
    clip: float = math.inf
    direction: str = "forward"
    hidden_size: int = 0
    layout: int = 0

    @property
    def units(self) -> int:
        return int(self.r.shape[-1])

    @property
    def real(self) -> Any:
        return getattr(ks, self.x.dtype.name)

    def in_panels(self, gates: Value) -> Value:
        """From (..., gate * unit) to (..., gate, panel, unit within it)."""
        width, rest = min(self.units, _WIDEST_PANEL), gates.shape[:-1]
        split = gates.reshape(*rest, -1, self.units)
        padded = np.pad(split, [(0, 0)] * (split.ndim - 1) + [(0, -self.units % width)])
        return padded.reshape(*split.shape[:-1], -1, width)

    def biases(self, side: int) -> Value:
        """Those of the input's product and of the state's."""
        return np.zeros((2, self.r.shape[1]), self.x.dtype) if self.bias is None else self.bias[side].reshape(2, -1)

    def clipped(self, activation: Any) -> Any:
        return activation if self.clip == math.inf else loops.clipped(activation, self.clip)

    def functions(self, defaults: Sequence[bytes]) -> Iterator[Any]:
        """The activations of each direction in turn. Each takes its parameters from the front of the lists."""
        alphas, betas = iter(self.activation_alpha), iter(self.activation_beta)
        for name in (each.decode().lower() for each in self.activations or [*defaults, *defaults]):
            if name not in (*_ACTIVATIONS, "hardsigmoid"):
                raise UnsupportedError(f"the activation {name} is not supported")
            yield _ACTIVATIONS.get(name) or loops.hard_sigmoid(next(alphas, 0.2), next(betas, 0.5))

    def run(self, states: Sequence[Value], cell: Callable[..., Any], defaults: Sequence[bytes]) -> tuple[Value, ...]:
        """`cell` gives a direction's kernel, the bias of the input's product, and the kernel's last arguments."""
        x, sides = self.x.swapaxes(0, 1) if self.layout else self.x, _DIRECTIONS[self.direction]
        (times, batch, _), functions = x.shape, list(self.functions(defaults))
        if len(self.w) != len(sides) or len(self.r) != len(sides):
            raise ValueError(f"its weights are not those of a {self.direction} layer")
        if not times * batch:
            raise UnsupportedError("an empty input is not supported")
        lengths = np.full(batch, times, np.int32) if self.lengths is None else self.lengths
        results = []
        for side, backward in enumerate(sides):
            own = functions[side * len(defaults) :][: len(defaults)]
            kernel, bias, others = cell(side, backward, *own)
            w, r = self.in_panels(self.w[side].T), self.in_panels(self.r[side].T)
            drive = lift(x) @ w.reshape(len(w), -1) + self.in_panels(bias).reshape(-1)
            held = []
            for state in states:
                first = np.zeros((batch, self.units), x.dtype) if state is None else np.take(state, side, self.layout)
                held.append(lift(self.in_panels(first).reshape(batch, -1)).copy())
            y = kernel(drive.reshape(times, batch, *w.shape[1:]), np.moveaxis(r, 0, 2), lengths, *held, *others)
            results.append([each[..., : self.units] for each in (y, *held)])
        y, *lasts = zip(*results, strict=True)
        outputs = np.stack(y, 1)
        return outputs.transpose(2, 0, 1, 3) if self.layout else outputs, *(np.stack(x, self.layout) for x in lasts)


@computes("RNN")
def _rnn(*inputs: Value, **rest: Any) -> Value:
    layer = _Layer(*inputs, **rest)

    def cell(side: int, backward: bool, squash: Any) -> Any:
        return loops.rnn(layer.real, backward, layer.clipped(squash)), layer.biases(side).sum(0), ()

    return layer.run([layer.h], cell, [b"Tanh"])


@computes("LSTM")
def _lstm(*inputs: Value, input_forget: int = 0, **rest: Any) -> Value:
    layer = _Layer(*inputs, **rest)

    def cell(side: int, backward: bool, gate: Any, squash: Any, finish: Any) -> Any:
        kernel = loops.lstm(
            layer.real, backward, layer.clipped(gate), layer.clipped(squash), finish, bool(input_forget)
        )
        holes = np.zeros(3 * layer.units, layer.x.dtype) if layer.peepholes is None else layer.peepholes[side]
        return kernel, layer.biases(side).sum(0), [layer.in_panels(holes)]

    return layer.run([layer.h, layer.c], cell, [b"Sigmoid", b"Tanh", b"Tanh"])


@computes("GRU")
def _gru(*inputs: Value, linear_before_reset: int = 0, **rest: Any) -> Value:
    layer = _Layer(*inputs, **rest)

    def cell(side: int, backward: bool, gate: Any, squash: Any) -> Any:
        kernel = loops.gru(layer.real, backward, layer.clipped(gate), layer.clipped(squash), bool(linear_before_reset))
        of_input, of_state = layer.biases(side)
        is_gate = np.arange(len(of_state)) < 2 * layer.units
        return kernel, of_input + np.where(is_gate, of_state, 0), [layer.in_panels(of_state)[2]]

    return layer.run([layer.h], cell, [b"Sigmoid", b"Tanh"])
