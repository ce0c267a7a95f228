"""A cache that format 1's first version wrote. Never make it again: every later version must open it as it is."""

import platform
import shutil

import pytest

import kernelforge
from kernelforge import CacheError
from kernelforge.keys import Key
from kernelforge.store import tuning
from tests.helpers import ROOT, add_spec, assert_serves, build, cli, cli_json, contents, inputs_at

FIXTURE = ROOT / "tests" / "fixtures" / "format1" / "cache"
RELEASE = "bc3d0f70d86c2569"
ADD = Key("add", "float16", (), (("rows", 16), ("cols", 4096)))
ROTARY_DIMS = {"tokens": 3, "q_heads": 2, "kv_heads": 1, "head_size": 16, "rotary_dim": 8}
ROTARY = Key("rotary_embedding", "bfloat16", (("is_neox", "false"),), tuple(ROTARY_DIMS.items()))


@pytest.fixture
def copy(cache):
    return shutil.copytree(FIXTURE, cache)


def served(cache):
    return {(each["spec"], each["op"], each["target"]) for each in cli_json("ls", "--cache", cache)["variants"]}


def test_it_serves_or_says_that_it_was_built_for_another_machine(copy, device, target):
    if platform.machine() != "x86_64":
        with pytest.raises(CacheError, match="was built for x86_64 hosts"):
            kernelforge.load(copy)
        return
    kernels = kernelforge.load(copy)
    assert kernels.release == RELEASE
    if target not in ("cpu", "sm_90a"):
        with pytest.raises(CacheError, match="was built for cpu, sm_90a"):
            kernels.preload(device)
        return
    for key in (ADD, *[ROTARY] * (device == "cpu")):
        assert_serves(kernels, key, inputs_at(key, device))
    assert cli_json("verify", "--numerics", "--target", target, "--cache", copy)["numerics"]["kernels"] == 3
    assert contents(copy) == contents(FIXTURE)


def test_its_tuning_records_are_read_whole():
    records = tuning.read_records(FIXTURE / "tuning", "add")
    assert [(each.gpu, each.target, each.key, len(each.timings)) for each in records] == [
        ("cpu", "cpu", ADD, 2),
        ("NVIDIA H100 80GB HBM3", "sm_90a", ADD, 2),
    ]
    assert all(timing.microseconds > 0 and timing.config.knobs for each in records for timing in each.timings)


def test_it_is_built_on_shipped_rolled_back_and_collected(copy, tmp_path):
    held = {("first", "add", "cpu"), ("first", "add", "sm_90a"), ("second", "rotary_embedding", "cpu")}
    assert (served(copy), cli_json("verify", "--cache", copy)["problems"]) == (held, [])
    cli("export", tmp_path / "bundle", "--cache", copy)
    cli("push", tmp_path / "remote", "--cache", tmp_path / "bundle")
    assert cli_json("pull", tmp_path / "remote", "--cache", tmp_path / "pulled")["release"] == RELEASE

    build(copy, add_spec(copy, 8))
    assert served(copy) == held | {("cols8", "add", "cpu")}
    assert cli_json("rollback", "--cache", copy)["release"] == RELEASE
    cli("rollback", "--cache", copy)
    cli("gc", "--keep", 1, "--min-age", 0, "--cache", copy)
    cli("verify", "--cache", copy)
    assert served(copy) == held - {("first", "add", "sm_90a")}
