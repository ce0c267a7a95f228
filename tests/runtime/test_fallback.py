"""`on_miss="fallback"`, and the count of misses."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import pytest
import torch
from hypothesis import strategies

import kernelforge
from kernelforge import ArgumentError, CacheError, FallbackWarning, KernelMissError, MissedKey
from kernelforge.frontend.loader import known_ops
from kernelforge.runtime.arguments import allocate
from kernelforge.runtime.misses import counts as misses
from tests.helpers import (
    OPS,
    VARIANTS,
    add_entry,
    assert_serves,
    build,
    call,
    ends_of,
    has_kernels,
    inputs_at,
    key_of,
    write_spec,
)

pytestmark = pytest.mark.filterwarnings("ignore::kernelforge.FallbackWarning")


@pytest.fixture
def empty(tmp_path):
    return kernelforge.load(tmp_path / "absent", on_miss="fallback")


@pytest.fixture
def partial(cache_for):
    return kernelforge.load(cache_for("cpu"), on_miss="fallback")


def add(kernels, rows):
    a = torch.ones(rows, 64)
    return kernels.add(a, a)


@pytest.mark.parametrize("op", OPS)
def test_torch_serves_every_form_of_an_op_as_a_kernel_would(empty, kernels, device, target, op):
    signature = known_ops()[op].signature
    for key in {end[:3]: end for variant in VARIANTS if variant.op == op for end in ends_of(variant)}.values():
        # Column-major inputs, since torch would pass their layout on to its results.
        inputs = [tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor for tensor in inputs_at(key, device)]
        versions = {name: tensor._version for name, tensor in zip(signature.inputs, inputs, strict=True)}
        with torch.autocast(device, torch.bfloat16):
            got = call(getattr(empty, op), key, [tensor.clone() for tensor in inputs])
        assert all(map(torch.equal, got, assert_serves(empty, key, inputs)))
        if has_kernels(key, target):
            served = call(getattr(kernels, op), key, [tensor.clone() for tensor in inputs])
            assert [(t.dtype, t.stride()) for t in got] == [(t.dtype, t.stride()) for t in served]
        for name, tensor in zip(signature.inputs, inputs, strict=True):
            assert (tensor._version > versions[name]) == (name in signature.mutates)
        for out in allocate(signature, key, inputs)[: signature.takes_out]:
            assert assert_serves(empty, key, inputs, out=out.fill_(torch.nan))[0] is out


def test_each_key_warns_once_at_the_caller_and_every_call_is_counted(partial):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (65, 64, 65, 200, 65, 0):
            assert torch.equal(add(partial, rows), torch.full((rows, 64), 2.0))
    assert [(each.category, each.filename) for each in caught] == [(FallbackWarning, __file__)] * 2
    assert str(caught[0].message) == (
        "no add kernel for float32 rows=65 cols=64 on cpu, so torch serves it;"
        " a spec needs {op: add, dtypes: [float32], shapes: [{rows: 65..128, cols: 64}]}"
    )
    counts = {MissedKey("add", "float32", (), (("rows", n), ("cols", 64)), "cpu"): c for n, c in ((65, 3), (200, 1))}
    assert partial.misses() == counts
    assert str(next(iter(counts))) == "add float32 rows=65 cols=64 on cpu"


def test_building_never_breaks_a_call_that_torch_served(empty, partial, cache_for):
    a = torch.randn(2, 3, 4, 64).contiguous(memory_format=torch.channels_last)
    assert torch.equal(empty.add(a, a), a + a)
    with pytest.warns(FallbackWarning, match="torch serves .* no kernel takes a .* pass a contiguous copy") as caught:
        assert all(torch.equal(partial.add(a, a), a + a) for _ in range(2))
    assert (len(caught), caught[0].filename, partial.misses()) == (1, __file__, {})
    assert not partial.supports("add", a, a)
    with pytest.raises(ArgumentError, match="no kernel takes a"):
        kernelforge.load(cache_for("cpu")).add(a, a)
    with pytest.raises(ArgumentError, match="out overlaps a"):
        partial.add(a[:, :, :3], a[:, :, :3], out=a[:, :, 1:])


def test_where_warnings_are_errors_no_call_falls_back_in_silence(partial):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            with pytest.raises(FallbackWarning):
                add(partial, 65)


def test_a_miss_that_raises_is_counted_and_a_question_is_not(cache_for, partial):
    kernels, a = kernelforge.load(cache_for("cpu")), torch.ones(65, 64)
    with pytest.raises(KernelMissError):
        kernels.add(a, a)
    assert not kernels.supports("add", a, a)
    assert not partial.supports("add", a, a)
    assert (list(kernels.misses().values()), partial.misses()) == ([1], {})


def test_threads_lose_no_count(partial):
    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(8) as pool:
        warnings.simplefilter("always")
        list(pool.map(lambda turn: add(partial, 65 + turn % 4), range(2000)))
    assert (list(partial.misses().values()), len(caught)) == ([500] * 4, 4)


def test_the_counts_are_bounded_and_say_when_they_stop(empty, monkeypatch):
    monkeypatch.setattr(misses, "EXACT_KEYS", 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (*range(1, 131), 3):
            add(empty, rows)
    counts = {dict(key.dims)["rows"]: count for key, count in empty.misses().items()}
    assert counts == {1: 1, 2: 1, 3: 2, 4: 1, 8: 4, 16: 8, 32: 16, 64: 32}
    assert len(caught) == 9
    assert str(caught[-1].message).endswith("over 8 keys have missed, so this is the last warning")


def test_an_absent_cache_warns_and_loads_empty(cache):
    for exists in (False, True):
        with pytest.warns(FallbackWarning, match=f"there is no release in {cache}") as caught:
            kernels = kernelforge.load(cache, on_miss="fallback")
        kernels.preload("cpu")
        assert (kernels.release, caught[0].filename, cache.exists()) == (None, __file__, exists)
        cache.mkdir(exist_ok=True)


@pytest.mark.parametrize("folder", ["libraries", "releases", "generations"])
def test_a_damaged_cache_still_raises(cache, tmp_path, folder):
    build(cache, write_spec(tmp_path, "model", add_entry()))
    path = min((cache / folder).iterdir())
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(CacheError, match=f"{path} is damaged"):
        kernelforge.load(cache, on_miss="fallback")
    with pytest.raises(CacheError, match="holds no release"):
        kernelforge.load(path, on_miss="fallback")


def test_without_a_reference_the_miss_raises_and_says_why(partial, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernelforge.frontend.loader", None)
    with pytest.raises(KernelMissError, match=r"no fallback: this kernelforge has no reference for add: .*\n  nearest"):
        add(partial, 65)


@pytest.mark.parametrize("op", OPS)
def test_an_invalid_call_never_falls_back(empty, op):
    key = key_of(op)
    *others, last = inputs_at(key, "cpu")
    for bad in (last.double(), last.to("meta"), 1.0):
        with pytest.raises(ArgumentError):
            call(getattr(empty, op), key, [*others, bad])
    assert empty.misses() == {}


def test_overlap_is_judged_alike_with_and_without_a_library(empty, partial):
    buffer, seen = torch.zeros(600), set()
    strides = strategies.sampled_from([0, 1, 2, 3, 4, 8, 9, 12, 24])
    views = strategies.tuples(strategies.tuples(strides, strides), strategies.integers(0, 40))

    def verdict(kernels, a, b, out):
        try:
            kernels.add(a, b, out=out)
        except ArgumentError as error:
            return str(error)
        return "served"

    @hypothesis.given(strategies.tuples(strategies.integers(1, 3), strategies.integers(1, 4)), views, views, views)
    def check(shape, first, second, third):
        a, b, out = (buffer.as_strided(shape, *layout) for layout in (first, second, third))
        for tensors in ((a, b, out), (out, b, out)):
            seen.add(found := verdict(empty, *tensors))
            assert found == verdict(partial, *tensors)

    check()
    assert len(seen) == 4
