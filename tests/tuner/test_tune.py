import pytest
import torch

import kernelforge
from kernelforge import BuildError
from kernelforge.frontend.loader import known_ops
from kernelforge.keys import Key
from kernelforge.store.tuning import read_records
from kernelforge.targets import CPU
from kernelforge.tuner.check import WrongResultError, compare
from kernelforge.tuner.device import find_device
from tests.helpers import add_entry, cli, cli_json, write_spec

GLA = "op: gla_decode, dtypes: bfloat16, shapes: {batch: 1..2, heads: 2, dim_k: 16, dim_v: 64}"


def twice(strategies, rows):
    shapes = f"{{rows: {rows}, cols: 32}}"
    return f"op: twice, dtypes: float32, strategies: {strategies}, shapes: {shapes}, tune_at: {{rows: 1}}"


def test_tune_records_winners_builds_them_and_repeats_nothing(device, target, cache, tmp_path):
    spec = write_spec(tmp_path, "model", add_entry(64, "1..6") + ", tune_at: {rows: 2}", GLA)
    tune = ("tune", spec, "--target", target, "--cache", cache)
    first = cli_json(*tune)
    assert [(point["measured"], point["rejected"]) for point in first["points"]] == [(True, [])] * 4

    records = read_records(cache / "tuning", "add")
    assert [record.key.size("rows") for record in records] == [2, 6]
    for record in records:
        assert sorted(timing.config.strategy for timing in record.timings) == ["direct", "explicit_parallel"]
        assert all(timing.microseconds > 0 and timing.error <= 1 for timing in record.timings)
        assert {"tilelang", "torch"} <= record.versions.keys()
    variants = cli_json("ls", "--cache", cache)["variants"]
    assert all(variant["tuned"] for variant in variants)
    assert variants[0]["buckets"][-1]["config"] == records[-1].timings[0].config.to_json()
    a = torch.randn(5, 64, device=device)
    assert torch.equal(kernelforge.load(cache).add(a, a), a + a)

    second = cli(*tune).stdout
    assert "4 points already had current records" in second
    assert f"release {first['release']}" in second
    assert all(point["measured"] for point in cli_json(*tune, "--force")["points"])


@pytest.mark.slow
def test_a_config_that_is_wrong_at_either_end_is_rejected(device, target, cache, tmp_path):
    """One skips a row in 1,000. The other is right at the tuning point, and wrong at the bucket's low end."""
    spec = write_spec(tmp_path, "model", twice("[right, skips_a_row, wrong_on_odd_rows]", "3..2000"), plugin="samples")
    (point,) = cli_json("tune", spec, "--target", target, "--cache", cache)["points"]
    assert [timing["strategy"] for timing in point["timings"]] == ["right"]
    reasons = {item["strategy"]: item["reason"] for item in point["rejected"]}
    assert "rows=2000 cols=32, 64 of 64,000 elements of y are wrong; y[999, 0] is nan" in reasons["skips_a_row"]
    assert "rows=3 cols=32, 96 of 96 elements" in reasons["wrong_on_odd_rows"]
    x = torch.randn(1001, 32, device=device)
    assert torch.equal(kernelforge.load(cache).twice(x), 2 * x)


@pytest.mark.parametrize("command", ["tune", "bench"])
def test_nothing_is_timed_or_published_when_no_config_is_right(cache, tmp_path, command):
    spec = write_spec(tmp_path, "model", twice("skips_a_row", 1000), plugin="samples")
    assert (
        "32 of 32,000 elements of y are wrong"
        in cli(command, spec, "--target", "cpu", "--cache", cache, status=1).stderr
    )
    assert cli_json("ls", "--cache", cache)["release"] is None


@pytest.mark.parametrize("command", ["tune", "bench"])
def test_a_point_too_large_for_the_device_is_named(target, cache, tmp_path, command):
    spec = write_spec(tmp_path, "model", add_entry(2**20, 2**30))
    stderr = cli(command, spec, "--target", target, "--cache", cache, status=1).stderr
    assert f"rows={2**30} cols={2**20} and its float64 reference do not fit" in stderr


@pytest.mark.slow
def test_a_point_too_large_leaves_the_others_measured(cache, tmp_path):
    spec = write_spec(tmp_path, "model", add_entry(1024, f"1..{2**40}") + ", tune_at: {rows: 1}")
    assert "do not fit" in cli("tune", spec, "--target", "cpu", "--cache", cache, status=1).stderr
    assert [record.key.size("rows") for record in read_records(cache / "tuning", "add")] == [1]


def test_a_container_limit_counts_as_the_memory_that_there_is(tmp_path, monkeypatch):
    limit, key = tmp_path / "memory.max", Key("add", "float32", (), (("rows", 1024), ("cols", 1024)))
    monkeypatch.setattr("kernelforge.workers.limits._CGROUPS", tmp_path)
    limit.write_text("max\n")
    with find_device(CPU).measuring(known_ops()["add"], key):
        limit.write_text(f"{20 << 20}\n")
    with pytest.raises(BuildError, match="do not fit"), find_device(CPU).measuring(known_ops()["add"], key):
        pass


def test_a_wrong_element_is_found_in_any_piece(monkeypatch):
    monkeypatch.setattr("kernelforge.tuner.check._PIECE", 4)
    want = torch.ones(3, 5, dtype=torch.float64)
    for at in range(15):
        got = want.float()
        got.view(-1)[at] = torch.nan
        with pytest.raises(WrongResultError, match=rf"^1 of 15 elements of y are wrong; y\[{at // 5}, {at % 5}\]"):
            compare("y", got, want)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_one_wrong_element_is_enough(dtype):
    want = torch.randn(100_000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    want[7] = 1
    assert compare("y", want.to(dtype), want) <= 0.5
    for wrong in (1 + max(2 * torch.finfo(dtype).eps, 1e-4), torch.nan, torch.inf):
        got = want.to(dtype)
        got[7] = wrong
        with pytest.raises(WrongResultError, match=r"^1 of 100,000 elements of y are wrong; y\[7\]"):
            compare("y", got, want)
