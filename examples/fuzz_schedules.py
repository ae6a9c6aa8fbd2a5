"""Random kernels under random schedules, compiled, run and compared with `py_func`.

    python examples/fuzz_schedules.py --schedules 20000

Each kernel runs in a process of its own, so a crash or a hang is reported like any other failure. A failure is
repeated by `--first-seed SEED --schedules 1`. This needs a checkout, since the generator is part of the tests.
"""

import argparse
import multiprocessing
import random
import sys
import time
import traceback
from collections import Counter
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import kscript as ks
from kscript.testing.checking import Untestable
from random_kernels import random_kernel
from random_schedules import survey

SCHEDULES_PER_KERNEL = 16
RICH_EVERY = 5  # kernels; a rich one has every type and statement, and fewer stages
TIME_LIMIT = 600  # seconds for one kernel


def kernel_text(seed):
    return random_kernel(random.Random(seed), rich=seed % RICH_EVERY == 0)


def random_traces(kernel, seed):
    return survey(kernel, seed, SCHEDULES_PER_KERNEL)


def automatic_traces(kernel, seed):
    ks.testing.check(kernel, max_examples=30, seed=seed)
    return [ks.auto_schedule(kernel).trace]


def try_kernel(checked_traces, seed, pipe):
    """Sends the primitives of each schedule that passed, or a failure's text."""
    try:
        traces = checked_traces(ks.parse(kernel_text(seed)), seed)
        pipe.send([[step.primitive for step in trace] for trace in traces if trace])
    except Untestable:
        pipe.send([])
    except Exception:
        pipe.send(traceback.format_exc())


def isolated(checked_traces, seed):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=try_kernel, args=(checked_traces, seed, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(TIME_LIMIT) else "It did not finish."
    except EOFError:
        return "The process died."
    finally:
        process.kill()
        process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--schedules", type=int, default=200, help="stop once this many have run")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="or after this long")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--automatic", action="store_true", help="check each kernel's automatic schedules instead")
    options = parser.parse_args()

    survey(ks.parse("def warm(x: ks.float32[:]):\n    for i in range(len(x)):\n        x[i] += 1"), seed=0, count=2)
    accepted, schedules, failures, start = Counter(), 0, 0, time.monotonic()
    for seed in count(options.first_seed):
        if isinstance(outcome := isolated(automatic_traces if options.automatic else random_traces, seed), str):
            failures += 1
            print(f"seed {seed} fails:\n{outcome}\n{kernel_text(seed)}", flush=True)
        else:
            schedules += len(outcome)
            accepted.update(primitive for steps in outcome for primitive in steps)
        if schedules + failures >= options.schedules or time.monotonic() - start > options.seconds:
            break
    print(
        f"seeds {options.first_seed} to {seed}: {schedules} schedules of {accepted.total()} steps, {failures} failures"
    )
    print(", ".join(f"{primitive} {times}" for primitive, times in accepted.most_common()))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
