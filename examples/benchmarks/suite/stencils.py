"""Stencils, pipelines of them, and changes of layout."""

import numpy as np

import kscript as ks
from suite.case import case

B, C, D, H, W = ks.sizes("B C D H W")
THIRD = 1 / 3


@case(
    sizes={"H": 2048, "W": 2048},
    numpy=lambda x, out: np.copyto(out, x.T),
    torch=lambda t, x, out: out.copy_(x.T),
)
@ks.kernel
def transpose(x: ks.float32[H, W], out: ks.float32[W, H]):
    for i, j in ks.grid(W, H):
        out[i, j] = x[j, i]


@case(
    sizes={"B": 4, "C": 64, "H": 56, "W": 56},
    numpy=lambda x, out: np.copyto(out, x.transpose(0, 2, 3, 1)),
    torch=lambda t, x, out: out.copy_(x.permute(0, 2, 3, 1)),
)
@ks.kernel
def channels_last(x: ks.float32[B, C, H, W], out: ks.float32[B, H, W, C]):
    for b, i, j, c in ks.grid(B, H, W, C):
        out[b, i, j, c] = x[b, c, i, j]


def _blur(xp, image, out):
    rows = (image[:, :-2] + image[:, 1:-1] + image[:, 2:]) * THIRD
    xp.multiply(rows[:-2] + rows[1:-1] + rows[2:], THIRD, out=out)


def _blur_in_one_pass(image, out):
    for y, x in ks.grid(H, W):
        acc = 0.0
        for dy, dx in ks.grid(3, 3):
            acc += image[y + dy, x + dx]
        out[y, x] = acc / 9.0


@case(
    sizes={"H": 2048, "W": 2048}, numpy=lambda image, out: _blur(np, image, out), torch=_blur, numba=_blur_in_one_pass
)
@ks.kernel
def blur(image: ks.float32[H + 2, W + 2], out: ks.float32[H, W]):
    rows = ks.alloc_buffer((H + 2, W))
    for y, x in ks.grid(H + 2, W):
        rows[y, x] = (image[y, x] + image[y, x + 1] + image[y, x + 2]) * THIRD
    for y, x in ks.grid(H, W):
        out[y, x] = (rows[y, x] + rows[y + 1, x] + rows[y + 2, x]) * THIRD


def _jacobi(xp, u, out):
    xp.multiply(u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:], 0.25, out=out)


@case(sizes={"H": 1024, "W": 1024}, numpy=lambda u, out: _jacobi(np, u, out), torch=_jacobi)
@ks.kernel
def jacobi(u: ks.float64[H + 2, W + 2], out: ks.float64[H, W]):
    for i, j in ks.grid(H, W):
        out[i, j] = (u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2]) * 0.25


def _laplacian(xp, u, out):
    low, mid, high = slice(None, -2), slice(1, -1), slice(2, None)
    around = u[low, mid, mid] + u[high, mid, mid] + u[mid, low, mid] + u[mid, high, mid]
    xp.subtract(around + u[mid, mid, low] + u[mid, mid, high], 6 * u[mid, mid, mid], out=out)


@case(sizes={"D": 128, "H": 128, "W": 128}, numpy=lambda u, out: _laplacian(np, u, out), torch=_laplacian)
@ks.kernel
def laplacian(u: ks.float32[D + 2, H + 2, W + 2], out: ks.float32[D, H, W]):
    for z, y, x in ks.grid(D, H, W):
        around = u[z, y + 1, x + 1] + u[z + 2, y + 1, x + 1] + u[z + 1, y, x + 1] + u[z + 1, y + 2, x + 1]
        out[z, y, x] = around + u[z + 1, y + 1, x] + u[z + 1, y + 1, x + 2] - 6.0 * u[z + 1, y + 1, x + 1]


def _gradient(xp, padded, out):
    across, down = padded[1:-1, 2:] - padded[1:-1, :-2], padded[2:, 1:-1] - padded[:-2, 1:-1]
    xp.sqrt(across * across + down * down, out=out)


@case(
    sizes={"H": 1080, "W": 1920},
    numpy=lambda image, out: _gradient(np, np.pad(image, 1, "edge"), out),
    torch=lambda t, image, out: _gradient(t, t.nn.functional.pad(image[None], (1, 1, 1, 1), "replicate")[0], out),
)
@ks.kernel
def clamped_gradient(image: ks.float32[H, W], out: ks.float32[H, W]):
    for y, x in ks.grid(H, W):
        across = image[y, min(x + 1, W - 1)] - image[y, max(x - 1, 0)]
        down = image[min(y + 1, H - 1), x] - image[max(y - 1, 0), x]
        out[y, x] = ks.sqrt(across * across + down * down)
