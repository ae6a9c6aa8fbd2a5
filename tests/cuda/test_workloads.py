"""The automatic schedules of the benchmark kernels: their results, and the machine code that ptxas makes of them."""

import functools
import re
import runpy

import pytest

import harness
import kscript as ks
import peers
from cuda.ptx_tools import assemble, machine_code, parameter_layouts
from cuda.test_schedules import LESSONS
from gpu_kernels import bfloat16_attention, bfloat16_matmul
from language.support import parse
from suite import CASES, OTHERS, STANDARD

SIMULATED_BYTES, SIMULATED_WORK = 1 << 16, 3e5
WORKLOADS = list(dict.fromkeys(workload.case.name for workload in STANDARD))
KERNELS = {name: case.kernel for name, case in CASES.items()} | {
    "bfloat16": bfloat16_matmul,
    "fused": bfloat16_attention,
}


@functools.cache
def ptx_of(name, arch="sm_90a"):
    """For large sizes."""
    built = ks.build(KERNELS[name], ks.Target("cuda", arch=arch))
    return built.known_variants(built.dense)[0].binary.code.decode()


def check(workload, target):
    case, arguments = workload.case, workload.arguments()
    expected = peers.numpy_forms(case, workload.arguments())[0].result()
    resident = [ks.array(argument, target) for argument in arguments]
    case.kernel(*resident)
    harness.check(workload.label, resident[-1].numpy(), expected, case.tolerance)


def shrunk(case):
    """With uneven sizes, and quick to simulate."""
    workload = case.at()
    while workload.bytes > SIMULATED_BYTES or workload.work > SIMULATED_WORK:
        workload = case.at(**{name: max(size * 4 // 5, 2) for name, size in workload.sizes.items()})
    return workload


@pytest.mark.parametrize("name", [*WORKLOADS, *(case.name for case in OTHERS[::2])])
def test_results_at_small_sizes(name, target):
    check(shrunk(CASES[name]), target)


@pytest.mark.parametrize(("name", "length"), [("softmax", 255), ("softmax", 4100), ("layer_norm", 1024)])
def test_rows_that_stay_in_registers(name, length, target):
    check(CASES[name].at(M=5, N=length), target)


def test_a_long_histogram_has_a_table_for_each_block(target):
    assert "rfactor" in str(ks.auto_schedule(CASES["histogram"].kernel, target, {"N": 300_001}).trace)
    check(CASES["histogram"].at(N=300_001), target)


def test_a_softmax_reads_and_writes_each_cell_once():
    assert re.findall(r"(ld|st)\.global\S*", ptx_of("softmax")) == ["ld"] * 4 + ["st"] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_results_at_full_size(name):
    check(CASES[name].at(), "cuda")


def assert_no_spills(ptx):
    report = assemble(ptx)[0]
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}, report
    assert "Performance Loss" not in report


@pytest.mark.parametrize("name", [*WORKLOADS, "bfloat16", "fused"])
def test_a_workload_assembles_with_no_spills(name):
    assert_no_spills(ptx_of(name))


def test_products_overlap_when_the_sums_start_from_memory():
    text = """
def gram(a: ks.float16[64, 8 * K], out: ks.float32[64, 64]):
    for i, j, k in ks.grid(64, 64, 8 * K):
        out[i, j] += a[i, k] * a[j, k]
"""
    ptx = ks.build(parse(text), ks.Target("cuda", arch="sm_90a")).source("ptx")
    assert "wgmma" in ptx
    assert_no_spills(ptx)


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.stem)
def test_a_lesson_assembles_with_no_spills(lesson):
    for name, schedule in runpy.run_path(str(lesson)).items():
        if name.endswith("schedule"):
            assert_no_spills(schedule().build(ks.Target("cuda", arch="sm_80")).source("ptx"))


@pytest.mark.parametrize("arch", ["sm_75", "sm_86", "sm_120"])
def test_code_for_other_gpus_assembles(arch):
    assert_no_spills(ptx_of("softmax", arch))


@pytest.mark.parametrize(
    ("name", "arch", "instructions"),
    [
        ("add", "sm_90a", ["LDG.E.128", "STG.E.128"]),
        ("softmax", "sm_90a", ["LDG.E.128", "STG.E.128", "SHFL.BFLY"]),
        ("matmul", "sm_90a", ["LDGSTS.E.BYPASS.128", "LDS.128", "FFMA"]),
        ("bfloat16", "sm_80", ["LDGSTS.E.BYPASS.128", "LDSM", "HMMA.16816.F32.BF16"]),
        ("bfloat16", "sm_90a", ["UTMALDG", "HGMMA.64x256x16.F32.BF16"]),
        ("fused", "sm_90a", ["LDGSTS.E.BYPASS.128", "HGMMA.64x128x16.F32.BF16", "MUFU.EX2"]),
    ],
)
def test_the_machine_code_has_the_intended_instructions(name, arch, instructions):
    code = machine_code(ptx_of(name, arch))
    assert [each for each in instructions if each not in code] == []


def test_ptxas_leaves_no_gap_between_parameters_and_aligns_tensor_maps():
    ((start, places),) = parameter_layouts(assemble(ptx_of("bfloat16"))[1])
    assert [offset for offset, _ in places] == [0, *(offset + size for offset, size in places[:-1])]
    assert [(start + offset) % 128 for offset, size in places if size == 128] == [0, 0]
