import gc
import os
import tempfile

import hypothesis
import pytest

from tcjit.runtime.cuda.device import gpu_count
from tests.harness.fake_cuda import install_fake_cuda

hypothesis.settings.register_profile(
    "tcjit",
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
    print_blob=True,
)
hypothesis.settings.load_profile("tcjit")


def pytest_configure(config):
    """Tests share one fresh cache, so that they compile each kernel once and never touch the user's."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="tcjit-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["TCJIT_CACHE_DIR"] = folder.name
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_collection_finish():
    """The collector would otherwise spend a tenth of the run on walking modules and the planner's memos."""
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("no GPU")
    if item.get_closest_marker("graph"):
        gc.collect()  # an earlier test's graph would spoil a capture if it died there


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TCJIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def fake_cuda(own_cache, monkeypatch):
    """Two GPUs that exist only in Python, and fault on any pointer that is not their own."""
    yield from install_fake_cuda(monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
