"""Real searches. Their spaces are small, so they end long before their budgets."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import kscript as ks
from kscript.tune.report import Progress

M, N = ks.sizes("M N")
AMPLE = {"budget": 3000}


@ks.kernel
def bump(a: ks.float32[N], x: ks.float32[N], *, step: float = 1.0):
    for i in range(N):
        a[i] += x[i] * step


@ks.kernel
def double(x: ks.int32[N], out: ks.int32[N]):
    for i in range(N):
        out[i] = 2 * x[i]


@ks.kernel
def double_but_the_last(x: ks.int32[N], out: ks.int32[N]):
    for i in range(N - 1):
        out[i] = 2 * x[i]


def in_strips(sch, width):
    sch.vectorize(sch.split("i", width)[1])


def workers():
    children = (each.info for each in psutil.process_iter(["ppid", "cmdline"]) if each.info["ppid"] == os.getpid())
    return [child for child in children if "kscript.tune.worker" in (child["cmdline"] or ())]


def test_the_rules_knobs_are_searched_and_the_arguments_are_untouched(rng, capsys, tmp_path):
    a, x = rng.random((2, 20_000), np.float32)
    before = a.copy()
    best = ks.tune(bump, a, x, step=3.0, progress=True, **AMPLE)
    assert isinstance(best, ks.Schedule) and not workers()
    np.testing.assert_array_equal(a, before)

    best.build()(a, x, step=3.0)
    np.testing.assert_array_equal(a, before + x * 3)
    bump(a, x)
    np.testing.assert_array_equal(a, before + x * 3 + x)

    tuning, [record] = best.tuning, ks.tuning_records(bump)
    assert {trial.status for trial in tuning.trials} - {"duplicate"} == {"ok"}
    assert tuning.speedup >= 1 and tuning.stored and not tuning.interrupted
    assert record.sizes == {"N": 20_000} and ks.Trace.from_json(record.trace) == best.trace
    assert ks.auto_schedule(bump, sizes={"N": 20_000}).trace == best.trace
    assert "trials, best" in capsys.readouterr().err

    figure = pytest.importorskip("matplotlib.figure").Figure()
    curve = tuning.plot(figure.subplots()).lines[0].get_ydata()
    assert sorted(curve) == list(curve) and curve[-1] == max(trial.speedup or 0 for trial in tuning.trials)
    figure.savefig(tmp_path / "convergence.png")


def test_a_bad_candidate_costs_only_its_own_trial(one_worker):
    def schedule(sch, fate):
        if fate == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if fate == "hang" and 0 < signal.getitimer(signal.ITIMER_REAL)[0] <= 200:
            signal.setitimer(signal.ITIMER_REAL, 0.01)  # brings the worker's own alarm forward
            time.sleep(200)
        if fate == "wrong":
            return ks.Schedule(double_but_the_last)
        return in_strips(sch, {"refused": -1, "fine": 8}[fate])

    x = np.arange(1000, dtype=np.int32)
    fates = {"fate": ["refused", "fine", "wrong", "crash", "hang"]}
    best = ks.tune(double, x, 2 * x, schedule=schedule, choices=fates, executor=one_worker, timeout=200, **AMPLE)
    trials = {trial.choices["fate"]: trial for trial in best.tuning.trials}
    statuses = [trials[fate].status for fate in fates["fate"]]
    assert statuses == ["failed", "ok", "wrong", "crashed", "timeout"]
    assert "out is wrong: 1 cells" in trials["wrong"].reason and "Segmentation fault" in trials["crash"].reason
    assert best.tuning.choices == {"fate": "fine"} and len(best.trace) == 2 and not workers()


def test_when_no_schedule_works_the_first_reason_is_shown(one_worker):
    x = np.arange(8, dtype=np.int32)
    with pytest.raises(ks.ScheduleError, match=r"(?s)none of the 2 .*width=.*cannot split"):
        ks.tune(double, x, x.copy(), schedule=in_strips, choices={"width": [0, -1]}, executor=one_worker, **AMPLE)


def test_an_error_of_the_kernel_itself_reaches_the_caller(one_worker):
    @ks.kernel
    def pick(x: ks.float32[N], index: ks.int32[M], out: ks.float32[M]):
        for i in range(M):
            out[i] = x[index[i]]

    with pytest.raises(IndexError, match="99"):
        ks.tune(pick, np.ones(4, "f"), np.int32([0, 99]), np.ones(2, "f"), executor=one_worker, **AMPLE)


def test_inferred_types_returned_parameters_and_strided_arrays_in_place(one_worker):
    @ks.kernel
    def negate(x, out):
        for i in range(len(x)):
            out[i] = -x[i]
        return out

    x = np.arange(6000.0)[::-3]
    expected = -x
    best = ks.tune(negate, x, x, schedule=in_strips, choices={"width": [4, 8]}, executor=one_worker, **AMPLE)
    assert [trial.status for trial in best.tuning.trials] == ["ok", "ok"]
    assert len(ks.tuning_records(negate.specialize(x, x))) == 1
    np.testing.assert_array_equal(best.build()(x, np.empty_like(x)), expected)
    np.testing.assert_array_equal(negate(x, x), expected)


def test_ctrl_c_gives_the_best_so_far(one_worker, monkeypatch):
    def interrupt_once(bar, elapsed, trials, best):
        if trials >= 2:
            monkeypatch.undo()
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Progress, "show", interrupt_once)
    x, out, widths = np.arange(1000, dtype=np.int32), np.zeros(1000, np.int32), {"width": range(2, 200)}
    best = ks.tune(double, x, out, schedule=in_strips, choices=widths, executor=one_worker, **AMPLE)
    assert best.tuning.interrupted and len(best.tuning.trials) < 20 and not workers()
    assert best.tuning.choices in [trial.choices for trial in best.tuning.trials]
    best.build()(x, out)
    np.testing.assert_array_equal(out, 2 * x)


def test_a_budget_too_short_for_a_trial_gives_the_default():
    x, threads = np.arange(10, dtype=np.int32), threading.active_count()
    best = ks.tune(double, x, x.copy(), budget=1e-9)
    assert best.trace == ks.auto_schedule(double, sizes={"N": 10}).trace
    assert best.tuning.seconds is None and not ks.tuning_records()
    assert not workers() and threading.active_count() <= threads + 1


def test_gpu_schedules_are_tuned_on_arrays_of_the_device(one_worker):
    def bound(sch, threads):
        for loop, axis in zip(sch.split("i", threads), ("blockIdx.x", "threadIdx.x"), strict=True):
            sch.bind(loop, axis)

    x = np.arange(100, dtype=np.int32)
    given, out = ks.array(x, "cuda-sim"), ks.array(x, "cuda-sim")
    options = {"schedule": bound, "choices": {"threads": [32, 64, 4096]}, "executor": one_worker}
    best = ks.tune(double, given, out, target="cuda-sim", **options, **AMPLE)
    statuses = {trial.choices["threads"]: trial.status for trial in best.tuning.trials}
    assert statuses == {32: "ok", 64: "ok", 4096: "failed"}
    np.testing.assert_array_equal(out.numpy(), x)
    best.build("cuda-sim")(given, out)
    np.testing.assert_array_equal(out.numpy(), 2 * x)
    assert ks.tuning_records()[0].machine.startswith("cuda-sim")


def test_a_dask_cluster_of_unlike_machines_has_one_search_for_each(monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.delenv("KSCRIPT_NUM_THREADS", raising=False)
    x, widths = np.arange(1000, dtype=np.int32), [4, 8, 16, 32]
    cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, distributed.Client(cluster) as client:
        for threads, address in enumerate(client.nthreads(), 3):
            client.run(lambda n: os.environ.update(KSCRIPT_NUM_THREADS=str(n)), threads, workers=[address])
        with pytest.raises(TypeError, match="get_executor"):
            ks.tune(double, x, x.copy(), executor=client)
        options = {"schedule": in_strips, "choices": {"width": widths}, "executor": client.get_executor()}
        tuning = ks.tune(double, x, x.copy(), **options, **AMPLE).tuning
    machines = [record.machine for record in ks.tuning_records(double)]
    assert [machine.split(", ")[1] for machine in machines] == ["3 threads", "4 threads"]
    for machine in machines:
        assert sorted(trial.choices["width"] for trial in tuning.trials if trial.machine == machine) == widths


def test_an_executor_that_runs_nothing_is_reported():
    class Refusing(ThreadPoolExecutor):
        def submit(self, *_):
            return super().submit(open, "/no/such/file")

    x = np.arange(10, dtype=np.int32)
    with Refusing() as executor, pytest.raises(FileNotFoundError):
        ks.tune(double, x, x.copy(), executor=executor, **AMPLE)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"budget": 0}, ValueError, "budget must be a positive"),
        ({"budget": float("nan")}, ValueError, "budget must be a positive"),
        ({"budget": "10"}, TypeError, "budget must be a number"),
        ({"budgte": 1}, TypeError, "no parameter 'budgte'"),
        ({"target": "tpu"}, ValueError, "unknown target"),
        ({"executor": 4}, TypeError, "Executor"),
        ({"choices": {"width": [1]}}, TypeError, "schedule="),
        ({"schedule": in_strips, "choices": {"wide": [1]}}, TypeError, r"schedule\(sch, wide=...\)"),
        ({"schedule": in_strips, "choices": {"width": []}}, ValueError, "width is empty"),
        ({"schedule": in_strips, "choices": {"width": 8}}, TypeError, "must be a list"),
        ({"schedule": in_strips, "choices": {"width": [threading.Lock()]}}, TypeError, "cannot be sent"),
        ({"out": np.zeros(9, np.int32)}, ValueError, "out must have shape"),
        ({"out": np.zeros(8)}, TypeError, "out must be an array of int32"),
    ],
)
def test_mistakes_are_named_before_any_work(options, error, words):
    with pytest.raises(error, match=words):
        ks.tune(double, np.zeros(8, np.int32), **{"out": np.zeros(8, np.int32)} | options)
