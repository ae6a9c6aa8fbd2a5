import gc
import json
import runpy
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kscript as ks
from calls.kernels import add, gather, poison, whole_numbers

DEVICES = ["cpu", "cuda-sim"]


@pytest.mark.parametrize("device", DEVICES)
def test_copies_kernels_and_host_functions_follow_one_another(device):
    transfers, compute = ks.Queue(device), ks.Queue(device)
    x, on_device, out = np.zeros(100, np.float32), ks.empty(100, "float32", device), poison(100)
    gate = threading.Event()
    transfers.submit(gate.wait)
    transfers.submit(x.fill, 3)
    uploaded = transfers.submit(ks.copy, on_device, x)
    added = compute.submit(add, on_device, on_device, c=on_device, after=[uploaded])
    transfers.submit(ks.copy, out, on_device, after=added)
    total = transfers.submit(out.sum)
    assert not added.done
    gate.set()
    assert (total.result(), added.done, added.result()) == (600, True, None)
    assert added.elapsed > 0


def test_queues_run_side_by_side():
    meeting = threading.Barrier(2, timeout=30)
    events = [ks.Queue().submit(meeting.wait) for _ in range(2)]
    assert {event.result() for event in events} == {0, 1}


def test_many_threads_submit_and_wait():
    def feed(name):
        for number in range(300):
            event = queue.submit(log.append, (name, number))
            if number % 7 == 0:
                event.wait()

    queue, log = ks.Queue(), []
    feeders = [threading.Thread(target=feed, args=(name,)) for name in "abc"]
    with queue:
        for step in (threading.Thread.start, threading.Thread.join):
            for feeder in feeders:
                step(feeder)
    for name in "abc":
        assert [number for who, number in log if who == name] == list(range(300))


@pytest.mark.parametrize("device", DEVICES)
def test_an_error_reaches_waiters_and_cancels_what_depends_on_it(device):
    first, second, ran = ks.Queue(device), ks.Queue(device), []
    failing = first.submit(gather, whole_numbers(3), np.array([5]), poison(1))
    child = second.submit(ran.append, "child", after=[failing])
    grandchild = first.submit(ran.append, "grandchild", after=[child])
    first.submit(ran.append, "unrelated").wait()
    for event in (failing, child, grandchild, failing):
        with pytest.raises(IndexError, match="5"):
            event.wait()
    assert (ran, failing.cancelled, grandchild.cancelled) == (["unrelated"], False, True)
    first.wait()


def test_an_error_that_nobody_waited_for_comes_out_of_the_queue():
    with pytest.raises(ZeroDivisionError), ks.Queue() as queue:
        queue.submit(divmod, 1, 0)
        queue.submit(divmod, 1, 1)


def test_arguments_live_until_the_task_is_done():
    queue, gate, x, out = ks.Queue(), threading.Event(), whole_numbers(5), poison(5)
    alive = weakref.ref(x)
    queue.submit(gate.wait)
    event = queue.submit(add, x, x, out)
    del x, queue
    gc.collect()
    with pytest.raises(TimeoutError):
        event.wait(timeout=0.001)
    assert alive() is not None
    gate.set()
    event.wait()
    gc.collect()
    assert alive() is None
    assert_array_equal(out, 2 * whole_numbers(5))


def test_mistakes_are_refused():
    queue = ks.Queue()
    with pytest.raises(TypeError, match="after takes the events"):
        queue.submit(print, after=[None])
    with pytest.raises(TypeError, match="kernel or a function"):
        queue.submit(None)
    with pytest.raises(RuntimeError, match="cannot wait for itself"):
        queue.submit(queue.wait).wait()


def test_timeline(tmp_path):
    first, second, x = ks.Queue(), ks.Queue(), whole_numbers(4)
    second.submit(add, x, x, poison(4), after=first.submit(np.sum, x)).wait()
    first.save_timeline(tmp_path / "trace.json", second)
    earlier, later = (
        row for row in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if row["ph"] == "X"
    )
    assert [(row["name"], row["tid"]) for row in (earlier, later)] == [("sum", 0), ("add", 1)]
    assert earlier["ts"] + earlier["dur"] <= later["ts"]


def test_tasks_finish_at_exit_and_stay_out_of_a_forked_child(python):
    script = """
        import os, threading, time, warnings
        import kscript as ks

        warnings.simplefilter("ignore", DeprecationWarning)
        queue, gate = ks.Queue(), threading.Event()
        blocked = queue.submit(gate.wait)
        if not os.fork():
            try:
                blocked.wait()
            except RuntimeError:
                queue.submit(print, "child", flush=True).wait()
            os._exit(0)
        os.wait()
        gate.set()
        queue.submit(time.sleep, 0.1)
        queue.submit(print, "last")
    """
    assert python(script).split() == ["child", "last"]


def test_the_example_of_overlapping_batches(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "overlap_batches.py"))
    example["main"](tmp_path / "timeline.json")
    names = [event["name"] for event in json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]]
    assert names.count("decode") == names.count("dense_relu") == example["BATCHES"]


def test_ctrl_c_in_a_wait_leaves_a_task_that_has_not_begun(monkeypatch):
    def interrupted(event, timeout=None):
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        block(event, timeout)

    gate, block = threading.Event(), ks.Event._block
    later = ks.Queue().submit(abs, -7, after=ks.Queue().submit(gate.wait, 60))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ks.Event, "_block", interrupted)
        later.wait()
    gate.set()
    assert later.result() == 7


def test_an_error_that_nothing_waits_for_is_logged(python):
    script = """
        import logging, sys
        import kscript as ks

        logging.basicConfig(stream=sys.stdout)
        ks.Queue().submit(divmod, 1, 0)
    """
    assert "ZeroDivisionError" in python(script)
