"""ONNX's Resize: along each axis in turn, a weighted sum of a few gathered neighbours."""

import math
from typing import Any

import numpy as np

from kscript.onnx.operators import UnsupportedError, Value, along, computes, fixed, integers, is_float
from kscript.runtime.arguments import Array

_NEAREST: dict[str, Any] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _places(mode: str, length: int, count: int, exact: float, region: Any) -> Array:
    """Where each output lies in the input. `exact` is the output's length before it was rounded to `count`."""
    steps = np.arange(count, dtype=np.float64)
    if mode in ("align_corners", "tf_crop_and_resize"):
        first, last = region if mode == "tf_crop_and_resize" else (0, 1)
        if count == 1:
            return steps + (first + last) * (length - 1) / 2 * (mode != "align_corners")
        return steps * ((last - first) * (length - 1)) / (count - 1) + first * (length - 1)
    centres = (steps + 0.5) * length / exact
    places: Array = {
        "asymmetric": steps * length / exact,
        "half_pixel": centres - 0.5,
        "half_pixel_symmetric": centres - 0.5 + length / 2 * (1 - count / exact),
        "pytorch_half_pixel": centres - 0.5 if count > 1 else steps,
        "tf_half_pixel_for_nn": centres,
    }[mode]
    return places


def _taps(places: Array, mode: str, stretch: float, a: float) -> tuple[Array, Array]:
    """The neighbours of each place and their weights. `stretch` widens the filter."""
    reach = math.ceil({"linear": 1, "cubic": 2}[mode] * stretch)
    neighbours = np.floor(places)[:, None] + np.arange(1 - reach, reach + 1)
    gap = abs(neighbours - places[:, None]) / stretch
    if mode == "linear":
        return neighbours, np.maximum(1 - gap, 0)
    near, far = ((a + 2) * gap - (a + 3)) * gap**2 + 1, a * (((gap - 5) * gap + 8) * gap - 4)
    return neighbours, np.where(gap <= 1, near, np.where(gap < 2, far, 0))


def _lengths(old: list[int], scales: Value, sizes: Value, policy: str) -> list[tuple[int, float]]:
    """Each new length, rounded and exact."""
    if sizes is None or not sizes.size:
        return [(int(np.float32(n) * scale), n * float(scale)) for n, scale in zip(old, fixed(scales), strict=True)]
    if policy == "stretch":
        return [(size, size) for size in integers(sizes)]
    scale = (min if policy == "not_larger" else max)(size / n for n, size in zip(old, integers(sizes), strict=True))
    return [(int(n * scale + 0.5), n * scale) for n in old]


def _resized(
    x: Value,
    roi: Value = None,
    scales: Value = None,
    sizes: Value = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Value:
    if opset < 11:
        return _upsample(x, roi, mode=mode)
    if mode != "nearest" and not is_float(x):
        raise UnsupportedError(f"{mode} interpolation of integers is not supported")
    axes = list(range(x.ndim)) if axes is None else axes
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = fixed(roi).astype(np.float64).reshape(2, -1).T if crops else [None] * len(axes)
    lengths = _lengths([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    is_outside: Any = False
    for axis, region, (count, exact) in zip(axes, regions, lengths, strict=True):
        length = x.shape[axis]
        places = _places(coordinate_transformation_mode, length, count, exact, region)
        if count == length and (places == np.arange(length)).all():
            continue
        is_outside = is_outside | along((places < 0) | (places > length - 1), axis, x.ndim)
        if mode == "nearest":
            x = np.take(x, _NEAREST[nearest_mode](places).clip(0, length - 1).astype(np.int64), axis)
            continue
        neighbours, weights = _taps(places, mode, max(length / exact, 1) if antialias else 1, cubic_coeff_a)
        if exclude_outside:
            weights = weights * ((neighbours >= 0) & (neighbours < length))
        weights = (weights / weights.sum(1, keepdims=True)).astype(x.dtype)
        columns = zip(neighbours.clip(0, length - 1).astype(np.int64).T, weights.T, strict=True)
        x = sum(np.take(x, column, axis) * along(weight, axis, x.ndim) for column, weight in columns if weight.any())
    return np.where(is_outside, np.array(extrapolation_value).astype(x.dtype), x) if crops else x


computes("Resize")(_resized)


@computes("Upsample")
def _upsample(x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    factors = fixed(scales).astype(np.float32)
    rule = {"coordinate_transformation_mode": "asymmetric", "mode": mode, "opset": 11}
    for axis, factor in enumerate(factors):
        x = _resized(x, None, factor[None], axes=[axis], nearest_mode="floor" if factor >= 1 else "ceil", **rule)  # type: ignore[arg-type]
    return x
