"""Convolutions and pooling. Sizes H and W are the output's."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import kscript as ks
from suite.case import case

B, C, D, F, G, H, N, T, W = ks.sizes("B C D F G H N T W")


def _numpy_conv(x, weights, stride=1, dilation=1):
    """By one matrix product with the unfolded windows, for any rank."""
    rank = weights.ndim - 2
    spans = [(taps - 1) * dilation + 1 for taps in weights.shape[2:]]
    windows = sliding_window_view(x, spans, range(2, 2 + rank))
    windows = windows[(..., *[slice(None, None, stride)] * rank, *[slice(None, None, dilation)] * rank)]
    columns = np.moveaxis(windows, range(2, 2 + rank), range(-rank, 0)).reshape(len(x), weights[0].size, -1)
    return (weights.reshape(len(weights), -1) @ columns).reshape(len(x), -1, *windows.shape[2 : 2 + rank])


def _work(B, C, F, H, W):
    return 18 * B * C * H * W * max(F, 16)


def _conv_by_row(stride, dilation):
    def loops(x, weights, out):
        for plane in range(B * F):
            b, f = plane // F, plane % F
            out[b, f] = 0.0
            for c, i, j in ks.grid(C, H, W):
                acc = out[b, f, i, j]
                for r, s in ks.grid(3, 3):
                    acc += x[b, c, stride * i + dilation * r, stride * j + dilation * s] * weights[f, c, r, s]
                out[b, f, i, j] = acc

    return loops


@case(
    sizes={"B": 1, "C": 64, "F": 64, "H": 56, "W": 56},
    work=_work,
    numpy=lambda x, weights: _numpy_conv(x, weights),
    torch=lambda t, x, weights: t.conv2d(x, weights),
    numba=_conv_by_row(1, 1),
)
@ks.kernel
def conv2d(x: ks.float32[B, C, H + 2, W + 2], weights: ks.float32[F, C, 3, 3], out: ks.float32[B, F, H, W]):
    for b, f, i, j in ks.grid(B, F, H, W):
        acc = 0.0
        for c, r, s in ks.grid(C, 3, 3):
            acc += x[b, c, i + r, j + s] * weights[f, c, r, s]
        out[b, f, i, j] = acc


@case(
    sizes={"B": 2, "C": 32, "F": 64, "H": 28, "W": 28},
    work=_work,
    numpy=lambda x, weights: _numpy_conv(x, weights, stride=2),
    torch=lambda t, x, weights: t.conv2d(x, weights, stride=2),
    numba=_conv_by_row(2, 1),
)
@ks.kernel
def conv2d_strided(
    x: ks.float32[B, C, 2 * H + 1, 2 * W + 1], weights: ks.float32[F, C, 3, 3], out: ks.float32[B, F, H, W]
):
    for b, f, i, j in ks.grid(B, F, H, W):
        out[b, f, i, j] = 0.0
        for c, r, s in ks.grid(C, 3, 3):
            out[b, f, i, j] += x[b, c, 2 * i + r, 2 * j + s] * weights[f, c, r, s]


@case(
    sizes={"B": 2, "C": 32, "F": 32, "H": 48, "W": 48},
    work=_work,
    numpy=lambda x, weights: _numpy_conv(x, weights, dilation=2),
    torch=lambda t, x, weights: t.conv2d(x, weights, dilation=2),
    numba=_conv_by_row(1, 2),
)
@ks.kernel
def conv2d_dilated(x: ks.float32[B, C, H + 4, W + 4], weights: ks.float32[F, C, 3, 3], out: ks.float32[B, F, H, W]):
    for b, f, i, j in ks.grid(B, F, H, W):
        acc = 0.0
        for r, s, c in ks.grid(3, 3, C):
            acc += x[b, c, i + 2 * r, j + 2 * s] * weights[f, c, r, s]
        out[b, f, i, j] = acc


def _padded_by_row(x, weights, out):
    for plane in range(B * F):
        b, f = plane // F, plane % F
        out[b, f] = 0.0
        for c, r, s in ks.grid(C, 3, 3):
            for i in range(max(1 - r, 0), min(H + 1 - r, H)):
                target, source = out[b, f, i, max(1 - s, 0) : W + 1 - s], x[b, c, i + r - 1, max(s - 1, 0) :]
                for j in range(len(target)):
                    target[j] += source[j] * weights[f, c, r, s]


@case(
    sizes={"B": 2, "C": 32, "F": 64, "H": 28, "W": 28},
    work=_work,
    numpy=lambda x, weights: _numpy_conv(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), weights),
    torch=lambda t, x, weights: t.conv2d(x, weights, padding=1),
    numba=_padded_by_row,
)
@ks.kernel
def conv2d_padded(x: ks.float32[B, C, H, W], weights: ks.float32[F, C, 3, 3], out: ks.float32[B, F, H, W]):
    for b, f, i, j in ks.grid(B, F, H, W):
        acc = 0.0
        for c, r, s in ks.grid(C, 3, 3):
            if 0 <= i + r - 1 < H and 0 <= j + s - 1 < W:
                acc += x[b, c, i + r - 1, j + s - 1] * weights[f, c, r, s]
        out[b, f, i, j] = acc


def _grouped_by_row(x, weights, out):
    for plane in range(G * F):
        g, f = plane // F, plane % F
        out[g, f] = 0.0
        for c, i, j, r, s in ks.grid(C, H, W, 3, 3):
            out[g, f, i, j] += x[g, c, i + r, j + s] * weights[g, f, c, r, s]


@case(
    sizes={"G": 8, "C": 16, "F": 16, "H": 28, "W": 28},
    work=lambda G, **sizes: _work(G, **sizes),
    numpy=lambda x, weights: np.concatenate([*map(_numpy_conv, x[:, None], weights)]),
    torch=lambda t, x, weights: t.conv2d(x.flatten(0, 1), weights.flatten(0, 1), groups=len(x)).unflatten(
        0, (len(x), -1)
    ),
    numba=_grouped_by_row,
)
@ks.kernel
def conv2d_grouped(x: ks.float32[G, C, H + 2, W + 2], weights: ks.float32[G, F, C, 3, 3], out: ks.float32[G, F, H, W]):
    for g, f, i, j in ks.grid(G, F, H, W):
        acc = 0.0
        for c, r, s in ks.grid(C, 3, 3):
            acc += x[g, c, i + r, j + s] * weights[g, f, c, r, s]
        out[g, f, i, j] = acc


def _conv3d_by_row(x, weights, out):
    for f in range(F):
        out[f] = 0.0
        for c, d, q, i, j, r, s in ks.grid(C, D, 3, H, W, 3, 3):
            out[f, d, i, j] += x[c, d + q, i + r, j + s] * weights[f, c, q, r, s]


@case(
    sizes={"C": 8, "F": 16, "D": 16, "H": 32, "W": 32},
    work=lambda D, **sizes: _work(3 * D, **sizes),
    numpy=lambda x, weights: _numpy_conv(x[None], weights)[0],
    torch=lambda t, x, weights: t.conv3d(x, weights),
    numba=_conv3d_by_row,
)
@ks.kernel
def conv3d(x: ks.float32[C, D + 2, H + 2, W + 2], weights: ks.float32[F, C, 3, 3, 3], out: ks.float32[F, D, H, W]):
    for f, d, i, j in ks.grid(F, D, H, W):
        acc = 0.0
        for c, q, r, s in ks.grid(C, 3, 3, 3):
            acc += x[c, d + q, i + r, j + s] * weights[f, c, q, r, s]
        out[f, d, i, j] = acc


@case(
    sizes={"N": 100_000, "T": 32},
    work=lambda N, T: 2 * N * T,
    most_work=2e8,
    numpy=lambda signal, taps: np.correlate(signal, taps),
    torch=lambda t, signal, taps: t.conv1d(signal[None], taps[None, None])[0],
)
@ks.kernel
def fir_filter(signal: ks.float32[N + T - 1], taps: ks.float32[T], out: ks.float32[N]):
    for i in range(N):
        acc = 0.0
        for k in range(T):
            acc += signal[i + k] * taps[k]
        out[i] = acc


def _shifted(x, shape, stride=1):
    """The nine views that a 3x3 window takes."""
    rows, columns = (stride * extent for extent in shape[-2:])
    return [x[..., r : r + rows : stride, s : s + columns : stride] for r in range(3) for s in range(3)]


def _numpy_depthwise(x, weights, out):
    out.fill(0)
    for view, weight in zip(_shifted(x, out.shape), weights.reshape(-1, 9).T, strict=True):
        out += view * weight[:, None, None]


@case(
    sizes={"C": 64, "H": 56, "W": 56},
    numpy=_numpy_depthwise,
    torch=lambda t, x, weights: t.conv2d(x, weights[:, None], groups=len(x)),
)
@ks.kernel
def depthwise(x: ks.float32[C, H + 2, W + 2], weights: ks.float32[C, 3, 3], out: ks.float32[C, H, W]):
    for c, i, j in ks.grid(C, H, W):
        acc = 0.0
        for r, s in ks.grid(3, 3):
            acc += x[c, i + r, j + s] * weights[c, r, s]
        out[c, i, j] = acc


def _numpy_max_pool(x, out):
    out.fill(-np.inf)
    for view in _shifted(x, out.shape, stride=2):
        np.maximum(out, view, out=out)


@case(sizes={"C": 64, "H": 56, "W": 56}, numpy=_numpy_max_pool, torch=lambda t, x: t.max_pool2d(x, 3, 2))
@ks.kernel
def max_pool(x: ks.float32[C, 2 * H + 1, 2 * W + 1], out: ks.float32[C, H, W]):
    for c, i, j in ks.grid(C, H, W):
        top = -np.inf
        for r, s in ks.grid(3, 3):
            top = max(top, x[c, 2 * i + r, 2 * j + s])
        out[c, i, j] = top
