"""JSON that a formatter or a script has saved again, with its keys in another order."""

import json
import shutil

import pytest

from kernelforge import shipped
from kernelforge.compiler.build import Builder
from kernelforge.keys import Key
from kernelforge.runtime.misses.log import MissedKey
from kernelforge.spec import find_specs
from kernelforge.store import tuning
from kernelforge.store.cache import Cache
from kernelforge.targets import TARGETS
from tests.helpers import cli, cli_json, contents
from tests.store.test_format1 import FIXTURE, RELEASE
from tests.store.test_tuning import record

STYLES = {
    "sorted": lambda text: json.dumps(json.loads(text), sort_keys=True),
    "reversed": lambda text: json.dumps(json.loads(text, object_pairs_hook=lambda pairs: dict(pairs[::-1])), indent=2),
}


@pytest.fixture(params=STYLES)
def resave(request):
    def rewrite(*paths):
        assert paths
        for path in paths:
            path.write_text(STYLES[request.param](path.read_text()))

    return rewrite


def test_records_give_the_same_plan_as_before(resave, tmp_path, monkeypatch):
    def plan(cache):
        specs = find_specs(["add", "gla_decode", "rotary_embedding"])
        return Builder(Cache(cache)).plan([(spec, TARGETS["sm_90a"]) for spec in specs])

    before = plan(tmp_path / "empty")
    assert all(bucket.choice.tuned_on for served in before.values() for item in served for bucket in item.buckets)
    resave(*tuning.record_files(copy := shutil.copytree(shipped.TUNING, tmp_path / "copy")))
    monkeypatch.setattr(shipped, "TUNING", tmp_path / "none")
    cli("merge", copy, "--cache", tmp_path / "merged")
    assert plan(tmp_path / "merged") == before
    monkeypatch.setattr(shipped, "TUNING", copy)
    assert plan(tmp_path / "empty") == before


def test_records_merge_and_travel_without_duplicates(resave, tmp_path):
    first, second = (shutil.copytree(FIXTURE, tmp_path / name) for name in ("first", "second"))
    key = Key("add", "float32", (("a", "1"), ("b", "2")), (("rows", 1), ("cols", 8)))
    for cache in (first, second):
        tuning.write_records(cache / "tuning", [record(1)._replace(key=key)])
    resave(*tuning.record_files(second / "tuning"))
    before = contents(first), contents(second)
    for source, cache in ((first, second), (second, first)):
        assert cli_json("merge", source, "--cache", cache) == {"read": 3, "taken": 0}
    cli("push", tmp_path / "remote", "--cache", first)
    for command in ("push", "pull"):
        assert cli_json(command, tmp_path / "remote", "--cache", second)["moved"] == []
    assert (contents(first), contents(second)) == before


def test_a_new_measurement_replaces_the_record_of_its_point(resave, tmp_path):
    tuning.write_records(tmp_path, [record(1)])
    resave(*tuning.record_files(tmp_path))
    tuning.write_records(tmp_path, [record(1, 0.5)])
    assert tuning.read_records(tmp_path, "add") == [record(1, 0.5)._replace(revision=2)]


def test_a_generation_is_read_as_before_and_a_manifest_is_refused_until_its_spare_restores_it(resave, tmp_path):
    cache = Cache(shutil.copytree(FIXTURE, tmp_path / "cache"))
    resave(cache.format_path, *cache.path.glob("generations/*.json"))
    assert cli_json("verify", "--cache", cache.path)["release"] == RELEASE
    resave(cache.manifest_path(RELEASE))
    assert f"{cache.manifest_path(RELEASE)} is damaged" in cli("ls", "--cache", cache.path, status=1).stderr
    cli("rollback", RELEASE, "--cache", cache.path)
    assert cli_json("verify", "--cache", cache.path)["release"] == RELEASE


def test_a_miss_log_with_sorted_keys_gives_the_same_spec(tmp_path):
    line = MissedKey(*record(3).key, "cpu").to_line().decode()
    (tmp_path / "log").write_text(line)
    (tmp_path / "sorted").write_text(STYLES["sorted"](line))
    assert cli_json("suggest", tmp_path / "sorted") == cli_json("suggest", tmp_path / "log")
    assert cli_json("suggest", tmp_path / "sorted")["variants"][0]["dims"] == {"rows": [1, 4], "cols": [8, 8]}
