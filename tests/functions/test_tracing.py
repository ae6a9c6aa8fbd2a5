"""When a function is traced again, what it refuses, and what its graph shows."""

import os
from types import ModuleType, SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import kscript as ks

(N,) = ks.sizes("N")
X = np.linspace(-1, 1, 12, dtype=np.float32)
SCALE = 2.0
MODULE, NAME = ModuleType("settings"), "gain"


def graph_of(function, *args):
    return ks.function(function).get_concrete_function(*args).graph


def test_only_a_new_type_or_rank_is_traced_again():
    function = ks.function(lambda x, scale: (x * scale).sum(-1))
    first = function.get_concrete_function(X, 2.0)
    for length, scale in ((12, 2.0), (5, -1.5), (0, 3.0)):
        assert function.get_concrete_function(X[:length], scale) is first
        np.testing.assert_allclose(function(X[:length], scale), (X[:length] * scale).sum(), atol=1e-6, strict=True)
    assert function.get_concrete_function(X.astype(float), 2.0) is not first
    assert function.get_concrete_function(X[None], 2.0) is not first


def test_a_branch_on_a_size_or_a_python_number_follows_each_call():
    @ks.function
    def choose(x, y, power):
        return (x + y if len(x) > 3 else x - y) if power > 0 else -x

    for x, y, power in ((X, X, 1), (X[:2], X[:2], 1), (X, X[:1], 1), (X, X, -1), (X, X, 1)):
        np.testing.assert_array_equal(choose(x, y, power), choose.py_func(x, y, power))
    with pytest.raises(ValueError, match=r"\(12,\) \(5,\)"):
        choose(X, X[:5], 1)


def test_a_long_float32_sum_is_as_accurate_as_numpys(rng):
    x = rng.random((2, 3_000_000), np.float32)
    found = ks.function(lambda x: (x.sum(), x.mean(1), x.var()))(x)
    for mine, exact in zip(found, (x.sum(dtype=float), x.mean(1, dtype=float), x.var(dtype=float)), strict=True):
        np.testing.assert_allclose(mine, exact, rtol=5e-7)


def test_a_changed_captured_value_is_never_stale(monkeypatch):
    weights, settings, terms = X.copy(), SimpleNamespace(shift=1.0, table=X.copy()), [1.0]

    def helper(x):
        return x * SCALE + offset

    offset, function = 0.0, ks.function(lambda x: helper(x) * weights + settings.shift * settings.table + sum(terms))

    def check():
        for _ in range(2):  # the second call takes the quick path
            np.testing.assert_array_equal(function(X), function.py_func(X))

    for change in (
        lambda: weights.fill(3),
        lambda: settings.table.fill(-2),
        lambda: setattr(settings, "shift", 5.0),
        lambda: terms.append(4.0),
        lambda: monkeypatch.setitem(globals(), "SCALE", 7.0),
    ):
        check()
        change()
    check()
    offset, weights = 9.0, -X
    check()


@pytest.mark.parametrize("read", [lambda: os.getenv("GAIN"), lambda: globals()["SCALE"], lambda: getattr(MODULE, NAME)])
def test_a_value_that_is_read_by_name_is_never_stale(read, monkeypatch):
    function = ks.function(lambda x: x * float(read()))
    for value in (2.0, 2.0, 3.0):
        monkeypatch.setenv("GAIN", str(value))
        monkeypatch.setitem(globals(), "SCALE", value)
        setattr(MODULE, NAME, value)
        np.testing.assert_array_equal(function(X), X * value)


def test_python_integers_do_not_wrap():
    function = ks.function(lambda x, n: x * (n + n))
    for n in (3, 3, 2**62):
        np.testing.assert_array_equal(function(X, n), X * (n + n))


def test_random_numbers_are_drawn_at_every_call(rng):
    function = ks.function(lambda x: x + rng.random(12))
    assert len({function(X).tobytes() for _ in range(3)}) == 3


def add_in_place(x):
    x += 1


@pytest.mark.parametrize(
    ("function", "culprit", "advice"),
    [
        (lambda x: x if x.sum() > 0 else -x, "x.sum() > 0", "np.where"),
        (lambda x: x[x > 0], "x[x > 0]", "np.where"),
        (lambda x: np.sort(x), "np.sort(x)", "@ks.kernel"),
        (lambda x: float(x[0]), "float(x[0])", "astype"),
        (add_in_place, "x += 1", "x = x + y"),
    ],
)
def test_a_refusal_shows_the_users_line_and_what_to_use(function, culprit, advice):
    with pytest.raises(ks.KernelError) as caught:
        ks.function(function)(X)
    assert all(part in str(caught.value) for part in ("test_tracing.py", culprit, advice))


def test_traced_code_calls_kernels():
    @ks.kernel
    def smooth(x: ks.float32[N], rate: ks.float32, y: ks.float32[N]):
        for i in range(1, N):
            y[i] = y[i - 1] + rate * (x[i] - y[i - 1])

    def smoothed(x, kernel):
        y = x * 2
        before = y + 0
        kernel(np.abs(x), 0.5, y)
        return y - before

    np.testing.assert_array_equal(ks.function(smoothed)(X, smooth), smoothed(X, smooth.py_func))


def test_dead_common_and_constant_work_is_removed():
    def wasteful(x):
        np.tanh(x)
        return np.exp(x) + np.exp(x.reshape(x.shape)) * np.sqrt(np.ones(1, np.float32) * 4)

    graph = graph_of(wasteful, X)
    assert {"tanh", "sqrt"} < {node.name for node in graph.operations}
    assert [node.name for node in graph.optimize().operations] == ["exp", "multiply", "add"]
    np.testing.assert_allclose(ks.build(graph)(X), wasteful(X), rtol=1e-6)


def test_a_graph_shows_its_kernels_and_each_can_be_scheduled():
    graph = graph_of(lambda a, b: np.maximum(a @ b + 1, 0).cumsum(0) < 3, X.reshape(3, 4), X.reshape(4, 3))
    assert [node.name for node in graph.kernels[0].operations] == ["matmul", "add", "maximum"]
    assert "= add(%0, 1.0)" in str(graph)
    assert "# kernel 1" in "".join(ElementTree.fromstring(graph._repr_svg_()).itertext())
    schedule = graph.kernels[0].schedule()
    schedule.split(schedule.get_loops("matmul")[0], 2)
    a, b = X.reshape(3, 4), X.reshape(4, 3)
    np.testing.assert_allclose(schedule.build()(a, b), np.maximum(a @ b + 1, 0), atol=1e-6)


def test_an_elementwise_function_is_one_kernel_without_temporaries():
    (fused,) = graph_of(lambda a, b: a * b - 4.1 * a > 2.5 * b, X, X).kernels
    assert len(fused.kernel.function.temporaries) == 0


def test_equal_functions_that_assume_something_about_sizes_both_work():
    for _ in range(2):
        np.testing.assert_array_equal(ks.function(lambda x: np.roll(x, 3))(X), np.roll(X, 3))


def test_repeated_calls_follow_their_containers_and_keywords():
    function = ks.function(lambda x, *, p, q=(X,): x * p["w"] - p["b"] + q[0].reshape(3, 4).sum())
    first, second = {"w": X, "b": 1.5}, {"b": X[:1], "w": -X}
    for options in ({"p": first}, {"p": second}, {"p": first | {"b": 2.5}}, {"q": [X + 1], "p": first}) * 3:
        np.testing.assert_allclose(function(X, **options), function.py_func(X, **options), atol=1e-5)


def test_repeated_calls_take_torch_tensors():
    torch = pytest.importorskip("torch")
    function = ks.function(lambda x: x.reshape(-1).cumsum() - x.max())
    for x in (X.reshape(3, 4), X.reshape(3, 4).T, X.reshape(3, 4).astype(np.float64)) * 3:
        np.testing.assert_array_equal(function(torch.from_numpy(x)), function.py_func(x), strict=True)


def test_only_the_methods_that_a_function_can_reach_count_as_captured():
    class Layer:
        def __init__(self):
            self.weights = np.random.default_rng().random((12, 900)).T

        def noise(self):
            return np.random.default_rng().random()

        @ks.function
        def plain(self, x):
            return self.weights @ x

        @ks.function
        def noisy(self, x):
            return x + self.noise()

    layer = Layer()
    trace = Layer.plain.get_concrete_function(layer, X)
    assert Layer.plain.get_concrete_function(layer, X) is trace
    layer.weights[-1] = 5
    np.testing.assert_allclose(layer.plain(X), layer.weights @ X, atol=1e-9)
    assert len({layer.noisy(X)[0] for _ in range(3)}) == 3
