"""A cache that format 2's first version wrote. Never make it again: every later version must open it as it is.

Beside `add` it has two plugins' ops. One has a memset, two launches and a workspace. The other has a size that is an
expression, an integer scalar and a boolean one.
"""

import shutil

import pytest
import torch

from kernelforge import ArgumentError
from kernelforge.store import tuning
from tests.helpers import ROOT, add_spec, build, cli_json, contents, serves
from tests.store.test_format1 import formats, load_if_it_fits, served

FIXTURE = ROOT / "tests" / "fixtures" / "format2" / "cache"
RELEASE = "e2a939a3c5fa0663"
OPS = ("add", "segment_sum", "staged")
HELD = {("first", op, target) for op in OPS for target in ("cpu", "sm_90a")}


@pytest.fixture
def copy(cache):
    return shutil.copytree(FIXTURE, cache)


def test_it_serves_or_says_that_it_was_built_for_another_machine(copy, device, target):
    if (kernels := load_if_it_fits(copy, RELEASE, device, target)) is None:
        return
    a, b = torch.randn(2, 16, 4096, dtype=torch.float16, device=device)
    assert torch.equal(kernels.add(a, b), a + b)
    x = torch.randn(9, 32, device=device)
    assert torch.equal(kernels.staged(x), x + 1)
    tokens, cu_seqlens = torch.ones(9, 8, device=device), torch.tensor([0, 2, 9], dtype=torch.int32, device=device)
    assert kernels.segment_sum(tokens, cu_seqlens, -1)[:, 0].tolist() == [2, 7]
    assert kernels.segment_sum(tokens, cu_seqlens, 3, negate=True)[:, 0].tolist() == [-2, -3]
    with pytest.raises(ArgumentError, match="window is int32"):
        kernels.segment_sum(tokens, cu_seqlens, 2**31)
    assert contents(copy) == contents(FIXTURE)


@pytest.mark.parametrize("op", OPS)
def test_its_tuning_records_are_read_whole(op):
    (record,) = tuning.read_records(FIXTURE / "tuning", op)
    assert record.fingerprints.keys() == {str(timing.config) for timing in record.timings} != set()
    assert record.searched_code.keys() == set(record.strategies)


def test_it_is_shipped_as_it_is(copy, tmp_path):
    assert (served(copy), cli_json("verify", "--cache", copy)["problems"]) == (HELD, [])
    bundle, remote, pulled = tmp_path / "bundle", tmp_path / "remote", tmp_path / "pulled"
    assert cli_json("export", bundle, "--cache", copy)["release"] == RELEASE
    assert cli_json("push", remote, "--cache", bundle)["release"] == RELEASE
    assert cli_json("pull", remote, "--cache", pulled)["release"] == RELEASE
    assert [formats(each) for each in (bundle, remote, pulled)] == [(2, 2, 2)] * 3


def test_it_takes_a_new_build(copy):
    build(copy, add_spec(copy, 8))
    assert served(copy) == HELD | {("cols8", "add", "cpu")}
    assert serves(copy, 8)
    assert contents(FIXTURE).items() <= contents(copy).items()
