"""The matrix instructions that `tensorize` can use."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class TensorIntrinsic:
    """`threads` adjacent ones multiply a tile whose rows, columns and depth are multiples of `shape`."""

    threads: int
    shape: tuple[int, int, int]
    needs: str


TENSOR_INTRINSICS = {
    "mma": TensorIntrinsic(32, (16, 16, 16), "sm_80 or later"),
    "wgmma": TensorIntrinsic(128, (64, 64, 16), "sm_90a"),
}
