import os

import numpy as np
import pytest


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Tests neither fill the user's cache nor run code from it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KSCRIPT_CACHE_DIR", os.fspath(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)
