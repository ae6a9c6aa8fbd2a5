"""`ks.List` and `ks.Dict` behave as Python's list and dict do, outside kernels and in them."""

import copy
import gc
import pickle
import weakref
from collections import Counter

import numpy as np
import pytest

import kscript as ks
from kscript.driver import storage
from kscript.driver.threads import forced_threads
from language.support import assert_same, parse, refusal, run


@ks.kernel
def positives(a):
    kept = ks.List()
    for x in a:
        if x > 0:
            kept.append(x)
    return kept


@ks.kernel
def count(keys):
    counts = {}
    for key in keys:
        counts[key] = counts.get(key, 0) + 1
    return counts


def outcome(action, *args):
    try:
        return action(*args)
    except (IndexError, KeyError, ValueError) as error:
        return type(error)


LIST_ACTIONS = [
    "c.append(v)",
    "c.append(k)",
    "c.insert(k, v)",
    "c[k] = v",
    "c[k] += v",
    "r = c[k]",
    "r = c.pop(k)",
    "del c[k]",
    "r = int(v in c)",
    "c.extend((k, v))",
]
DICT_ACTIONS = [
    "c[k] = v",
    "c[k * 1024] = v",
    "c[k] += v",
    "r = c[k]",
    "r = c.get(k, -1)",
    "r = c.pop(k, -1)",
    "del c[k]",
    "r = int(k in c)",
    "r = c.setdefault(k, v)",
]


@pytest.mark.parametrize(("plain", "kind", "actions"), [(list, ks.List, LIST_ACTIONS), (dict, ks.Dict, DICT_ACTIONS)])
def test_random_operations_match_pythons(rng, plain, kind, actions):
    cases = "".join(f"    if action == {n}:\n        {action}\n" for n, action in enumerate([*actions, "c.clear()"]))
    text, scope = f"def f(c, action, k, v):\n    r = 0\n{cases}    return r", {}
    exec(text, scope)
    kernel, model, from_python, from_kernel = parse(text), plain(), kind(), kind()
    for step in range(1500):
        args = (
            len(actions) if step % 700 == 699 else int(rng.integers(len(actions))),
            *rng.integers(-40, 40, 2).tolist(),
        )
        expected = outcome(scope["f"], model, *args)
        assert outcome(scope["f"], from_python, *args) == outcome(kernel, from_kernel, *args) == expected
    assert list(from_python) == list(from_kernel) == list(model)
    assert from_python == from_kernel == model
    run(kernel, from_kernel, 0, 1, 2)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8, np.uint64, np.bool_])
def test_filter_and_count(rng, dtype):
    a = rng.integers(-50, 50, 3000).astype(dtype)
    assert_same(np.array(run(positives, a)), a[a > 0])
    assert list(run(count, a).items()) == list(Counter(a.tolist()).items())
    assert positives(a[:0]) == [] and count(a[:0]) == {}


def test_python_side():
    items = ks.List([3, 1, 2.5])
    items.sort()
    items[1:2] = [7, 8]
    del items[:1]
    assert (repr(items), items[::-1], items + ks.List([1])) == (
        "ks.List[float64]([7.0, 8.0, 3.0])",
        [3, 8, 7],
        [7, 8, 3, 1],
    )
    table = ks.Dict[ks.float32, ks.uint8]({-0.0: 1, 0.1: 2, 5: 3})
    assert (table[0], table[0.1], table.popitem(), "x" in table) == (1, 2, (5, 3), False)
    for container in (items, table, ks.List()):
        for twin in (copy.copy(container), pickle.loads(pickle.dumps(container))):
            assert (type(twin), twin) == (type(container), container)
            twin.clear()
    assert len(items) == 3


def test_a_wrong_element_changes_nothing():
    items, table = ks.List[ks.int8]([1]), ks.Dict({1: 2})
    for error, action in [
        (TypeError, lambda: items.append(1.5)),
        (TypeError, lambda: items.extend([2, "x"])),
        (OverflowError, lambda: items.extend(np.array([2, 300]))),
        (TypeError, lambda: table.update({1.5: 1})),
        (TypeError, lambda: table.update({7: None})),
        (TypeError, lambda: parse("def f(c: ks.List[ks.int64]):\n    c.append(1)")(items)),
        (TypeError, lambda: parse("def f(c):\n    c.append(0.5)")(items)),
    ]:
        with pytest.raises(error):
            action()
    assert (items, table) == ([1], {1: 2})


def test_types_follow_from_use():
    @ks.kernel
    def group(keys, values, seen):
        sums = ks.Dict()
        for key, value in zip(keys, values, strict=True):
            if key not in sums:
                sums[key] = 0
                seen.append(value)
            sums[key] += value
        return sums

    seen = ks.List()
    sums = group(np.int32([5, 6, 5]), np.float32([0.5, 1, 2]), seen)
    assert (type(sums), type(seen)) == (ks.Dict[ks.int32, ks.float64], ks.List[ks.float32])
    assert (sums, seen) == ({5: 2.5, 6: 1}, [0.5, 1])
    assert "takes int64" in refusal("def f():\n    c = []\n    c.append(1)\n    c.append(1.5)").message


def test_loops_copies_and_conversions():
    @ks.kernel
    def explore(parents, weights):
        queue, sizes = ks.List([0]), ks.List.empty_list(ks.int16)
        for node in queue:
            children: ks.List[ks.int32] = []
            for child, parent in enumerate(parents):
                if parent == node:
                    children.append(child)
            queue.extend(children)
            sizes.append(len(children))
        heavy = weights.copy()
        for key, weight in weights.items():
            if weight < 1:
                del heavy[key]
        return np.array(queue), sum(sizes), heavy, weights

    weights = ks.Dict({1: 0.5, 2: 2.0, 3: 4.0})
    order, edges, heavy, same = run(explore, np.array([-1, 3, 0, 0, 2]), weights)
    assert (order.tolist(), edges, heavy) == ([0, 2, 3, 4, 1], 4, {2: 2, 3: 4})
    assert same is weights and len(weights) == 3


def test_plain_lists_are_copied_in_and_out():
    items = [1, 2]
    run(parse("def f(c):\n    c.append(c[0] + c[-1])"), items)
    assert items == [1, 2, 3]


def test_a_dict_must_not_change_size_in_a_loop_over_it():
    with pytest.raises(RuntimeError, match="changed size"):
        parse("def f(d):\n    for key in d:\n        d[key + 1] = 0")(ks.Dict({1: 1}))


def test_one_container_cannot_be_both_input_and_output():
    items = ks.List([1])
    with pytest.raises(ValueError, match="one container"):
        parse("def f(a, b):\n    b.extend(a)")(items, items)


def test_lookups_run_in_parallel_and_changes_never_do():
    text = """
    def f(keys: ks.int64[N], table: ks.Dict[ks.int64, ks.float32], out: ks.float32[N]):
        for i in {}(N):
            {}
    """
    keys, table, out = np.arange(5000) % 7, ks.Dict[ks.int64, ks.float32]({1: 10, 3: 30}), np.empty(5000, np.float32)
    for loop in ("range", "ks.parallel", "ks.vectorized"):
        with forced_threads():
            parse(text.format(loop, "out[i] = table[keys[i]] if keys[i] in table else -1"))(keys, table, out)
            with pytest.raises(KeyError, match="is not in table"):
                parse(text.format(loop, "out[i] = table[keys[i]]"))(keys, table, out.copy())
        assert out.tolist() == [table.get(key, -1) for key in keys.tolist()]
    for loop in ("ks.parallel", "ks.vectorized"):
        with pytest.raises(ks.Error, match="table"):
            parse(text.format(loop, "table[i] = 1"))(keys, table, out)


def test_nothing_outlives_a_call_that_fails(monkeypatch):
    made, start = weakref.WeakSet(), storage.Storage.__init__
    monkeypatch.setattr(ks.List, "_spares", [])
    monkeypatch.setattr(storage.Storage, "__init__", lambda self: made.add(self) or start(self))
    kernel = parse("def f(a):\n    c = ks.List(a)\n    return c[100], c")
    kept = kernel(np.arange(101))
    with pytest.raises(IndexError, match="index 100"):
        kernel(np.arange(50))
    gc.collect()
    assert set(made) == {kept[1].storage, *ks.List._spares}
    assert (len(made), ks.List(), len(kept[1])) == (2, [], 101)


def test_a_finalizer_in_a_cycle_reads_no_freed_memory():
    seen = []

    class Owner:
        def __del__(self):
            seen.extend(list(each) for each in self.containers)

    containers = ks.List(range(100_000)), ks.Dict({1: 2})
    owner = Owner()
    owner.containers, owner.cycle = containers, owner
    del owner, containers
    gc.collect()
    assert seen[0] in ([], list(range(100_000))) and seen[1] in ([], [1])


def test_a_gpu_refuses_containers():
    with pytest.raises(ks.KernelError, match="only on the CPU"):
        ks.build(positives.specialize(np.ones(3)), "cuda-sim")


def test_a_schedule_cannot_cache_a_container():
    sch = ks.Schedule(parse("def f(c: ks.List[ks.int64], out: ks.int64[1]):\n    out[0] = c[0]"))
    with pytest.raises(ks.ScheduleError, match="takes an array"):
        sch.cache_read("out", "c", "local")


def test_timing_leaves_a_container_as_it_was():
    items = ks.List([1])
    assert ks.benchmark(parse("def f(c):\n    c.append(2)"), items).median > 0
    assert items == [1]


def test_list_displays_and_comprehensions():
    @ks.kernel
    def walk(a, x):
        stack, steps = [1], [-1, 1]
        while stack[-1] < 20:
            stack.append(stack[-1] * 3 + steps[len(stack) % 2])
        return [x * n for x in a if 0 < x < 5 for n in range(1, 3)], stack, x

    assert run(walk, np.array([4, -1, 9, 2]), 7) == ([4, 8, 2, 4], [1, 4, 11, 34], 7)
