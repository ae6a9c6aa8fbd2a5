"""Random schedule steps. They are plausible rather than legal: deciding what is legal is the job under test."""

from collections.abc import Callable, Sequence
from math import prod
from random import Random
from typing import Any, TypeVar

from kscript.analysis.sites import sites
from kscript.driver.schedule import Schedule
from kscript.errors import ScheduleError
from kscript.ir.nodes import Block, Buffer, Const, For, LoopKind
from kscript.ir.traverse import find
from kscript.schedule.handles import inputs, outputs

Arguments = tuple[Any, ...]
_Choice = TypeVar("_Choice")

FACTORS = (2, 3, 4, 5, 8, 16)
_MAX_COPIES = 64  # by unrolling and vectorizing, which only cost compile time beyond this
_ATTEMPTS = 4  # for each step that is wanted
_THREAD_AXES = ("blockIdx.x", "blockIdx.y", "threadIdx.x", "threadIdx.y", "vthread.x")


class _NothingToPick(Exception):
    pass


class _Picker:
    """Arguments for the next step. Most steps concern one `block` and the `loops` around it."""

    def __init__(self, sch: Schedule, random: Random, on_gpu: bool) -> None:
        self.sch, self.function, self.random, self.on_gpu = sch, sch.function, random, on_gpu
        self.block: Block = self.pick([site.block for site in sites(self.function)])
        self.loops = sch.get_loops(self.block.name)

    def pick(self, choices: Sequence[_Choice]) -> _Choice:
        if not choices:
            raise _NothingToPick
        return self.random.choice(choices)

    def factor(self) -> int:
        return self.pick([*FACTORS, 2, 4, 1])

    def scope(self) -> str:
        return self.pick(["global", "local", *["shared"] * self.on_gpu])

    def temporary(self) -> Buffer:
        return self.pick(
            [buffer for buffer in outputs(self.function, self.block) if buffer in self.function.temporaries]
        )

    def only_block(self) -> Arguments:
        return (self.block.name,)

    def block_and_loop(self) -> Arguments:
        return self.block.name, self.pick(self.loops)

    def any_loop(self) -> Arguments:
        return (self.pick([*self.loops, *(loop.name for loop in find(For, [self.block]))]),)

    def loop_to_copy(self) -> Arguments:
        name = self.pick([*self.any_loop(), *self.loops[-1:]])
        copying = (LoopKind.UNROLLED, LoopKind.VECTORIZED)
        copied = [loop for loop in find(For, self.function.body) if loop.kind in copying or loop.name == name]
        if prod(loop.stop.value if isinstance(loop.stop, Const) else 1 for loop in copied) > _MAX_COPIES:
            raise _NothingToPick
        return (name,)

    def split(self) -> Arguments:
        factors: list[int | None] = [None, *(self.factor() for _ in range(self.pick([1, 1, 1, 2])))]
        if self.random.random() < 0.2:
            self.random.shuffle(factors)
        return self.pick(self.loops), factors

    def fuse(self) -> Arguments:
        first = self.pick(range(len(self.loops) - 1))
        return tuple(self.loops[first : first + self.pick([2, 2, 3])])

    def reorder(self) -> Arguments:
        chosen = self.random.sample(self.loops, self.pick(range(2, len(self.loops) + 1)))
        return tuple(chosen[::-1] if chosen == sorted(chosen, key=self.loops.index) else chosen)

    def tile(self) -> Arguments:
        return *self.reorder()[:2], self.factor(), self.factor()

    def merge(self) -> Arguments:
        depth = self.pick(range(len(self.loops)))
        others = [name for block in self.sch.get_blocks() for name in self.sch.get_loops(block)[depth : depth + 1]]
        return self.loops[depth], self.pick([name for name in others if name != self.loops[depth]])

    def loop_of_consumer(self) -> Arguments:
        return self.block.name, self.pick(self.sch.get_loops(self.pick(self.sch.get_consumers(self.block.name))))

    def loop_of_producer(self) -> Arguments:
        return self.block.name, self.pick(self.sch.get_loops(self.pick(self.sch.get_producers(self.block.name))))

    def cache_read(self) -> Arguments:
        return self.block.name, self.pick(inputs(self.function, self.block)).name, self.scope()

    def cache_write(self) -> Arguments:
        return self.block.name, self.pick(outputs(self.function, self.block)).name, self.scope()

    def set_scope(self) -> Arguments:
        return self.block.name, self.temporary().name, self.scope()

    def storage_align(self) -> Arguments:
        buffer = self.temporary()
        return self.block.name, buffer.name, self.pick(range(len(buffer.shape))), self.factor(), self.pick([0, 1])

    def transform_layout(self) -> Arguments:
        buffer, n = self.temporary(), self.factor()
        names = [f"i{axis}" for axis in range(len(buffer.shape))]
        i = self.pick(names)
        pieces = self.pick([[i], [f"{i} // {n}", f"{i} % {n}"], [f"{i} + {n}"], [f"{i} * {n}"], [f"{i} // {n}"]])
        indices = [*pieces, *(name for name in names if name != i)]
        self.random.shuffle(indices)
        return self.block.name, buffer.name, f"lambda {', '.join(names)}: ({', '.join(indices)},)"

    def prefetch(self) -> Arguments:
        return *self.cache_read()[:2], self.pick(self.loops), self.factor()

    def rfactor(self) -> Arguments:
        return self.pick(self.loops), self.pick([0, 0, -1, 1])

    def bind(self) -> Arguments:
        return self.pick(self.loops), self.pick(_THREAD_AXES)


# How often to try each primitive, and how to pick its arguments.
CPU_STEPS: dict[str, tuple[int, Callable[[_Picker], Arguments]]] = {
    "split": (6, _Picker.split),
    "fuse": (4, _Picker.fuse),
    "reorder": (6, _Picker.reorder),
    "tile": (2, _Picker.tile),
    "fission": (2, _Picker.block_and_loop),
    "merge": (3, _Picker.merge),
    "parallel": (3, _Picker.any_loop),
    "vectorize": (6, _Picker.loop_to_copy),
    "unroll": (4, _Picker.loop_to_copy),
    "compute_at": (12, _Picker.loop_of_consumer),
    "reverse_compute_at": (10, _Picker.loop_of_producer),
    "store_at": (4, _Picker.block_and_loop),
    "hoist": (4, _Picker.block_and_loop),
    "compute_inline": (3, _Picker.only_block),
    "reverse_compute_inline": (3, _Picker.only_block),
    "cache_read": (3, _Picker.cache_read),
    "cache_write": (3, _Picker.cache_write),
    "set_scope": (1, _Picker.set_scope),
    "storage_align": (1, _Picker.storage_align),
    "transform_layout": (3, _Picker.transform_layout),
    "prefetch": (1, _Picker.prefetch),
    "stream": (1, _Picker.only_block),
    "decompose_reduction": (3, _Picker.block_and_loop),
    "rfactor": (6, _Picker.rfactor),
    "atomic": (2, _Picker.only_block),
    "online_reduce": (6, _Picker.block_and_loop),
}
_GPU_STEPS = {name: step for name, step in CPU_STEPS.items() if name != "parallel"} | {"bind": (10, _Picker.bind)}


def take_steps(sch: Schedule, random: Random, count: int, on_gpu: bool = False) -> None:
    """Take up to `count` steps. One that is refused is skipped; any other exception says which step raised it."""
    steps = _GPU_STEPS if on_gpu else CPU_STEPS
    names = [name for name, (weight, _) in steps.items() for _ in range(weight)]
    goal = len(sch.trace) + count
    for _ in range(_ATTEMPTS * count):
        if len(sch.trace) >= goal:
            return
        name = random.choice(names)
        try:
            arguments = steps[name][1](_Picker(sch, random, on_gpu))
        except _NothingToPick:
            continue
        try:
            getattr(sch, name)(*arguments)
        except ScheduleError:
            continue
        except Exception as error:
            error.add_note(f"In the last of these steps:\n{sch.trace}\nsch.{name}({', '.join(map(repr, arguments))})")
            raise
