"""Time the lessons' hand schedules, compiled once for all sizes, beside numpy and Halide's hand schedules."""

import dataclasses
import runpy
from pathlib import Path

import harness
from run import measure
from suite import STANDARD

LESSONS = Path(__file__).parents[1] / "lessons"
SCHEDULES = [
    ("matmul", "04_packed_matmul", "schedule"),
    ("blur", "11_blur", "tiled_schedule"),
    ("blur", "11_blur", "sliding_schedule"),
]


def main():
    peers = ["numpy", *filter(harness.installed, ["halide"])]
    print(harness.describe_machine(), end="\n\n")
    table = harness.Table(peers, "Lesson")
    for name, lesson, schedule in SCHEDULES:
        compiled = runpy.run_path(str(LESSONS / f"{lesson}.py"))[schedule]().build()
        for workload in (workload for workload in STANDARD if workload.case.name == name):
            by_hand = dataclasses.replace(workload.case, kernel=compiled).at(**workload.sizes)
            table.add(f"{workload.label} {schedule.removesuffix('schedule').rstrip('_')}", measure(by_hand, peers, 0.5))


if __name__ == "__main__":
    main()
