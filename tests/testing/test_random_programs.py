"""A seeded share of the fuzzing: random kernels as written, scheduled automatically, and scheduled at random."""

import random
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, given, note, settings

import kscript as ks
from kscript.schedule.primitive import PRIMITIVES
from kscript.testing.steps import CPU_STEPS, take_steps
from planted_bugs import EXAMPLES
from random_kernels import kernel_texts, random_kernel
from random_schedules import survey

SEEDED = {"deadline": None, "derandomize": True, "suppress_health_check": list(HealthCheck), "phases": [Phase.generate]}


@settings(max_examples=40, **SEEDED)
@given(kernel_texts(rich=True) | kernel_texts(rich=False))
def test_a_kernel_parses_back_from_its_text(text):
    note(text)
    kernel = ks.parse(text)
    assert ks.parse(kernel.script()) == kernel


@pytest.mark.parametrize("seed", range(12))
def test_a_plain_call_equals_py_func(seed):
    ks.testing.check(ks.parse(random_kernel(random.Random(seed), rich=seed % 3 > 0)), max_examples=12, seed=seed)


@pytest.mark.parametrize("seed", range(100, 108))
def test_random_schedules_keep_the_result(seed):
    assert any(survey(ks.parse(random_kernel(random.Random(seed), rich=False)), seed, count=3))


def test_every_primitive_is_tried_and_sometimes_accepted():
    assert set(PRIMITIVES) - set(CPU_STEPS) <= {"bind", "pipeline", "tensorize"}
    accepted = Counter()
    for seed in range(60):
        choices = random.Random(seed)
        kernel = EXAMPLES["softmax"].kernel() if seed % 6 == 0 else ks.parse(random_kernel(choices, rich=False))
        take_steps(sch := ks.Schedule(kernel), choices, 12)
        accepted.update(step.primitive for step in sch.trace)
        if accepted.keys() == CPU_STEPS.keys():
            break
    assert accepted.keys() == CPU_STEPS.keys(), accepted


def test_check_schedules_counts_what_it_checked():
    example = EXAMPLES["matmul"]
    assert ks.testing.check_schedules(example.kernel(), example.reference, max_examples=4, seed=0).total() >= 4
    with pytest.raises(AssertionError, match="The schedule is not the cause"):
        ks.testing.check_schedules(example.kernel("last term dropped"), example.reference, seed=0)


@settings(max_examples=4, **SEEDED)
@given(ks.testing.schedules(EXAMPLES["softmax"].kernel(), max_steps=5))
def test_the_strategy_gives_right_schedules(sch):
    assert len(sch.trace) <= 5
    ks.testing.check(sch, EXAMPLES["softmax"].reference, max_examples=8, seed=0)
