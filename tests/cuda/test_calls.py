"""Calls on a GPU: arguments of any layout, errors, several launches, queues and saved files."""

import pickle

import numpy as np
import pytest

import kscript as ks
from cuda.kernels import add, gather, half_matmul, row_sums, scaled_sum
from language.support import parse


def on(device, *arrays):
    return [ks.array(array, device) for array in arrays]


@pytest.mark.parametrize("size", [0, 1, 5, 1024, 4099])
def test_a_plain_call_runs_where_its_arrays_are(size, target, rng):
    a, b, c = rng.standard_normal((3, size), np.float32)
    arrays = on(target, a, b, c)
    assert add(*arrays) is None
    assert arrays[2].device == target
    np.testing.assert_array_equal(arrays[2].numpy(), a + b)


def test_a_traceback_that_prints_its_variables_leaves_the_devices_memory_alone(target):
    with pytest.raises(TypeError) as refusal:
        add(*on(target, *np.zeros((3, 4))))
    assert "float64 array of shape (4,) on a device" in str(refusal.getrepr(showlocals=True, funcargs=True))


def test_numpy_arrays_of_any_layout_are_copied_in_and_out(target, rng):
    x = rng.integers(-9, 9, (50, 40)).astype(np.float32)
    x.flags.writeable = False
    sums, built = np.full(80, -1, np.float32), ks.build(row_sums, target)
    built(x.T[::-1], sums[::2])
    np.testing.assert_array_equal(sums.reshape(-1, 2).T, [x.sum(0)[::-1], [-1] * 40])
    built(np.zeros((4, 0), np.float32), sums[:4])
    assert not sums[:4].any()


def test_arrays_that_are_aligned_only_to_their_elements(target, rng):
    values = rng.standard_normal(3003, np.float32)
    whole = ks.array(values, target)
    add(*(whole.part(4 * start, (1000,), "float32") for start in (1, 1002, 2003)))
    values[2003:] = values[1:1001] + values[1002:2002]
    np.testing.assert_array_equal(whole.numpy(), values)


def test_scalars_results_and_temporaries_between_launches(target, rng):
    x = rng.integers(-9, 9, 40_000).astype(np.float32)
    built = ks.build(scaled_sum, target)
    assert built.source("ptx").count(".entry") == 2
    assert built(x, 0.5, negate=True) == -x.sum() / 2
    assert built(*on(target, x), 3, False) == x.sum() * 3


def test_a_host_loop_of_launches(target, rng):
    kernel = parse(
        """
def smooth(x: ks.int32[N], steps: int):
    later = np.empty(N, np.int32)
    for step in range(steps):
        for i in range(N):
            later[i] = x[i] + x[(i + 1) % N]
        for i in range(N):
            x[i] = later[i] // 2
"""
    )
    x = rng.integers(0, 1000, 9000, np.int32)
    (resident,) = on(target, x)
    kernel(resident, 3)
    for _ in range(3):
        x = (x + np.roll(x, -1)) // 2
    np.testing.assert_array_equal(resident.numpy(), x)


def test_an_index_from_data_is_checked(target):
    table, out, picks = *on(target, np.arange(5.0), np.zeros(3000)), np.full(3000, -1)
    picks[2500] = 5
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        gather(table, *on(target, picks), out)
    picks[2500] = 2
    gather(table, *on(target, picks), out)
    np.testing.assert_array_equal(out.numpy(), np.arange(5.0)[picks])


def test_an_index_that_fails_while_other_threads_wait_at_a_barrier(target):
    kernel = parse(
        """
def picked_sum(x: ks.float32[M], picks: ks.int32[N]):
    total = 0.0
    for i in range(N):
        total += x[picks[i]]
    return total
"""
    )
    with pytest.raises(IndexError, match="index 699 is out of bounds"):
        ks.build(kernel, target)(np.ones(699, np.float32), np.arange(700, dtype=np.int32))


def test_wrong_arguments_are_named_and_nothing_is_written(target):
    a, short, wide, out = on(target, np.ones(4, "f4"), np.ones(3, "f4"), np.ones(4), np.zeros(4, "f4"))
    with pytest.raises(ValueError, match=r"\bb\b.*3"):
        add(a, short, out)
    with pytest.raises(TypeError, match=r"\bb\b.*float32.*float64"):
        add(a, wide, out)
    assert not out.numpy().any()


def test_overlap_is_in_place_or_refused_even_after_a_call_like_it(target):
    whole = ks.array(np.arange(24, dtype=np.float32), target)
    first, shifted, second, third = (whole.part(4 * start, (8,), "float32") for start in (0, 4, 8, 16))
    add(first, second, third)
    with pytest.raises(ValueError, match=r"\ba\b.*\bc\b"):
        add(first, third, shifted)
    add(first, first, first)
    assert whole.numpy().tolist() == [*range(0, 16, 2), *range(8, 16), *range(8, 24, 2)]


def test_queues_order_copies_and_kernels(target, rng):
    a, b, c = rng.standard_normal((3, 5000), np.float32)
    with ks.Queue(target) as copies, ks.Queue(target) as kernels:
        arrays = [copies.submit(ks.array, each, target).result() for each in (a, b, c)]
        added = kernels.submit(add, *arrays)
        np.testing.assert_array_equal(copies.submit(arrays[2].numpy, after=[added]).result(), a + b)
        failed = kernels.submit(gather, np.zeros(2), np.array([2]), np.zeros(1))
        with pytest.raises(IndexError):
            failed.wait()
    assert added.done and added.elapsed > 0


def test_a_saved_kernel_runs_without_being_compiled_again(target, tmp_path, monkeypatch, rng):
    built = ks.build(half_matmul("float16").specialize(M=24, N=40, K=56), target)
    built.save(tmp_path / "product.ks")
    assert pickle.loads(pickle.dumps(built)).target == built.target
    monkeypatch.setenv("KSCRIPT_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.delattr("kscript_cuda.generate.generate")
    a, b, c = (
        rng.integers(-3, 4, shape).astype(dtype)
        for shape, dtype in [((24, 56), "f2"), ((56, 40), "f2"), ((24, 40), "f4")]
    )
    ks.load(tmp_path / "product.ks")(a, b, c)
    np.testing.assert_array_equal(c, a.astype("f4") @ b.astype("f4"))


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")
    return module


@pytest.mark.gpu
def test_repeated_calls_with_torch_tensors_and_their_capture_in_a_graph(torch):
    step, total = torch.ones((2, 1000), device="cuda")
    for _ in range(4):
        add(total, step, total)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        add(total, step, total)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        add(total, step, total)
    for _ in range(3):
        graph.replay()
    assert total.unique().tolist() == [9]


@pytest.mark.gpu
def test_torch_tensors_are_used_in_place_on_their_stream(torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        a, c = torch.zeros((2, 1 << 26), device="cuda")
        for _ in range(20):
            a += 1
            add(a, a, c)
            a.copy_(c).remainder_(1000)
        add(a[1::2], a[::2], c[: 1 << 25])
        assert set(c[: 1 << 25].unique().tolist()) == {2 * ((2**21 - 2) % 1000)}
    assert torch.from_dlpack(ks.array(np.arange(3.0), "cuda")).tolist() == [0, 1, 2]


@pytest.mark.gpu
def test_more_than_2_to_the_32_elements():
    kernel = parse("def count(x: ks.uint8[N]):\n    for i in range(N):\n        x[i] = i >> 30")
    try:
        x = ks.empty(2**32 + 5, "uint8", "cuda")
    except ks.DeviceError:
        pytest.skip("the GPU has too little memory")
    kernel(x)
    assert x.part(2**32 - 2, (7,), "uint8").numpy().tolist() == [3, 3, 4, 4, 4, 4, 4]
