"""Random schedules in which most loops end up on threads, which single random steps seldom achieve."""

from contextlib import suppress

import kscript as ks
from kscript.testing.steps import take_steps


def _bind(sch, random, block):
    loops = sch.get_loops(block)
    if random.random() < 0.7:
        with suppress(ks.ScheduleError):
            sch.bind(loops[0], random.choice(["blockIdx.x", "blockIdx.x", "blockIdx.y"]))
            loops = loops[1:]
    for loop in random.sample(loops, min(len(loops), random.randint(1, 2))):
        with suppress(ks.ScheduleError):
            *_, thread, lane = sch.split(loop, [None, random.choice([2, 3, 4, 8, 32, 48]), random.choice([1, 1, 2, 4])])
            sch.bind(thread, random.choice(["threadIdx.x", "threadIdx.x", "threadIdx.y", "vthread.x"]))
            sch.vectorize(lane)


def _share(sch, random, block):
    loop = random.choice(sch.get_loops(block))
    tile = sch.cache_read(block, random.randrange(2), "shared")
    try:
        sch.compute_at(tile, loop)
        ks.lower(sch, "cuda-sim")
    except ks.ScheduleError:
        while tile in sch.get_blocks():
            sch.undo()
        return
    own = [each for each in sch.get_loops(tile) if each not in sch.get_loops(block)]
    if own and random.random() < 0.5:
        inner = sch.split(own[-1], random.choice([2, 4, 8]))[1]
        sch.bind(inner, "threadIdx.x") if random.random() < 0.5 else sch.vectorize(inner)
    if random.random() < 0.5:
        sch.pipeline(loop, random.randint(2, 3))


def random_mapping(kernel, random):
    """Its last steps are taken back if they ask for more than a GPU has."""
    sch = ks.Schedule(kernel)
    take_steps(sch, random, random.randint(0, 3), on_gpu=True)
    for action in (_bind, _share):
        for block in sch.get_blocks():
            if block in sch.get_blocks() and sch.get_loops(block) and random.random() < 0.8:
                with suppress(ks.ScheduleError):
                    action(sch, random, block)
    take_steps(sch, random, random.randint(0, 3), on_gpu=True)
    while True:
        try:
            ks.lower(sch, "cuda-sim")
            return sch
        except ks.ScheduleError:
            sch.undo()
