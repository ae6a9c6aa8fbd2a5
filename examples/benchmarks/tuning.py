"""Measure `ks.tune`. It runs with a cache of its own, so it neither uses nor leaves tuning records.

python examples/benchmarks/tuning.py workloads [KERNELS] [--budget 3]   what tuning gains, and by which knobs
python examples/benchmarks/tuning.py metaschedule                       matmul 512, beside 100 s of TVM's tuner
python examples/benchmarks/tuning.py searches                           its search beside Optuna's and a random one
"""

import argparse
import functools
import math
import os
import random
import statistics
import tempfile
import time
from contextlib import suppress

import harness
import kscript as ks
from kscript.tune.search import Search
from run import select
from suite import CASES

MATMUL = CASES["matmul"].at(M=512, K=512, N=512)
TILES = {"rows": [1, 2, 3, 4, 6, 8], "width": [8, 16, 24, 32, 64], "depth": [1, 2, 4], "packed": [False, True]}
SEARCH_SECONDS, SEARCH_SEEDS = (1, 2, 4, 8), 20


def tuned(workload, budget):
    """The report, the seconds that it took, and calls of the default and of the tuned kernel."""
    kernel, arguments = workload.case.kernel, workload.arguments()
    ks.clear_tuning()
    default = ks.auto_schedule(kernel, sizes=workload.sizes).build()
    started = time.perf_counter()
    tuning = ks.tune(kernel, *arguments, budget=budget).tuning
    calls = {"default": functools.partial(default, *arguments), "tuned": functools.partial(kernel, *arguments)}
    return tuning, time.perf_counter() - started, calls


def workloads(options):
    print("| Workload | Trials | Seconds | Default | Claimed | Timed again | Knobs |\n|---|---|---|---|---|---|---|")
    for workload in select(options.kernels, None):
        tuning, seconds, calls = tuned(workload, options.budget)
        times = harness.race(calls, 0.15)
        gains = f"{tuning.speedup:.2f}x | {times['default'] / times['tuned']:.2f}x"
        effort = f"{len(tuning.trials)} | {seconds:.1f} | {harness.format_time(times['default'])}"
        print(f"| {workload.label} | {effort} | {gains} | {tuning.choices or ''} |", flush=True)


def by_metaschedule(seconds):
    """Its best call, its trials and its seconds. It stops after the batch in which the time runs out."""
    import tvm
    import tvm.s_tir.tensor_intrin  # slow to import, which should not count against it
    import xgboost  # noqa: F401 - its cost model, which it would miss only after the first batch
    from tvm import te
    from tvm.s_tir import meta_schedule as ms

    import by_tvm

    @tvm.ir.utils.derived_object
    class Deadline(ms.measure_callback.PyMeasureCallback):
        def apply(self, *_):
            if time.perf_counter() - started > seconds:
                raise RuntimeError("the time is up")  # TVM turns other kinds into this one.

    size = MATMUL.sizes["M"]
    A, B, k = te.placeholder((size, size)), te.placeholder((size, size)), te.reduce_axis((0, size))
    function = te.create_prim_func([A, B, te.compute(A.shape, lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), "C")])
    cores = ks.get_num_threads()
    target = tvm.target.Target({**by_tvm.TARGET.export(), "num-cores": cores})
    database, started = ms.database.MemoryDatabase(), time.perf_counter()
    callbacks = [*ms.MeasureCallback.create("default"), Deadline()]
    with tempfile.TemporaryDirectory() as folder, suppress(RuntimeError):
        settings = {"num_trials_per_iter": 16, "measure_callbacks": callbacks, "num_tuning_cores": cores}
        builder = ms.builder.LocalBuilder(max_workers=cores, timeout_sec=300)  # Its workers are slow to start.
        ms.tune_tir(function, target, folder, 10_000, database=database, builder=builder, **settings)
    elapsed = time.perf_counter() - started
    assert elapsed > seconds, "MetaSchedule failed before its time was up"
    call, output = by_tvm.prepared(ms.tir_integration.compile_tir(database, function, target), *MATMUL.arguments())
    return call, output, len(database), elapsed


def metaschedule(options):
    tuning, seconds, calls = tuned(MATMUL, options.budget)
    calls["MetaSchedule"], output, trials, elapsed = by_metaschedule(options.peer_seconds)
    times = harness.race(calls, 0.9)
    a, b, c = calls["tuned"].args
    harness.check("kscript", c, a @ b)
    harness.check("MetaSchedule", output, a @ b)
    efforts = {"default": None, "tuned": (len(tuning.trials), seconds), "MetaSchedule": (trials, elapsed)}
    for name, effort in efforts.items():
        cost = f", after {effort[0]} trials in {effort[1]:.1f} s ({effort[1] / effort[0]:.3f} s each)" if effort else ""
        print(f"{name}: {MATMUL.work / times[name] / 1e9:.0f} GFLOP/s{cost}")
    print(f"tuned over MetaSchedule: {times['MetaSchedule'] / times['tuned']:.2f}x")


def tiled(sch, rows, width, depth, packed):
    i, j, k = sch.get_loops("C")
    (io, ii), (jo, ji), (ko, ki) = sch.split(i, rows), sch.split(j, width), sch.split(k, depth)
    sch.reorder(jo, io, ko, ki, ii, ji)
    if packed:
        sch.compute_at(sch.cache_read("C", "B", "local"), jo)
    sch.parallel(jo)
    sch.unroll(ki)
    sch.unroll(ii)
    sch.vectorize(ji)


def own_search(ratio_at, seed):
    offered = {name: tuple(range(len(values))) for name, values in TILES.items()}
    search = Search(offered, is_timed=False, seed=seed)
    while (point := search.propose()) is not None:
        yield (key := tuple(point.get(name, 0) for name in TILES))
        search.tell(point, ratio_at[key], point, offered)


def random_search(ratio_at, seed):
    yield from random.Random(seed).sample(list(ratio_at), len(ratio_at))


def optuna_search(ratio_at, seed):
    import optuna

    optuna.logging.disable_default_handler()
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.enqueue_trial(dict.fromkeys(TILES, 0))
    for _ in ratio_at:
        trial = study.ask()
        yield (key := tuple(trial.suggest_int(name, 0, len(values) - 1) for name, values in TILES.items()))
        study.tell(trial, math.log(ratio_at[key]))


def replay(search, ratio_at, trial_seconds, budget):
    """The best ratio that a search reaches. Its own time counts, and a point that it repeats is free."""
    seen, started = set(), time.process_time()
    for key in search:
        if time.process_time() - started + trial_seconds * len(seen | {key}) > budget:
            break
        seen.add(key)
    return min(map(ratio_at.get, seen), default=math.inf)


def searches(options):
    """Time every point of one space once, and then run each search on that table."""
    tuning = ks.tune(MATMUL.case.kernel, *MATMUL.arguments(), schedule=tiled, choices=TILES, budget=600).tuning
    ratio_at = {
        tuple(values.index(trial.choices[name]) for name, values in TILES.items()): 1 / (trial.speedup or 0.001)
        for trial in tuning.trials
    }
    cost, best = tuning.trials[-1].elapsed / len(ratio_at), min(ratio_at.values())
    print(f"{len(ratio_at)} points at {cost:.3f} s. The share of the best speed, as a mean of {SEARCH_SEEDS} seeds:")
    for search in (own_search, random_search, *[optuna_search] * harness.installed("optuna")):
        next(search(ratio_at, 0))  # for its imports
        for budget in SEARCH_SECONDS:
            reached = (replay(search(ratio_at, seed), ratio_at, cost, budget) for seed in range(SEARCH_SEEDS))
            print(f"{search.__name__} after {budget} s: {statistics.mean(best / ratio for ratio in reached):.0%}")


def main():
    parts = {part.__name__: part for part in (workloads, metaschedule, searches)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("kernels", nargs="*", help="as for run.py")
    parser.add_argument("--budget", type=float, default=10)
    parser.add_argument("--peer-seconds", type=float, default=100)
    options = parser.parse_intermixed_args()
    print(harness.describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KSCRIPT_CACHE_DIR"] = folder
        parts[options.part](options)


if __name__ == "__main__":
    main()
