"""Libraries from before the launcher's later checks get those checks in Python."""

import platform

import pytest
import torch

import kernelforge
from kernelforge import ArgumentError, CacheError, FallbackWarning
from kernelforge.runtime import dispatch
from tests.helpers import ROOT, inputs_at, key_of


def test_a_tensor_with_no_memory_never_reaches_it():
    fixture = ROOT / "tests" / "fixtures" / "format1" / "cache"
    if platform.machine() != "x86_64":
        with pytest.raises(CacheError, match="was built for x86_64 hosts"):
            kernelforge.load(fixture)
        return
    kernels, a = kernelforge.load(fixture), torch.ones(16, 4096, dtype=torch.float16)
    assert torch.equal(kernels.add(a, a, out=a.repeat(2, 1)[16:]), 2 * a)
    for size in (0, a.nbytes):
        view = a.repeat(2, 1)[16:]
        view.untyped_storage().resize_(size)
        with pytest.raises(ArgumentError, match="b has no memory"):
            kernels.add(a, view)
        with pytest.raises(ArgumentError, match="out has no memory"):
            kernels.add(a, a, out=view)


def test_a_scalar_that_it_would_take_for_none_is_refused_or_falls_back(cache_for, monkeypatch):
    mapped = dispatch.map_library
    monkeypatch.setattr(dispatch, "map_library", lambda *given: mapped(*given)._replace(has_first_launcher=True))
    kernels, inputs = kernelforge.load(cache_for("cpu")), inputs_at(key_of("gla_decode"), "cpu")
    assert all(kernels.gla_decode(*inputs, scale=scale)[0].any() for scale in (None, 0, 0.5))
    with pytest.raises(CacheError, match="cannot tell so small a scale from None; run `kernelforge build` again"):
        kernels.gla_decode(*inputs, scale=1e-60)
    with pytest.warns(FallbackWarning, match="earlier kernelforge"):
        assert not kernelforge.load(cache_for("cpu"), on_miss="fallback").gla_decode(*inputs, scale=1e-60)[0].any()
