"""The operators that no formula describes, in the kernel language, which mypy does not read."""

# mypy: ignore-errors

from typing import Any

import numpy as np

import kscript as ks

# A recurrent layer has T times and a batch of B. Its H units lie in P panels of W, padded with zeros.
# `drive` is what the input adds to each gate, and `h` and `c` go from the first state to the last.
T, B, H, P, W = ks.sizes("T B H P W")
ROWS, LENGTH, K = ks.sizes("ROWS LENGTH K")


@ks.inline
def relu(x):
    return max(x, 0)


def hard_sigmoid(alpha: float, beta: float) -> Any:
    @ks.inline
    def activation(x):
        return min(max(alpha * x + beta, 0), 1)

    return activation


def clipped(activation: Any, limit: float) -> Any:
    @ks.inline
    def limited(x):
        return activation(min(max(x, -limit), limit))

    return limited


@ks.inline
def _multiply(h, weights, sums):
    for b, g, p, w in ks.grid(B, sums.shape[1], P, W):
        sums[b, g, p, w] = 0
        for k in range(H):
            sums[b, g, p, w] += h[b, k] * weights[g, p, k, w]


def rnn(real: Any, backward: bool, squash: Any) -> ks.Kernel:
    @ks.kernel(fastmath=True)
    def rnn(drive: real[T, B, 1, P, W], weights: real[1, P, H, W], lengths: ks.int32[B], h: real[B, P * W]):
        y, sums = np.zeros((T, B, P * W), real), np.empty((B, 1, P, W), real)
        for step in range(T):
            t = T - 1 - step if backward else step
            _multiply(h, weights, sums)
            for b, p, w in ks.grid(B, P, W):
                if t < lengths[b]:
                    y[t, b, p * W + w] = h[b, p * W + w] = squash(drive[t, b, 0, p, w] + sums[b, 0, p, w])
        return y

    return rnn


def lstm(real: Any, backward: bool, gate: Any, squash: Any, finish: Any, is_coupled: bool) -> ks.Kernel:
    @ks.kernel(fastmath=True)
    def lstm(
        drive: real[T, B, 4, P, W],
        weights: real[4, P, H, W],
        lengths: ks.int32[B],
        h: real[B, P * W],
        c: real[B, P * W],
        peepholes: real[3, P, W],
    ):
        y, sums = np.zeros((T, B, P * W), real), np.empty((B, 4, P, W), real)
        for step in range(T):
            t = T - 1 - step if backward else step
            _multiply(h, weights, sums)
            for b, p, w in ks.grid(B, P, W):
                if t < lengths[b]:
                    old = c[b, p * W + w]
                    take = gate(drive[t, b, 0, p, w] + sums[b, 0, p, w] + peepholes[0, p, w] * old)
                    keep = gate(drive[t, b, 2, p, w] + sums[b, 2, p, w] + peepholes[2, p, w] * old)
                    new = (1 - take if is_coupled else keep) * old + take * squash(
                        drive[t, b, 3, p, w] + sums[b, 3, p, w]
                    )
                    show = gate(drive[t, b, 1, p, w] + sums[b, 1, p, w] + peepholes[1, p, w] * new)
                    c[b, p * W + w] = new
                    y[t, b, p * W + w] = h[b, p * W + w] = show * finish(new)
        return y

    return lstm


def gru(real: Any, backward: bool, gate: Any, squash: Any, resets_sums: bool) -> ks.Kernel:
    """The reset gate scales either the candidate's sums and their `bias`, or the state that goes into them."""

    @ks.kernel(fastmath=True)
    def gru(
        drive: real[T, B, 3, P, W], weights: real[3, P, H, W], lengths: ks.int32[B], h: real[B, P * W], bias: real[P, W]
    ):
        y, sums = np.zeros((T, B, P * W), real), np.empty((B, 3, P, W), real)
        reset = np.empty((B, P * W), real)
        for step in range(T):
            t = T - 1 - step if backward else step
            if resets_sums:
                _multiply(h, weights, sums)
            else:
                _multiply(h, weights[:2], sums[:, :2])
                for b, p, w in ks.grid(B, P, W):
                    reset[b, p * W + w] = h[b, p * W + w] * gate(drive[t, b, 1, p, w] + sums[b, 1, p, w])
                _multiply(reset, weights[2:], sums[:, 2:])
            for b, p, w in ks.grid(B, P, W):
                if t < lengths[b]:
                    keep = gate(drive[t, b, 0, p, w] + sums[b, 0, p, w])
                    scale = gate(drive[t, b, 1, p, w] + sums[b, 1, p, w]) if resets_sums else 1
                    new = squash(drive[t, b, 2, p, w] + scale * (sums[b, 2, p, w] + bias[p, w]))
                    y[t, b, p * W + w] = h[b, p * W + w] = (1 - keep) * new + keep * h[b, p * W + w]
        return y

    return gru


def top_k(element: Any, largest: bool) -> ks.Kernel:
    """A heap has the best so far, with the worst of them on top. NaN is larger than any number, as in numpy's sort."""

    @ks.inline
    def beats(x, y):
        return (x > y or (x != x and y == y)) if largest else (x < y or (y != y and x == x))

    @ks.inline
    def precedes(x, place, y, other_place):
        return beats(x, y) or (place < other_place and not beats(y, x))

    @ks.inline
    def sift_down(values, places, start, count, value, place):
        at = start
        while 2 * at + 1 < count:
            child = 2 * at + 1
            if child + 1 < count and precedes(values[child], places[child], values[child + 1], places[child + 1]):
                child += 1
            if not precedes(value, place, values[child], places[child]):
                break
            values[at], places[at] = values[child], places[child]
            at = child
        values[at], places[at] = value, place

    @ks.kernel(auto=False)
    def top_k(x: element[ROWS, LENGTH], values: element[ROWS, K], places: ks.int64[ROWS, K]):
        for row in ks.parallel(ROWS):
            for n in range(K - 1, -1, -1):
                sift_down(values[row], places[row], n, K, x[row, n], n)
            for n in range(K, LENGTH):
                if beats(x[row, n], values[row, 0]):
                    sift_down(values[row], places[row], 0, K, x[row, n], n)
            for last in range(K - 1, 0, -1):
                value, place = values[row, last], places[row, last]
                values[row, last], places[row, last] = values[row, 0], places[row, 0]
                sift_down(values[row], places[row], 0, last, value, place)

    return top_k
