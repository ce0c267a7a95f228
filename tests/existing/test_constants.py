"""Constants that are equal but not the same. TileLang alone gives them all the kernel of the first."""

import dataclasses
import functools

import numpy as np
import pytest
import torch

import kernelforge
from kernelforge.frontend.memos import Memo
from kernelforge.frontend.recording import read_recording
from kernelforge.runtime.interception import record_all
from tests.existing.helpers import fresh, missing, write
from tests.helpers import build

SOURCE = """
@tilelang.jit(target=TARGET)
def eager(x, factor):
    x: T.Tensor[[1], T.float32]
    y = T.empty([1], T.float32)
    with T.Kernel(1, threads=1):
        y[0] = x[0] * factor
    return y


def scale(factor, dtype="float32"):
    @T.prim_func
    def main(x: T.Tensor((1,), dtype), y: T.Tensor((1,), dtype)):
        with T.Kernel(1, threads=1):
            y[0] = x[0] * factor

    return main


@tilelang.jit(out_idx=[1], target=TARGET)
def lazy(factor, dtype="float32"):
    return scale(factor, dtype)


@tilelang.jit(out_idx=[1], target=TARGET)
def nested(factors):
    return scale(factors[0])


@tilelang.autotune(configs=[{"unused": 1}])
@tilelang.jit(out_idx=[1], target=TARGET)
def tuned(factor, unused=0):
    return scale(factor)
"""
WAYS = {
    "eager": lambda module, x, factor: module.eager(x, factor),
    "by keyword": lambda module, x, factor: module.eager(x, factor=factor),
    "compile": lambda module, x, factor: module.lazy.compile(factor)(x),
    "lazy": lambda module, x, factor: module.lazy(factor)(x),
    "in a tuple": lambda module, x, factor: module.nested((factor,))(x),
    "autotuned": lambda module, x, factor: module.tuned(factor)(x),
}


def program(folder, target="c"):
    return write(folder / "program.py", SOURCE.replace("TARGET", repr(target)))


def signs(way, module, factors, device="cpu"):
    return [WAYS[way](module, torch.ones(1, device=device), factor).signbit().item() for factor in factors]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("constants")
    for way in WAYS:
        for factor in (0.0, -0.0):
            with missing(folder / "seen"):
                signs(way, fresh(program(folder)), [factor])
    build(folder / "cache", folder / "seen")
    return folder / "cache"


@pytest.mark.parametrize("first", [0.0, -0.0])
@pytest.mark.parametrize("way", WAYS)
def test_each_zero_is_served_its_own_kernel(built, tmp_path, way, first):
    module, factors = fresh(program(tmp_path)), [first, -first, first, -first, first * 1, 0]
    kernelforge.intercept(built)
    assert signs(way, module, factors) == np.signbit(factors).tolist()


def test_a_float_is_not_served_the_kernel_of_an_integer(tmp_path, cache):
    x = torch.tensor([2**24 + 1], dtype=torch.int32)
    for factor in (2, 2.0):
        with missing(tmp_path / "seen"):
            fresh(program(tmp_path)).lazy(factor, "int32")
    build(cache, tmp_path / "seen")
    kernelforge.intercept(cache)
    lazy = fresh(program(tmp_path)).lazy
    assert [lazy(factor, "int32")(x).item() for factor in (2, 2.0, 2)] == [2**25 + 2, 2**25, 2**25 + 2]


def test_two_entries_of_one_function_get_their_own_zeros(tmp_path, cache):
    program(tmp_path)
    (tmp_path / "spec.yaml").write_text("""kernels:
      - {name: positive, jit: 'program.py:lazy', args: {factor: 0.0}}
      - {name: negative, jit: 'program.py:lazy', args: {factor: -0.0}}
    """)
    build(cache, tmp_path / "spec.yaml")
    kernels = kernelforge.load(cache)
    assert [op(torch.ones(1)).signbit().item() for op in (kernels.positive, kernels.negative)] == [False, True]


def test_a_remembered_kernel_is_not_traced_again(built, tmp_path, monkeypatch):
    kernelforge.intercept(built)
    module = fresh(program(tmp_path))
    kernels = [module.lazy(0.0), module.lazy(-0.0)]
    monkeypatch.delattr(module, "scale")
    assert [module.lazy(float("0")), module.lazy(factor=-0.0), module.lazy(0.0)] == [*kernels, kernels[0]]


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
def test_both_zeros_are_recorded_from_one_run(way, tmp_path, cache, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = program(tmp_path, "cuda")
    record_all(tmp_path / "seen")
    assert signs(way, fresh(path), [0.0, -0.0, 0.0], "cuda") == [False, True, False]
    assert len(read_recording(tmp_path / "seen").entries) == 2
    build(cache, tmp_path / "seen", target="sm_90a")
    kernelforge.intercept(cache)
    assert signs(way, fresh(path), [-0.0, 0.0, -0.0], "cuda") == [True, False, True]


@dataclasses.dataclass(frozen=True)
class Config:
    fill: float


class OwnEquality:
    def __init__(self, fill, parent=None):
        self._fill, self.parent = [{"value": fill}], parent or self

    def __eq__(self, other):
        return self._fill == other._fill

    def __hash__(self):
        return 0

    @functools.cached_property
    def size(self):
        return 1


def test_what_an_object_has_cached_does_not_make_it_another_key():
    traced = OwnEquality(0.0)
    assert Memo({traced: traced.size})[OwnEquality(0.0)] == 1


@pytest.mark.parametrize(
    "hold", [lambda each: each, lambda each: ((each,),), lambda each: frozenset([each]), Config, OwnEquality]
)
def test_a_memo_keeps_what_it_replaces_and_tells_equal_keys_apart(hold):
    zeros = [-0.0, 0.0, 0, False, np.float32(0), -np.float32(0)]
    memo = Memo({hold(zeros[0]): 0})
    for index, zero in enumerate(zeros[1:], 1):
        assert hold(zero) not in memo
        memo[hold(zero)] = index
    del memo[hold(False)]
    assert (list(memo.values()), len(memo)) == ([0, 1, 2, 4, 5], 5)
