"""A user with no HOME and no entry in the password file, as in a container run under an arbitrary uid."""

import json
import pwd

import pytest
import torch

import kernelforge
from kernelforge import CacheError, FallbackWarning
from tests.helpers import ROOT, add_entry, cli, cli_json, finish, serves, start, write_spec
from tests.store.test_format1 import FIXTURE, RELEASE


@pytest.fixture(params=["default", "below the home", "below a deleted folder"])
def nowhere(request, monkeypatch, tmp_path):
    def unknown(uid):
        raise KeyError(uid)

    monkeypatch.setattr(pwd, "getpwuid", unknown)
    for name in ("HOME", "XDG_CACHE_HOME", "KERNELFORGE_CACHE"):
        monkeypatch.delenv(name, raising=False)
    (folder := tmp_path / "working").mkdir()
    monkeypatch.chdir(folder)
    if request.param != "default":
        monkeypatch.setenv("KERNELFORGE_CACHE", "~/kernels" if "home" in request.param else "kernels")
    if "deleted" in request.param:
        folder.rmdir()
    yield
    assert not list(tmp_path.glob("working/*"))


def test_a_command_that_needs_the_cache_gives_one_line_that_names_the_flag(nowhere, tmp_path):
    commands = [["ls"], ["ls", "--json"], ["verify"], ["gc"], ["rollback"], ["drop", "x"], ["merge", FIXTURE]]
    commands += [[name, "add", "--target", "cpu"] for name in ("build", "explain")]
    commands += [["export", tmp_path / "bundle"], ["push", tmp_path / "remote"], ["pull", FIXTURE]]
    for command in commands:
        (line,) = cli(*command, status=1).stderr.splitlines()
        assert line.startswith("error: ") and "--cache" in line
    assert cli_json("ls", "--cache", FIXTURE)["release"] == RELEASE


def test_a_command_that_needs_no_cache_works(nowhere, tmp_path):
    assert cli_json("check", "add")["specs"][0]["name"] == "add"
    assert cli_json("ops")["ops"] and cli_json("schema")["properties"]
    assert cli_json("new", tmp_path / "mine")["plugin"] == str(tmp_path / "mine")


def test_load_raises_and_with_fallback_warns_and_serves(nowhere):
    with pytest.raises(CacheError, match="KERNELFORGE_CACHE"):
        kernelforge.load()
    with pytest.warns(FallbackWarning, match="so torch serves every call; name a folder"):
        kernels = kernelforge.load(on_miss="fallback")
    with pytest.warns(FallbackWarning, match="add"):
        assert torch.equal(kernels.add(*torch.ones(2, 3, 8)), torch.full((3, 8), 2.0))


@pytest.mark.slow
def test_a_build_into_a_named_cache_compiles(cache, tmp_path):
    # Every Python process of the build reads this as it starts.
    (tmp_path / "sitecustomize.py").write_text("import pwd\npwd.getpwuid = lambda uid: {}[uid]\n")
    variables = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "USER", "LOGNAME"]) | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    finish(start("build", write_spec(tmp_path, "model", add_entry()), "--target", "cpu", "--cache", cache, **variables))
    assert serves(cache, 8)


def test_doctor_still_shows_what_it_found(nowhere, monkeypatch):
    monkeypatch.setattr("kernelforge.compiler.diagnosis.TILELANG", "0")
    document = json.loads(cli("doctor", "--json", status=1).stdout)
    (problem,) = document["problems"]
    assert "--cache" in problem
    assert document["found"]["cache"] is None and document["found"]["torch"]
