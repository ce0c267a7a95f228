"""Which tuning record gives a bucket its config."""

import pytest

from kernelforge import shipped
from kernelforge.compiler.build import Builder
from kernelforge.compiler.objects import kernel_source
from kernelforge.frontend.loader import known_ops
from kernelforge.keys import Config, Key
from kernelforge.spec import read_spec
from kernelforge.store.cache import Cache
from kernelforge.store.release import Choice
from kernelforge.store.tuning import Record, Timing, write_records
from kernelforge.targets import CPU
from tests.helpers import add_entry, write_spec

DIRECT, VECTORS = Config.of("direct", lanes=1), Config.of("explicit_parallel", lanes=4)
BOTH = ("direct", "explicit_parallel")


@pytest.fixture(autouse=True)
def given(tmp_path, monkeypatch):
    monkeypatch.setattr(shipped, "TUNING", tmp_path / "shipped")
    return tmp_path / "shipped"


@pytest.fixture
def own(cache):
    return cache / "tuning"


def add_record(root, gpu, rows, *configs, cols=8, source=None, tried=BOTH):
    key = Key("add", "float32", (), (("rows", rows), ("cols", cols)))
    timings = tuple(Timing(config, 1.0 + place, 0.0) for place, config in enumerate(configs))
    write_records(root, [Record(gpu, "cpu", key, tried, timings, source or kernel_source(known_ops()["add"]), {})])


@pytest.fixture
def plan(cache, tmp_path):
    def buckets(models=(), extra=""):
        spec = read_spec(write_spec(tmp_path, "model", add_entry(8, "1..64") + extra))
        ((served,),) = Builder(Cache(cache), models=models).plan([(spec, CPU)]).values()
        return {str(bucket.spans[0]): bucket.choice for bucket in served.buckets}

    return buckets


def test_without_records_the_default_serves_the_whole_range(plan):
    assert plan() == {"1..64": Choice(VECTORS)}
    assert plan(extra=", strategies: direct") == {"1..64": Choice(DIRECT)}


def test_a_record_serves_the_sizes_up_to_its_point_and_neighbours_merge(plan, own):
    add_record(own, "A", 2, VECTORS, DIRECT)
    add_record(own, "A", 8, DIRECT, VECTORS)
    add_record(own, "A", 16, DIRECT, VECTORS)
    add_record(own, "A", 64, DIRECT, VECTORS, cols=16)
    assert plan() == {"1..2": Choice(VECTORS, "A"), "3..16": Choice(DIRECT, "A"), "17..64": Choice(VECTORS)}
    assert plan(extra=", strategies: explicit_parallel")["1..16"] == Choice(VECTORS, "A")


def test_the_named_model_comes_first_and_own_records_beat_shipped_ones(plan, own, given):
    add_record(given, "NVIDIA H100 PCIe", 64, DIRECT)
    add_record(given, "NVIDIA H200", 64, DIRECT)
    add_record(own, "NVIDIA H200", 64, VECTORS)
    assert plan() == {"1..64": Choice(VECTORS, "NVIDIA H200")}
    assert plan(["h100", "NVIDIA H200"]) == {"1..64": Choice(DIRECT, "NVIDIA H100 PCIe")}
    assert plan(["B200", "NVIDIA H100 PCIe"]) == {"1..64": Choice(DIRECT, "NVIDIA H100 PCIe")}


def test_a_stale_record_is_used_while_its_config_is_valid(plan, own):
    add_record(own, "A", 32, DIRECT, source="older")
    add_record(own, "A", 64, Config.of("direct", lanes=999), source="older")
    assert plan() == {"1..32": Choice(DIRECT, "A", stale=True), "33..64": Choice(VECTORS)}


def test_a_record_of_one_slow_strategy_does_not_displace_the_default(plan, own):
    add_record(own, "A", 64, DIRECT, tried=("direct",))
    assert plan() == {"1..64": Choice(VECTORS)}
    assert plan(extra=", strategies: direct") == {"1..64": Choice(DIRECT, "A")}


def test_a_record_also_serves_down_to_half_its_size_along_the_other_ranged_dimensions(plan, own):
    add_record(own, "A", 64, DIRECT, cols=7)
    assert plan() == {"1..64": Choice(VECTORS)}
    add_record(own, "A", 64, DIRECT, cols=15)
    assert plan() == {"1..64": Choice(DIRECT, "A")}
    add_record(own, "A", 16, VECTORS, cols=12)
    add_record(own, "A", 2, DIRECT, cols=8)
    assert plan() == {"1..2": Choice(DIRECT, "A"), "3..16": Choice(VECTORS, "A"), "17..64": Choice(DIRECT, "A")}
