import pytest

from kernelforge.runtime import interception


@pytest.fixture(autouse=True)
def _tilelang_on_its_own(monkeypatch, tmp_path):
    """Each test has an empty cache of TileLang's. Afterwards, the hooks that it has installed pass everything on."""
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path / "tilelang"))
    yield
    interception.record_all(None)
