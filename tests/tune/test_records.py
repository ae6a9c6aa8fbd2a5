import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import kscript as ks
from kscript.driver import records
from kscript.driver.compiled import Arrangement

TOTAL = """
def total(x: ks.float32[N]):
    acc = 0.0
    for i in range(N):
        acc += x[i]
    return acc
"""
SIZE = 3001
X = np.random.default_rng(0).standard_normal(SIZE + 1, np.float32) * np.float32(1000)


def parsed(text=TOTAL):
    return ks.parse(text, {"N": ks.sizes("N")[0]})


def in_three_parts(kernel):
    """It rounds unlike the automatic schedule, so a result tells which of them ran."""
    sch = ks.Schedule(kernel)
    sch.rfactor(sch.split("i", 3)[1], 0)
    return sch


def record_for(kernel, /, **changes):
    arrangement, trace = json.dumps(Arrangement((None,))), in_three_parts(parsed()).trace.to_json()
    key = kernel.__name__, records.machine_name(ks.Target()), records.fingerprint(kernel), arrangement
    return records.Record(*key, {"N": SIZE}, trace, {}, 1e-6, 2.0)._replace(**changes)


@pytest.fixture(scope="module")
def sums():
    """At the record's size and the next: by the automatic schedule, and by the recorded one."""
    automatic, tuned = ([each(X[:SIZE]), each(X)] for each in (parsed(), in_three_parts(parsed()).build()))
    assert automatic[0] != tuned[0] and automatic[1] != tuned[1]
    return automatic, tuned


def results(kernel):
    """The other size goes first, and the second round takes the native entry."""
    first, second = ([kernel(X), kernel(X[:SIZE])][::-1] for _ in range(2))
    assert first == second
    return first


def test_plain_calls_use_a_record_at_its_sizes_only_and_until_it_is_cleared(sums, tmp_path):
    (automatic, tuned), total = sums, parsed()
    assert results(total) == automatic
    records.store([record_for(total)])
    ks.build(total).save(tmp_path / "total.ks")
    for each in (total, parsed(), parsed("\n\n# moved\n" + TOTAL)):
        assert results(each) == [tuned[0], automatic[1]]
    assert ks.auto_schedule(total, sizes={"N": SIZE}).trace == in_three_parts(total).trace
    assert ks.clear_tuning(total) == 1
    assert results(total) == automatic
    assert results(ks.load(tmp_path / "total.ks")) == [tuned[0], automatic[1]]


def test_a_kernel_of_fixed_shape_is_built_from_its_record():
    total = parsed().specialize(N=SIZE)
    records.store([record_for(total, sizes={})])
    assert ks.lower(total) == ks.lower(in_three_parts(total))
    assert len(ks.build(total).variants()) == 1


def test_a_record_holds_for_one_number_of_threads(sums):
    total, threads = parsed(), ks.get_num_threads()
    records.store([record_for(total)])
    assert total(X[:SIZE]) == sums[1][0]
    try:
        ks.set_num_threads(threads + 1)
        assert total(X[:SIZE]) == sums[0][0]
    finally:
        ks.set_num_threads(threads)


def trace_of(*steps, version=1):
    return json.dumps({"format": "kscript trace", "version": version, "steps": steps})


@pytest.mark.parametrize(
    ("changes", "warns"),
    [
        ({"machine": "another"}, False),
        ({"kernel": "an earlier form"}, False),
        ({"speedup": 1.0}, False),
        ({"sizes": {"K": SIZE}}, False),
        ({"sizes": {"N": 10**30}}, False),
        ({"trace": "{"}, True),
        ({"trace": trace_of(version=2)}, True),
        ({"trace": trace_of(["parallel", "i"])}, True),
        ({"trace": trace_of(["split", "gone", 4])}, True),
        ({"trace": trace_of(["split", "i", "x", None, 3])}, True),
    ],
)
def test_a_record_that_does_not_fit_is_ignored(sums, changes, warns, caplog):
    records.store([record_for(parsed(), **changes)])
    assert parsed()(X[:SIZE]) == sums[0][0]
    assert ("ignoring a tuning record of total" in caplog.text) == warns


def test_a_damaged_file_is_ignored_and_then_set_aside(sums):
    record = record_for(parsed())
    records.store([record])
    with closing(sqlite3.connect(records.path())) as database, database:
        database.execute("UPDATE records SET speedup = 'much', choices = NULL")
    assert results(parsed()) == sums[0] and records.store([record]) == 1
    Path(records.path()).write_bytes(b"not a database" * 100)
    assert results(parsed()) == sums[0] and ks.tuning_records() == []
    assert records.store([record]) == 1 and ks.tuning_records() == [record]
    assert [path.stat().st_size for path in Path(records.path()).parent.glob("*.damaged-*")] == [1400]


@pytest.mark.parametrize(
    ("old", "new"), [(b"CREATE", b"CR\xd9ATE"), (b"speedup", b"slowups"), (b"threads", b"thready")]
)
def test_damage_to_the_schema_or_to_the_index_is_found(old, new, tmp_path, monkeypatch):
    monkeypatch.setenv("KSCRIPT_CACHE_DIR", str(tmp_path))
    records.store([record := record_for(parsed())])
    file = Path(records.path())
    file.write_bytes(file.read_bytes().replace(old, new, 1))
    ks.tuning_records()
    assert records.store([record]) == 1 and ks.tuning_records() == [record]


def test_only_a_faster_or_a_victorious_record_replaces_another():
    record = record_for(parsed())
    weaker = record._replace(speedup=1.5, trace=trace_of())
    assert [records.store([each]) for each in (weaker, record, weaker)] == [1, 1, 0]
    assert records.store([weaker], beaten=record.trace) == 1 and ks.tuning_records() == [weaker]


def test_records_are_exported_and_imported(sums, tmp_path):
    path, both = tmp_path / "my récords.json", [record_for(parsed(), machine="another"), record_for(parsed())]
    records.store(both)
    assert ks.export_tuning(path) == 2 and ks.clear_tuning() == 2
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert [ks.import_tuning(path), ks.import_tuning(path)] == [2, 0]
    assert sorted(ks.tuning_records()) == sorted(both) and parsed()(X[:SIZE]) == sums[1][0]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("{", "[", "not JSON"),
        ("kscript tuning", "other", "lacks"),
        ('"version": 1', '"version": 2', "version 2"),
        ('"speedup": 3.0', '"speedup": NaN', "record 2"),
        ('"zero"', '"\\ud800"', "record 2"),
        ("unroll", "exec", "in record 2.*not a known primitive"),
    ],
)
def test_a_bad_file_is_refused_whole(tmp_path, old, new, words):
    second = record_for(parsed(), name="zero", speedup=3.0, trace=trace_of(["unroll", "i"]))
    records.store([record_for(parsed()), second])
    ks.export_tuning(path := tmp_path / "records.json")
    ks.clear_tuning()
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(ks.FormatError, match=f"records.json.*{words}"):
        ks.import_tuning(path)
    assert ks.tuning_records() == []


WRITER = """
import os, signal, sys
from kscript.driver import records

def made(first, count):
    for size in range(first, first + count):
        yield records.Record("f", "m", "k", "a", {"N": size}, "x" * 5000, {}, 1.0, 2.0)

def killed_after(items):
    yield from items
    os.kill(os.getpid(), signal.SIGKILL)

for record in made(int(sys.argv[1]), 15):
    records.store([record])
records.store(killed_after(made(1000, 2000)))  # more than SQLite keeps in memory
"""


def test_two_writers_that_are_killed_mid_write_lose_nothing():
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, first]) for first in ("0", "15")]
    assert [writer.wait(60) for writer in writers] == [-9, -9]
    assert os.path.exists(records.path() + "-journal")
    assert sorted(record.sizes["N"] for record in ks.tuning_records()) == list(range(30))


def test_a_fresh_process_runs_tuned_code_from_the_cache_without_the_compiler(sums):
    records.store([record_for(parsed())])
    script = f"""
import sys, numpy as np, kscript as ks
total = ks.parse({TOTAL!r}, {{"N": ks.sizes("N")[0]}})
print(float(total(np.frombuffer(sys.stdin.buffer.read(), np.float32))), "kscript.analysis" in sys.modules)
"""
    assert parsed()(X[:SIZE]) == sums[1][0]
    printed = subprocess.check_output([sys.executable, "-c", script], input=X[:SIZE].tobytes())
    assert printed.decode().split() == [str(float(sums[1][0])), "False"]
