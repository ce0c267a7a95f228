"""push and pull, against a folder and against an S3 server on loopback."""

import json
import logging
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelforge.progress import SILENT
from kernelforge.store import documents, files, transfer, tuning
from kernelforge.store.bundle import make_bundle
from kernelforge.store.cache import Cache
from kernelforge.store.remote import Remote
from tests.helpers import add_entry, add_spec, build, cli, cli_json, contents, serves, write_spec
from tests.store.test_tuning import record


def moved(*arguments):
    return sorted(name.partition("/")[0] for name in cli_json(*arguments)["moved"])


def test_only_what_is_missing_moves_and_a_pulled_cache_builds_nothing(seeded, cache, url):
    build(seeded, write_spec(seeded.parent, "other", add_entry().replace("add", "mul")))
    assert (
        moved("push", url, "--cache", seeded)
        == moved("pull", url, "--cache", cache)
        == [*["libraries"] * 2, "releases"]
    )
    assert moved("push", url, "--cache", seeded) == moved("pull", url, "--cache", cache) == []
    first, second = Cache(seeded).current().id, build(seeded, add_spec(seeded, 8))["release"]
    assert moved("push", url, "--cache", seeded) == moved("pull", url, "--cache", cache) == ["libraries", "releases"]
    assert (serves(cache, 8), Cache(cache).generations(), Remote(url).highest()) == (True, [2, 1], 2)
    assert cli("verify", "--cache", cache).stderr == ""
    rebuilt = build(cache, add_spec(seeded, 8))
    assert (rebuilt["release"], rebuilt["compiled"]) == (second, 0)

    assert "lacks the specs cols8 on cpu" in cli("pull", url, "--release", first, "--cache", cache).stderr
    assert "lacks the specs cols8 on cpu" in cli("push", url, "--cache", cache).stderr
    assert cli_json("pull", url, "--cache", seeded)["release"] == first


def test_the_server_sees_each_library_put_once_and_before_the_generation(seeded, cache, s3, caplog):
    def requests(verb, *arguments):
        caplog.clear()
        cli(*arguments)
        return re.findall(rf"{verb} /kernels/watched/(libraries|releases|generations)/", caplog.text)

    caplog.set_level(logging.INFO, "werkzeug")
    push, pull = ("push", f"{s3}/watched", "--cache", seeded), ("pull", f"{s3}/watched", "--cache", cache)
    assert [requests("PUT", *push), requests("PUT", *push)] == [["libraries", "releases", "generations"], []]
    assert ["libraries" in requests("GET", *pull) for _ in range(2)] == [True, False]


def test_tuning_records_merge_both_ways(seeded, cache, url):
    tuning.write_records(seeded / "tuning", [record(1), record(2)])
    cli("push", url, "--cache", seeded)
    tuning.write_records(cache / "tuning", [record(3)])
    cli("pull", url, "--cache", cache)
    tuning.write_records(cache / "tuning", [record(2, 9.0)])
    for command, place in (("push", cache), ("push", seeded), ("pull", seeded)):
        cli(command, url, "--cache", place)
    assert tuning.read_records(seeded / "tuning", "add") == [record(1), record(2, 9.0)._replace(revision=2), record(3)]


@pytest.mark.parametrize("folder", ["libraries", "releases", "generations"])
def test_a_damaged_remote_never_becomes_current_and_a_push_repairs_it(seeded, cache, url, folder):
    cli("push", url, "--cache", seeded)
    cli("pull", url, "--cache", cache)
    build(seeded, add_spec(seeded, 8))
    remote = Remote(url)
    before = remote.names_in(folder)
    cli("push", url, "--cache", seeded)
    (name,) = (f"{folder}/{name}" for name in remote.names_in(folder) if name not in before)
    remote.write(name, remote.require(name).replace(b"a", b"b", 1))
    assert f"{url}/{name} is damaged" in cli("pull", url, "--cache", cache, status=1).stderr
    assert (serves(cache, 100), serves(cache, 8)) == (True, False)
    cli("push", url, "--cache", seeded)
    cli("pull", url, "--cache", cache)
    assert serves(cache, 8)


def test_a_file_that_is_damaged_on_its_way_is_not_published(seeded, url, monkeypatch):
    write = Remote.write
    monkeypatch.setattr(Remote, "write", lambda self, name, data: write(self, name, data[:1000]))
    assert "was damaged on its way" in cli("push", url, "--cache", seeded, status=1).stderr
    assert Remote(url).highest() == 0


def test_pushers_that_race_each_get_a_generation(seeded, url):
    releases = [build(seeded, add_spec(seeded, cols))["release"] for cols in range(1, 4)]
    remote = Remote(url)
    assert [remote.write("taken", b"x", exclusive=True) for _ in range(2)] == [True, False]
    with ThreadPoolExecutor(3) as pool:
        bundles = [make_bundle(Cache(seeded), release) for release in releases]
        list(pool.map(lambda bundle: transfer.push(Cache(seeded), remote, bundle, SILENT), bundles))
    assert sorted(remote.generation(number).release for number in (1, 2, 3)) == sorted(releases)


ESCAPES = {
    "op": lambda library: library["signature"].update(op="../../outside"),
    "target": lambda library: library.update(target="x/../../../outside"),
    "checksum": lambda library: library.update(checksum="../../../outside" + "0" * 48),
    "no checksum": lambda library: library.update(checksum=""),
    "object": lambda library: library.update(objects=["../../outside"]),
    "machine": lambda library: library.update(machine="/outside"),
}


@pytest.mark.parametrize("escape", [*ESCAPES, "release", "record's op", "record's gpu"])
def test_no_name_from_a_remote_leads_outside_the_cache(seeded, cache, tmp_path, escape):
    remote = Remote(str(tmp_path / "remote"))
    cli("push", remote, "--cache", seeded)
    manifest = json.loads(Cache(seeded).read_manifest(Cache(seeded).current().id))
    if escape in ESCAPES:
        ESCAPES[escape](manifest["libraries"][0])
    release = files.checksum(data := files.encode(manifest))[:16]
    remote.write(documents.manifest_file(release), data)
    remote.write(
        documents.generation_file(2), documents.Generation("../../x" if escape == "release" else release).to_bytes()
    )
    bad = (
        record(1)._replace(gpu="/../..")
        if "gpu" in escape
        else record(1)._replace(key=record(1).key._replace(op="../../x"))
    )
    if "record" in escape:
        remote.write("tuning/some-gpu/add.json", tuning.encode([bad]))
    before = contents(tmp_path)
    assert "is damaged" in cli("pull", remote, "--cache", cache, status=1).stderr
    assert contents(tmp_path) == before


def test_a_remote_that_cannot_be_used_is_named_without_its_secrets(seeded, s3, tmp_path):
    def error(command, url):
        (line,) = [
            line for line in cli(command, url, "--cache", seeded, status=1).stderr.splitlines() if "error" in line
        ]
        return line

    assert "holds no release" in error("pull", f"{s3}/nothing")
    assert "bucket does not exist" in error("push", "s3://no-such-bucket/kernels")
    assert error("push", "gopher2://me:secret@x/y?token=secret").startswith(
        "error: cannot open gopher2://***@x/y?***: "
    )
    (tmp_path / "format.json").write_text('{"format": 3}')
    assert "has format 3" in error("push", tmp_path)


def test_s3_without_its_extra_says_how_to_install_it(seeded, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    assert "kernelforge-aot[s3]" in cli("pull", "s3://kernels/x", "--cache", seeded, status=1).stderr
