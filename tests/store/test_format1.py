"""A cache that format 1's first version wrote. Never make it again: every later version must open it as it is."""

import json
import platform
import runpy
import shutil
import zipfile

import pytest

import kernelforge
from kernelforge import CacheError
from kernelforge.keys import Key
from kernelforge.store import history, tuning
from kernelforge.store.cache import Cache
from tests.helpers import ROOT, add_spec, assert_serves, build, cli, cli_json, contents, inputs_at, serves

FIXTURE = ROOT / "tests" / "fixtures" / "format1" / "cache"
RELEASE = "bc3d0f70d86c2569"
CPU_RELEASE = "0fc579dcdbbd847e"
HELD = {("first", "add", "cpu"), ("first", "add", "sm_90a"), ("second", "rotary_embedding", "cpu")}
ADD = Key("add", "float16", (), (("rows", 16), ("cols", 4096)))
ROTARY_DIMS = {"tokens": 3, "q_heads": 2, "kv_heads": 1, "head_size": 16, "rotary_dim": 8}
ROTARY = Key("rotary_embedding", "bfloat16", (("is_neox", "false"),), tuple(ROTARY_DIMS.items()))
#: The code that the first version's `export --wheel` put beside a bundle.
FIRST_PACKAGE = """
import os
from typing import Literal

import kernelforge

PATH = os.path.join(os.path.dirname(__file__), "bundle")


def load(
    *, on_miss: Literal["raise", "fallback"] = "raise", miss_log: str | os.PathLike[str] | None = None, pdl: bool = True
) -> kernelforge.Kernels:
    return kernelforge.load(PATH, on_miss=on_miss, miss_log=miss_log, pdl=pdl)
"""

needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the fixture's libraries are for x86_64")


@pytest.fixture
def copy(cache):
    return shutil.copytree(FIXTURE, cache)


@pytest.fixture(scope="module")
def _built_on(tmp_path_factory):
    cache = shutil.copytree(FIXTURE, tmp_path_factory.mktemp("upgraded") / "cache")
    build(cache, add_spec(cache, 8))
    return cache


@pytest.fixture
def upgraded(_built_on, cache):
    """A copy that has taken one new build, as generation 6."""
    return shutil.copytree(_built_on, cache)


def stated(path):
    return json.loads(path.read_bytes())["format"]


def formats(folder):
    """What a server meets in turn: those of `format.json`, the current generation and its manifest."""
    cache = Cache(folder)
    paths = cache.format_path, cache.generation_path(cache.highest()), cache.manifest_path(cache.current().id)
    return tuple(map(stated, paths))


def served(cache):
    return {(each["spec"], each["op"], each["target"]) for each in cli_json("ls", "--cache", cache)["variants"]}


def load_if_it_fits(cache, release, device, target):
    """A fixture's kernels. Where it was built for another host or GPU, this checks the error and gives None."""
    if platform.machine() != "x86_64":
        with pytest.raises(CacheError, match="was built for x86_64 hosts"):
            kernelforge.load(cache)
        return None
    kernels = kernelforge.load(cache)
    assert kernels.release == release
    if target not in ("cpu", "sm_90a"):
        with pytest.raises(CacheError, match="was built for cpu, sm_90a"):
            kernels.preload(device)
        return None
    return kernels


def test_it_serves_or_says_that_it_was_built_for_another_machine(copy, device, target):
    if (kernels := load_if_it_fits(copy, RELEASE, device, target)) is None:
        return
    for key in (ADD, ROTARY) if device == "cpu" else (ADD,):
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


def test_it_is_shipped_as_it_is(copy, tmp_path):
    assert (served(copy), cli_json("verify", "--cache", copy)["problems"]) == (HELD, [])
    bundle, remote, pulled = tmp_path / "bundle", tmp_path / "remote", tmp_path / "pulled"
    assert cli_json("export", bundle, "--cache", copy)["release"] == RELEASE
    assert contents(bundle).items() - contents(FIXTURE).items() == {
        ("generations/00000001.json", (FIXTURE / "generations" / "00000003.json").read_bytes())
    }
    assert cli_json("push", remote, "--cache", bundle)["release"] == RELEASE
    assert cli_json("pull", remote, "--cache", pulled)["release"] == RELEASE
    assert [formats(each) for each in (bundle, remote, pulled)] == [(1, 1, 1)] * 3
    assert contents(copy) == contents(FIXTURE)


def test_a_part_of_a_release_has_the_id_that_the_first_version_gave_it(copy, tmp_path):
    assert cli_json("export", tmp_path / "bundle", "--target", "cpu", "--cache", copy)["release"] == CPU_RELEASE
    assert cli_json("drop", "first", "--target", "sm_90a", "--cache", copy)["release"] == CPU_RELEASE
    assert formats(tmp_path / "bundle") == formats(copy) == (1, 1, 1)


@needs_x86
def test_the_first_versions_wheel_still_loads(copy, tmp_path):
    wheel = cli_json("export", tmp_path, "--wheel", "old", "--cache", copy)["path"]
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
        assert b"Requires-Dist: kernelforge-aot>=0.1.0\n" in archive.read(f"old-0+r{RELEASE}.dist-info/METADATA")
    (tmp_path / "old" / "__init__.py").write_text(FIRST_PACKAGE)
    load = runpy.run_path(tmp_path / "old" / "__init__.py")["load"]
    kernels = load(on_miss="fallback", miss_log=tmp_path / "misses", pdl=False)
    assert_serves(kernels, ADD, inputs_at(ADD, "cpu"))
    assert (kernels.release, kernels.misses()) == (RELEASE, {})


@pytest.mark.parametrize("is_empty", [False, True])
def test_work_that_publishes_nothing_shuts_no_earlier_version_out(cache, tmp_path, monkeypatch, is_empty):
    if not is_empty:
        shutil.copytree(FIXTURE, cache)
    cli("merge", FIXTURE, "--cache", cache)
    monkeypatch.setenv("CXX", str(tmp_path / "no-such-compiler"))
    cli("build", add_spec(cache, 8), "--target", "cpu", "--cache", cache, status=1)
    assert stated(cache / "format.json") == 1
    if not is_empty:
        assert formats(cache) == (1, 1, 1)


def test_a_new_build_joins_the_old_libraries_in_one_release(upgraded):
    assert served(upgraded) == HELD | {("cols8", "add", "cpu")}
    libraries = Cache(upgraded).current().libraries
    assert [(each.op, each.target, each.format) for each in libraries] == [
        ("add", "cpu", 2),
        ("add", "sm_90a", 1),
        ("rotary_embedding", "cpu", 1),
    ]
    assert libraries[1:] == Cache(FIXTURE).current().libraries[1:]
    # An earlier version refuses the new release by name, and can still load its own by id.
    assert formats(upgraded) == (1, 2, 2)
    assert contents(FIXTURE).items() <= contents(upgraded).items()


@needs_x86
def test_libraries_of_both_formats_serve_side_by_side(upgraded):
    kernels = kernelforge.load(upgraded)
    for key in (ADD, ROTARY):
        assert_serves(kernels, key, inputs_at(key, "cpu"))
    assert serves(upgraded, 8)
    assert kernelforge.load(upgraded, release=RELEASE).release == RELEASE


def test_a_rollback_gives_the_cache_back_to_an_earlier_version(upgraded):
    new = Cache(upgraded).current().id
    assert (cli_json("rollback", "--cache", upgraded)["release"], formats(upgraded)) == (RELEASE, (1, 1, 1))
    assert (cli_json("rollback", new, "--cache", upgraded)["release"], formats(upgraded)) == (new, (1, 2, 2))
    cli("rollback", CPU_RELEASE, "--cache", upgraded)
    cli("gc", "--keep", 1, "--min-age", 0, "--cache", upgraded)
    cli("verify", "--cache", upgraded)
    assert served(upgraded) == HELD - {("first", "add", "sm_90a")}


@pytest.mark.parametrize("number", [5, 6])
@pytest.mark.parametrize("part", ["generation", "spare", "manifest", "format"])
def test_a_repair_writes_each_file_in_the_format_that_it_had(upgraded, part, number):
    cache, whole = Cache(upgraded), contents(upgraded)
    paths = {
        "generation": cache.generation_path(number),
        "spare": cache.generation_path(number, "spare"),
        "manifest": cache.manifest_path(cache.generation(number).release),
        "format": cache.format_path,
    }
    paths[part].write_text("{")
    cache.prepare()
    history.mend(cache, number)
    assert contents(upgraded) == whole


def test_a_remote_and_a_server_follow_releases_of_both_formats(upgraded, tmp_path):
    remote, server, new = tmp_path / "remote", tmp_path / "server", Cache(upgraded).current().id
    for release, wanted in [(new, (2, 2, 2)), (RELEASE, (1, 1, 1)), (new, (1, 2, 2))]:
        cli("push", remote, "--release", release, "--cache", upgraded)
        assert cli_json("pull", remote, "--cache", server)["release"] == release
        assert formats(remote) == formats(server) == wanted


def test_a_new_cache_or_bundle_states_the_new_format_throughout(seeded, upgraded, tmp_path):
    cli("export", tmp_path / "bundle", "--cache", upgraded)
    assert formats(seeded) == formats(tmp_path / "bundle") == (2, 2, 2)
    with zipfile.ZipFile(cli_json("export", tmp_path, "--wheel", "new", "--cache", upgraded)["path"]) as archive:
        (metadata,) = [archive.read(name) for name in archive.namelist() if name.endswith("METADATA")]
    assert b"Requires-Dist: kernelforge-aot>=0.2.0\n" in metadata
