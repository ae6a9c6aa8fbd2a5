import os
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import kscript as ks
from kscript.runtime import cache

pytestmark = pytest.mark.usefixtures("empty_cache")


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def multiplier(factor):
    @ks.kernel
    def times(x: float):
        return x * factor

    return times


def test_a_second_build_compiles_nothing(compiles):
    assert [multiplier(3)(2.0), multiplier(3)(2.0), pickle.loads(pickle.dumps(multiplier(3)))(2.0)] == [6, 6, 6]
    assert compiles == ["times"]


def test_an_edited_constant_gets_new_code():
    for factor in (0.0, -0.0, 0.1, np.float32(0.1), 1, True, 2):
        assert repr(multiplier(factor)(3.0)) == repr(3.0 * factor)


def through_helper(offset):
    @ks.inline
    def helper(x):
        return x + offset

    @ks.kernel
    def shifted(x: int):
        return helper(x)

    return shifted


def through_kernel(offset):
    callee = through_helper(offset)

    @ks.kernel
    def caller(x: int):
        return callee(x)

    return caller


def through_attribute(offset):
    settings = SimpleNamespace(offset=offset)

    @ks.kernel
    def shifted(x: int):
        return x + settings.offset

    return shifted


def through_list(offset):
    table = [offset]

    @ks.kernel
    def shifted(x: int):
        return x + table[0]

    table[0] = -1  # too late to count, even if parsing waits
    return shifted


def through_default(offset):
    @ks.kernel
    def shifted(x: int, by: int = offset):
        return x + by

    return shifted


def through_text(offset):
    return ks.parse("def shifted(x: int):\n    return x + OFFSET", {"OFFSET": offset})


@pytest.mark.parametrize(
    "make", [through_helper, through_kernel, through_attribute, through_list, through_default, through_text]
)
def test_no_captured_value_goes_stale(make):
    for offset in (1, 2, 1):
        kernel = make(offset)
        assert kernel(10) == 10 + offset
        assert ks.parse(kernel.script())(10) == 10 + offset


def test_a_hit_leaves_the_compiler_unimported_and_an_edit_does_not(python):
    script = """
        import sys
        import numpy as np
        import kscript as ks

        @ks.inline
        def helper(x):
            return x {} 2

        @ks.kernel
        def apply(a: ks.int64[:]):
            for i in range(len(a)):
                a[i] = helper(a[i])

        a = np.full(5, 10)
        apply(a)
        print(a[4], any(name in sys.modules for name in ("kscript.ir.nodes", "kscript_llvm.compile")))
    """
    assert [python(script.format(operator)) for operator in "++*"] == ["12 True", "12 False", "20 True"]


def test_another_compiler_or_target_does_not_hit(compiles, monkeypatch):
    ks.build(multiplier(3))
    ks.build(multiplier(3), ks.Target(cpu="cortex-a53"))
    monkeypatch.setattr(cache, "compiler_version", lambda: "another")
    ks.build(multiplier(3))
    assert len(compiles) == 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: b"",
        lambda data, other: data[:-9],
        lambda data, other: data[:-9] + b"?" * 9,
        lambda data, other: other,
    ],
)
def test_damaged_entries_are_rebuilt(empty_cache, compiles, damage):
    multiplier(2)(1.0), multiplier(3)(1.0)
    contents = [path.read_bytes() for path in entries(empty_cache)]
    for path, data, other in zip(entries(empty_cache), contents, [*contents[1:], contents[0]], strict=True):
        path.write_bytes(damage(data, other))
    assert [multiplier(3)(2.0), multiplier(3)(2.0)] == [6, 6]
    assert len(compiles) == 3


def test_an_unusable_disk_does_not_stop_a_run(empty_cache, monkeypatch):
    def full(*paths):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full)
        assert multiplier(3)(2.0) == 6
    assert entries(empty_cache) == []
    monkeypatch.setenv("KSCRIPT_CACHE_DIR", os.devnull)
    assert multiplier(3)(2.0) == 6


def test_entries_are_private(empty_cache):
    cache.write("key", {})
    assert not any(path.stat().st_mode & 0o077 for path in (empty_cache, *empty_cache.rglob("*")))
    for path in (*entries(empty_cache), *empty_cache.iterdir()):
        assert cache.read("key")
        mode = path.stat().st_mode
        path.chmod(mode | 0o002)
        assert cache.read("key") is None
        path.chmod(mode)


def test_the_size_is_bounded_and_used_entries_stay(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 200_000)
    monkeypatch.setattr(cache, "_SHARDS", 2)
    (empty_cache / "notes").parent.mkdir()
    (empty_cache / "notes").write_text("not the cache's")
    for number in range(60):
        for path in entries(empty_cache):
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert not number or cache.read(0)
        cache.write(number, {}, [bytes(10_000)])
    assert sum(path.stat().st_size for path in entries(empty_cache)) <= cache.MAX_BYTES
    assert (cache.read(1), cache.read(59)) == (None, ({}, [bytes(10_000)]))
    assert (empty_cache / "notes").exists()


def test_processes_share_a_cache(python):
    script = """
        import multiprocessing
        from kscript.runtime import cache

        def contend(number):
            for _ in range(100):
                cache.write("key", {"writer": number}, [bytes([number]) * 50_000])
                header, (blob,) = cache.read("key")
                assert set(blob) == {header["writer"]}
            return number

        with multiprocessing.get_context("fork").Pool(3) as pool:
            print(pool.map(contend, range(3)))
    """
    assert python(script) == "[0, 1, 2]"
