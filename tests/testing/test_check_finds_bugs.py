"""`check` catches every planted bug with its default settings, and passes the right kernels."""

import pytest

import kscript as ks
from planted_bugs import EXAMPLES

BUGS = [(name, bug) for name, example in EXAMPLES.items() for bug in example.bugs]


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_right_kernel_passes(name):
    assert ks.testing.check(EXAMPLES[name].kernel(), EXAMPLES[name].reference, seed=1) is None


@pytest.mark.parametrize(("name", "bug"), BUGS)
def test_a_planted_bug_is_caught(name, bug):
    with pytest.raises(AssertionError, match="differs from the reference"):
        ks.testing.check(EXAMPLES[name].kernel(bug), EXAMPLES[name].reference, seed=1)
