"""Time schedule steps, proofs included: in the lessons, in a tangle of fuses and splits, and in long pipelines."""

import itertools
import random
import runpy
import statistics
import time
from contextlib import suppress
from pathlib import Path

import kscript as ks
from harness import format_time

LESSONS = sorted(Path(__file__).parents[1].glob("lessons/*.py"))
TANGLE_STEPS = 60


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def replay(schedule):
    """The time of each step, on a kernel parsed afresh so that no analysis is remembered."""
    fresh, trace = ks.Schedule(ks.parse(schedule.original.script())), schedule.trace
    return [seconds(trace[step : step + 1].apply, fresh) for step in range(len(trace))]


def tangle(kernel, seed):
    rng, sch = random.Random(seed), ks.Schedule(kernel)
    (block,) = sch.get_blocks()

    def step():
        loops = sch.get_loops(block)
        at = rng.randrange(len(loops))
        with suppress(ks.ScheduleError):
            if at and rng.random() < 0.6:
                sch.fuse(loops[at - 1], loops[at])
            else:
                sch.split(loops[at], rng.choice([2, 3, 5, 8]))

    return [seconds(step) for _ in range(TANGLE_STEPS)]


def pipeline(stages):
    """Parse a chain of stages, and compute each inside a tile of the last."""
    names = ["x", *(f"t{stage}" for stage in range(1, stages)), "out"]
    lines = ["def chain(x: ks.float32[N], out: ks.float32[N]):"]
    lines += [f"    {name} = ks.alloc_buffer((N,))" for name in names[1:-1]]
    for source, name in itertools.pairwise(names):
        lines += ["    for i in range(N):", f"        {name}[i] = {source}[i] * 0.5 + 1.0"]
    sch = ks.Schedule(ks.parse("\n".join(lines), {"N": ks.sizes("N")[0]}))
    outer, _ = sch.split(sch.get_loops("out")[0], 64)
    for name in reversed(names[1:-1]):
        sch.compute_at(name, outer)
    sch.parallel(outer)


def report(label, times):
    print(f"| {label} | {len(times)} | {format_time(statistics.median(times))} | {format_time(max(times))} |")


def main():
    lessons = {path.stem: runpy.run_path(str(path)) for path in LESSONS}
    print("| Schedule | Steps | Median | Worst |\n|---|---|---|---|")
    everything = []
    for name, lesson in lessons.items():
        times = [step for key, schedule in lesson.items() if key.endswith("schedule") for step in replay(schedule())]
        report(name, times)
        everything += times
    report("all lessons", everything)
    report("tangles", [step for seed in range(3) for step in tangle(lessons["04_packed_matmul"]["matmul"], seed)])
    short, long = (min(seconds(pipeline, stages) for _ in range(3)) for stages in (5, 50))
    print(
        f"\nScheduling 5 stages takes {format_time(short)}, and 50 take {format_time(long)}: {long / short:.0f} times."
    )


if __name__ == "__main__":
    main()
