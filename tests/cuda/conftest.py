import ml_dtypes  # noqa: F401  (numpy then knows "bfloat16" by name)
import pytest

from kscript.target import device_name


@pytest.fixture(params=["cuda-sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    """A test that takes this runs on the simulator, and again on a GPU if there is one."""
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not device_name():
        pytest.skip("there is no GPU")
