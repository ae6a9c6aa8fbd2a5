import os
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kscript as ks
from calls.kernels import add, gather, matmul, negated, poison, reverse, scale, whole_numbers
from kscript.runtime import container


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my kérnel.ks"


def assert_multiplies(function, sizes=(3, 70)):
    for size in sizes:
        a, b, c = whole_numbers(size, size + 1), whole_numbers(size + 1, size, seed=1), poison(size, size)
        function(a, b, c)
        assert_array_equal(c, a @ b)


def test_a_fresh_process_runs_a_saved_kernel_without_the_compiler(path, python):
    ks.build(matmul).save(path)
    script = """
        import sys
        import numpy as np
        import kscript as ks

        matmul = ks.load(sys.argv[1])
        for n in (2, 30, 300):
            a, c = np.ones((n, n), np.float32), np.empty((n, n), np.float32)
            matmul(a, a, c)
            print(c.min(), c.max())
        print("kscript.ir.nodes" in sys.modules)
    """
    printed = python(script, path, KSCRIPT_CACHE_DIR=os.devnull, PATH="")
    assert printed.split() == ["2.0", "2.0", "30.0", "30.0", "300.0", "300.0", "False"]


def test_checks_defaults_and_layouts_survive_loading(path):
    ks.build(scale).save(path)
    loaded, x, out = ks.load(path), whole_numbers(30, 40), poison(40, 30)
    loaded(x.T, out, shift=1)
    assert_array_equal(out, 2 * x.T + 1)
    with pytest.raises(ValueError, match=r"out must have shape \(M, N\)"):
        loaded(x, out)
    with pytest.raises(TypeError, match="x must be an array of float32"):
        loaded(x.astype(float), out)
    ks.build(gather).save(path)
    with pytest.raises(IndexError, match=r"x\[index\[i\]\]"):
        ks.load(path)(x[0], np.array([40]), poison(1))


def test_a_schedule_is_saved_with_its_original(path):
    sch = ks.Schedule(reverse)
    sch.cache_read("out", "x", "global")
    sch.build().save(path)
    loaded, x = ks.load(path), whole_numbers(9)
    assert (loaded.built, loaded.kernel) == (sch.kernel, reverse)
    with pytest.raises(ValueError, match="x and out"):
        loaded(x, x)


@pytest.mark.parametrize("cpu", ["cortex-a72", "sapphirerapids"])
def test_another_machines_file_is_rebuilt(path, cpu):
    ks.build(add, ks.Target(cpu=cpu)).save(path)
    loaded, x, out = ks.load(path), whole_numbers(99), poison(99)
    loaded(x, x, out)
    assert loaded.target.runs_here
    assert_array_equal(out, 2 * x)


@pytest.mark.parametrize(
    "change", [{"compiler": "another"}, {"target": {"kind": "cpu", "cpu": "?", "cache_bytes": []}}]
)
def test_foreign_code_is_never_run(path, change):
    header, blobs = container.unpack(ks.build(matmul).to_bytes(), "")
    path.write_bytes(container.pack(header | change, [b"not code" for _ in blobs]))
    assert_multiplies(ks.load(path))


def test_code_is_not_run_with_an_edited_description(path):
    header, blobs = container.unpack(ks.build(add).to_bytes(), "")
    path.write_bytes(container.pack(header | {"script": header["script"].replace("] + b[", "] - b[")}, blobs))
    x, out = whole_numbers(99), poison(99)
    ks.load(path)(3 * x, x, out)
    assert_array_equal(out, 2 * x)
    path.write_bytes(container.pack(header | {"original": matmul.script()}, blobs))
    with pytest.raises(ks.FormatError, match="not of one kernel"):
        ks.load(path)


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_a_kernel_that_returns_a_parameter_is_saved(path, target):
    ks.build(negated, target).save(path)
    x, out = whole_numbers(9), poison(9)
    assert ks.load(path)(x, out) is out
    assert_array_equal(out, -x)


def test_a_kernel_that_makes_a_list_is_saved(path):
    @ks.kernel
    def positive(x: ks.float32[:]):
        found = []
        for i in range(len(x)):
            if x[i] > 0:
                found.append(i)
        return found

    ks.build(positive).save(path)
    x = whole_numbers(30)
    assert list(ks.load(path)(x)) == list(np.flatnonzero(x > 0))


def test_a_loaded_kernel_needs_no_cache_to_start_without_compiling(path, python):
    ks.build(matmul).save(path)
    script = """
        import sys, numpy as np, kscript as ks
        a, c = np.ones((2, 300, 300), np.float32)
        ks.load(sys.argv[1])(a, a, c)
        print(c.min(), c.max(), "kscript_llvm.compile" in sys.modules)
    """
    assert python(script, path, KSCRIPT_CACHE_DIR=os.devnull) == "300.0 300.0 False"


@pytest.mark.parametrize("version", range(1, container.VERSION + 1))
def test_every_format_version_loads(version):
    assert_multiplies(ks.load(Path(__file__).with_name(f"matmul_format_{version}.ks")))


def test_a_damaged_or_foreign_file_is_a_format_error(path):
    data = ks.build(add).to_bytes()
    header, blobs = container.unpack(data, "")
    cuts = [data[:length] for length in (0, 3, 8, 20, 50, 200, len(data) - 1)]
    flips = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (0, 8, 30, 45, 99, len(data) - 1)]
    others = [data + b"\n", b"\x7fELF" + bytes(99), b"PK\x03\x04" + bytes(99), container.pack({"key": "value"})]
    others.append(container.pack(header | {"compiler": "another", "script": "import os"}, blobs))
    for contents in (*cuts, *flips, *others):
        path.write_bytes(contents)
        with pytest.raises(ks.FormatError, match="kérnel"):
            ks.load(path)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*kérnel"):
        ks.build(add).save(path)
    assert [(each, each.read_bytes()) for each in path.parent.iterdir()] == [(path, b"old")]


def test_saving_follows_a_link_and_keeps_permissions(path):
    path.touch(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    ks.build(add).save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, ks.load(path).kernel) == (True, 0o600, add)
