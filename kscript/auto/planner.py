"""What every rule works with: the schedule, the machine, and a few steps that all of them take."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from kscript.analysis.rewrite import blocks_in, loops_in
from kscript.arith.poly import Poly
from kscript.auto.choices import Choices
from kscript.auto.nest import Nest, extent_of, is_box
from kscript.errors import ScheduleError
from kscript.ir.nodes import For, LoopKind
from kscript.schedule.scheduler import Scheduler
from kscript.target import Target

ENOUGH_TASKS = 8  # to keep a few threads evenly busy
TASK_OPERATIONS = 8192  # the least work that is worth handing out as one piece

Descend = Callable[[str, bool], None]  # schedules what is inside a loop, with or without threads


class Planner:
    """`done` holds the blocks that need nothing more."""

    def __init__(self, sch: Scheduler, target: Target, choices: Choices) -> None:
        self.sch, self.target = sch, target
        self.at_least, self.knob = choices.at_least, choices.knob
        self.done: set[str] = set()

    def nest(self, loop: str) -> Nest:
        return Nest(self.sch.function, loop)

    def loop(self, name: str) -> For:
        return next(loop for loop in loops_in(self.sch.function.body) if loop.name == name)

    def loops_of(self, block: str) -> list[str]:
        return list(self.sch.get_loops(block))

    def blocks(self) -> list[str]:
        return [block.name for block in blocks_in(self.sch.function.body)]

    def lanes(self, element_bytes: int) -> int:
        return self.target.vector_bytes // element_bytes

    def attempt(self, primitive: str, *args: object) -> bool:
        try:
            getattr(self.sch, primitive)(*args)
        except ScheduleError:
            return False
        return True

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """If a step inside is refused, take back the earlier ones and carry on after the block."""
        taken, done = len(self.sch.history), set(self.done)
        try:
            yield
        except ScheduleError:
            self.sch.undo(len(self.sch.history) - taken)
            self.done = done

    def separate(self, block: str, depth: int) -> None:
        """Give a block its own copy of its loops from `depth` inwards."""
        loop = self.loops_of(block)[depth]
        if len(blocks_in([self.loop(loop)])) > 1:
            self.sch.fission(block, loop)

    def spread(self, loops: Sequence[str]) -> None:
        """Share directly nested loops among threads, as one loop where their ranges allow it."""
        nested = [self.loop(name) for name in loops]
        while nested and extent_of(nested[0]) == 1:
            nested.pop(0)
        while nested and (extent_of(nested[-1]) == 1 or not is_box(nested)):
            nested.pop()
        if nested:
            fused = self.sch.fuse(*(loop.name for loop in nested)) if len(nested) > 1 else nested[0].name
            if self.loop(fused).kind is not LoopKind.PARALLEL:
                self.sch.parallel(fused)

    def unroll_if_short(self, loop: str, most: int) -> bool:
        extent = extent_of(self.loop(loop)).constant
        return extent is not None and extent <= most and self.attempt("unroll", loop)

    def has_tasks(self, count: Poly) -> bool:
        return self.at_least(count, ENOUGH_TASKS)
