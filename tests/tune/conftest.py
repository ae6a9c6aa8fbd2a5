from concurrent.futures import ThreadPoolExecutor

import pytest

import kscript as ks


@pytest.fixture(autouse=True)
def no_records(tmp_path, monkeypatch):
    """Each test starts without records, and its workers take turns only with each other."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    ks.clear_tuning()  # the docs leave some
    yield
    ks.clear_tuning()


@pytest.fixture
def one_worker():
    with ThreadPoolExecutor(1) as executor:
        yield executor
