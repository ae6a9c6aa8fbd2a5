"""The matrix instructions that `tensorize` can use."""

from dataclasses import dataclass

from kscript.ir.nodes import Body, For
from kscript.ir.traverse import find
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


ATTENTION = "attention"  # not one product, but the rows of a softmax between two
ATTENTION_DEPTH = 128  # the longest queries and values that its tiles hold
TENSOR_INTRINSICS = {
    "mma": TensorIntrinsic(32, (16, 16, 16), "sm_80"),
    "wgmma": TensorIntrinsic(128, (64, 64, 16), "sm_90a"),
    ATTENTION: TensorIntrinsic(256, (128, 64, 16), "sm_80"),
}


def best_product(target: Target) -> str:
    """The fastest intrinsic for a product, or nothing if the target has none."""
    return next((name for name in ("wgmma", "mma") if TENSOR_INTRINSICS[name].runs_on(target)), "")


def has_attention(body: Body) -> bool:
    return any(loop.intrinsic == ATTENTION for loop in find(For, body))
