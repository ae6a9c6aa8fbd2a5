import copy
import gc
import pickle
import weakref

import pytest
from numpy.testing import assert_array_equal

import kscript as ks
from calls.kernels import add, poison, whole_numbers


def scheduled():
    sch = ks.Schedule(add)
    sch.vectorize(sch.split("i", 4)[1])
    return sch.build()


@pytest.mark.parametrize("make", [lambda: add, lambda: ks.build(add), scheduled])
@pytest.mark.parametrize("duplicate", [lambda thing: pickle.loads(pickle.dumps(thing)), copy.copy, copy.deepcopy])
def test_copies_run_without_their_original(make, duplicate):
    original, x, out = make(), whole_numbers(9), poison(9)
    original(x, x, poison(9))
    twin = duplicate(original)
    del original
    twin(x, x, out)
    assert_array_equal(out, 2 * x)


def test_a_dropped_kernel_is_freed():
    kernel = ks.parse("def one():\n    return 1")
    assert (kernel(), kernel()) == (1, 1)
    alive = [weakref.ref(kernel), weakref.ref(kernel.for_device("cpu").dense_code())]
    del kernel
    gc.collect()
    assert [each() for each in alive] == [None, None]


WORKERS = """
    import warnings
    import numpy as np
    import kscript as ks

    warnings.simplefilter("ignore", DeprecationWarning)

    @ks.kernel
    def squared(x: ks.float64[:]):
        out = np.empty_like(x)
        for i in ks.parallel(len(x)):
            out[i] = x[i] * x[i]
        return out

    if __name__ == "__main__":
        x = np.arange(1_200_000.0)
        parts, built = np.split(x, 2), ks.build(squared)
        squared(x)
        {}
        print([np.array_equal(np.concatenate(result), x * x) for result in results])
"""
POOL = """
        import multiprocessing
        with multiprocessing.get_context("{}").Pool(1) as pool:
            results = [pool.map(function, parts) for function in (squared, built)]
"""
JOBLIB = """
        from joblib import Parallel, delayed
        results = [Parallel(2)(map(delayed(function), parts)) for function in (squared, built)]
"""
DASK = """
        import dask.array, distributed
        options = dict(host="127.0.0.1", dashboard_address="127.0.0.1:0", worker_dashboard_address="127.0.0.1:0")
        options.update(scheduler_kwargs={"dashboard": False}, silence_logs=50)
        with distributed.LocalCluster(n_workers=1, **options) as cluster, distributed.Client(cluster):
            blocks = dask.array.arange(len(x), dtype=float, chunks=600_000)
            results = [[blocks.map_blocks(function).compute()] for function in (squared, built)]
"""


@pytest.mark.parametrize(
    ("library", "code"),
    [("os", POOL.format("fork")), ("os", POOL.format("spawn")), ("joblib", JOBLIB), ("distributed", DASK)],
    ids=["fork", "spawn", "joblib", "dask"],
)
def test_kernels_run_in_workers(python, library, code):
    pytest.importorskip(library)
    assert python(WORKERS.format(code)) == "[True, True]"


def test_the_interpreter_exits_while_a_daemon_thread_calls(python):
    script = """
        import threading
        import numpy as np
        from calls.kernels import count_up

        def forever(a):
            while True:
                count_up(a)
                started.set()

        started = threading.Event()
        threading.Thread(target=forever, args=(np.zeros(2_000_000, np.int64),), daemon=True).start()
        print(started.wait())
    """
    assert python(script) == "True"


def test_importing_loads_neither_llvm_nor_the_parser(python):
    script = """
        import sys
        import kscript as ks

        print([name for name in ("llvmlite.binding", "islpy", "kscript.ir.nodes") if name in sys.modules])
        import kscript.lower.pipeline
        print(callable(ks.lower), all(hasattr(ks, name) for name in ks.__all__))
    """
    assert python(script).splitlines() == ["[]", "True True"]
