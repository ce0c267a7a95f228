"""A plugin that is broken on purpose: each bad config is recorded with its reason, and the others are measured."""

import shutil

import pytest
import torch

import kernelforge
from kernelforge.compiler import compiling
from kernelforge.store.tuning import read_records
from tests.helpers import PLUGINS, cli, cli_json, write_spec

pytestmark = pytest.mark.slow

REASONS = {
    "faults": {"cpu": "it crashed: Segmentation fault", "cuda": "it faulted: CUDA error"},
    "hangs": "it did not finish within 3 s",
    "raises": "it does not compile: kernel.py:15: ValueError: no such luck",
    "crashes_the_compiler": "it does not compile: the compiler crashed: Aborted",
    "bad_source": "it does not compile",
    "bad_symbol": "no_such_function",
    "writes_after": "it wrote 4 bytes outside y",
    "writes_after_in_place": "it wrote 4 bytes outside total",
    "one_wrong": "1 of 32 elements of y are wrong; y[0, 5]",
    "one_wrong_in_place": "1 of 32 elements of total are wrong; total[0, 7]",
    "varies": "it varies between runs",
}


def spec_of(folder, more="", plugin="broken"):
    entry = "op: broken, dtypes: float32, shapes: {rows: 1..8, cols: 32}, tune_at: {rows: 1}"
    return write_spec(folder, "model", entry + more, plugin=plugin)


@pytest.fixture(scope="module")
def tuned(target, tmp_path_factory):
    cache = tmp_path_factory.mktemp("broken")
    cli("tune", spec_of(cache), "--timeout", 3, "--target", target, "--cache", cache)
    return cache


@pytest.mark.parametrize("strategy", REASONS)
def test_a_bad_config_is_recorded_with_its_reason(tuned, device, strategy):
    first, second = (
        {c.strategy: why for c, why in each.rejected.items()} for each in read_records(tuned / "tuning", "broken")
    )
    wanted = REASONS[strategy]
    assert (wanted[device] if isinstance(wanted, dict) else wanted) in first[strategy]
    assert strategy in second


def test_the_right_configs_are_measured_from_the_same_inputs_and_served(tuned, device):
    for record in read_records(tuned / "tuning", "broken"):
        assert sorted(timing.config.strategy for timing in record.timings) == ["right", "right_too"]
    x, total = torch.randn(5, 32, device=device), torch.zeros(5, 32, device=device)
    assert torch.equal(kernelforge.load(tuned).broken(x, total), 2 * x)
    assert torch.equal(total, x)


def test_a_config_that_hung_is_not_run_at_the_next_point(tuned):
    for record in read_records(tuned / "tuning", "broken"):
        assert next(why for c, why in record.rejected.items() if c.strategy == "hangs").startswith("at float32 rows=1 ")


def test_a_rejected_config_is_never_built_and_never_measured_twice(tuned, target, tmp_path):
    spec, before = spec_of(tmp_path, ", strategies: one_wrong"), read_records(tuned / "tuning", "broken")
    stderr = cli("build", spec, "--target", target, "--cache", tuned, status=1).stderr
    assert "would be served by one_wrong, which `tune` rejected" in stderr
    assert "no config computes broken" in cli("tune", spec, "--target", target, "--cache", tuned, status=1).stderr
    assert read_records(tuned / "tuning", "broken") == before


def test_a_compiler_that_hangs_loses_only_its_config(cache, tmp_path, monkeypatch):
    (plugin := tmp_path / "plugin").mkdir()
    for source in (PLUGINS / "broken").glob("*.py"):
        (plugin / source.name).write_text(source.read_text().replace("os.abort()", "os.system('sleep 100')"))
    monkeypatch.setattr(compiling, "MOST_SECONDS", 8)
    spec = spec_of(tmp_path, ", strategies: [right, crashes_the_compiler]", plugin)
    point, _ = cli_json("tune", spec, "--target", "cpu", "--cache", cache)["points"]
    assert [each["reason"] for each in point["rejected"]] == [
        "it does not compile: the compiler did not finish within 8 s"
    ]


SLOW_TO_COMPARE = """
import functools, time, torch

pause = functools.cache(time.sleep)


class SlowToCompare(torch.Tensor):
    def norm(self):
        pause(3)
        return super().norm()


REFERENCES = {"broken": Reference(lambda x, total: broken(x, total).as_subclass(SlowToCompare), inputs)}
"""


def test_a_slow_comparison_is_not_taken_for_a_config_that_hangs(cache, tmp_path):
    plugin = shutil.copytree(PLUGINS / "broken", tmp_path / "plugin")
    with (plugin / "reference.py").open("a") as reference:
        reference.write(SLOW_TO_COMPARE)
    spec = spec_of(tmp_path, ", strategies: [right, one_wrong]", plugin)
    point, _ = cli_json("tune", spec, "--timeout", 2, "--target", "cpu", "--cache", cache)["points"]
    (rejected,) = point["rejected"]
    assert REASONS["one_wrong"] in rejected["reason"]
