"""The compile cache that the tests share must change nothing but their time."""

import subprocess

import pytest

from kernelforge.workers.process import LocalWorker
from tests import compile_cache
from tests.helpers import add_entry, build, contents, write_spec


def test_it_gives_the_bytes_and_counts_of_a_cold_build_and_starts_no_compiler(tmp_path, monkeypatch):
    spec = write_spec(tmp_path, "model", add_entry())
    with compile_cache.bypassed():
        cold = build(tmp_path / "cold", spec)
    build(tmp_path / "first", spec)
    for owner, name in ((LocalWorker, "call"), (subprocess, "run")):
        monkeypatch.setattr(owner, name, lambda *arguments, **keywords: pytest.fail("a compiler was started"))
    shared = build(tmp_path / "shared", spec)
    assert (shared["release"], shared["compiled"], cold["compiled"]) == (cold["release"], 1, 1)
    assert contents(tmp_path / "shared") == contents(tmp_path / "cold")


@pytest.mark.cold
def test_a_cold_test_takes_nothing_from_it(seeded, cache, monkeypatch):
    monkeypatch.setattr(LocalWorker, "call", lambda *arguments: pytest.fail("a compiler was started"))
    with pytest.raises(pytest.fail.Exception, match="a compiler was started"):
        build(cache, write_spec(cache.parent, "model", add_entry(100)))
