"""The matrix instructions that `tensorize` can use."""

from dataclasses import dataclass

from kscript.target import Target


@dataclass(frozen=True, slots=True)
class TensorIntrinsic:
    """`threads` adjacent ones multiply a tile whose rows, columns and depth are multiples of `shape`."""

    threads: int
    shape: tuple[int, int, int]
    arch: str

    def runs_on(self, target: Target) -> bool:
        """Code for an architecture whose name ends in "a" runs on no later one."""
        return target.cpu == self.arch if self.arch.endswith("a") else target.capability >= int(self.arch[3:])


TENSOR_INTRINSICS = {
    "mma": TensorIntrinsic(32, (16, 16, 16), "sm_80"),
    "wgmma": TensorIntrinsic(128, (64, 64, 16), "sm_90a"),
}
