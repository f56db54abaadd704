import pytest

from tcjit.errors import DeviceError
from tcjit.jit import compiler
from tcjit.jit.bundles import shipped


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kernel.tcb"


@pytest.fixture
def uninstall(monkeypatch):
    """Takes the tool chain away, for the rest of the test."""

    def missing(*_):
        raise DeviceError("there is no tool chain")

    def take_away():
        monkeypatch.setattr(shipped, "numba_config", missing)
        monkeypatch.setattr(shipped, "require_toolchain", missing)
        monkeypatch.setattr(compiler.Compiler, "lower", missing)

    return take_away
