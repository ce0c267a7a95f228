"""Signed releases: what carries a signature, and what is refused where one is asked for."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest
import torch

import kernelforge
from kernelforge import CacheError
from kernelforge.runtime import native
from kernelforge.store import documents, files, history
from kernelforge.store.cache import Cache
from tests.helpers import ROOT, add_spec, build, cli, cli_json, contents, environment, flip, python, serves

FIXTURES = ROOT / "tests" / "fixtures"


def new_key(folder, name):
    made = cli_json("keygen", folder / name)
    return SimpleNamespace(id=made["key"], private=made["private"], public=made["public"])


@pytest.fixture
def team(tmp_path):
    return new_key(tmp_path, "team")


@pytest.fixture
def other(tmp_path):
    return new_key(tmp_path, "other")


@pytest.fixture
def remote(seeded, team, tmp_path):
    """A folder that a signed release was pushed to. It can be loaded as a cache, too."""
    cli("push", tmp_path / "remote", "--sign", team.private, "--cache", seeded)
    return tmp_path / "remote"


def signature_in(folder):
    (path,) = (folder / "signatures").iterdir()
    return path


def change_a_library(folder):
    """What whoever can write to a cache could do: every checksum holds afterwards. Returns the new release's id."""
    cache = Cache(folder)
    (library,) = cache.current().libraries
    binary = cache.read_library(library) + b"\0"
    changed = library._replace(checksum=files.checksum(binary))
    cache.write_library(changed, binary)
    history.make_current(cache, release := cache.write_release([changed]))
    return release.id


def remove_the_signature(folder, team, other):
    signature_in(folder).unlink()


def sign_with_another_key(folder, team, other):
    signature_in(folder).unlink()
    cli("push", folder, "--sign", other.private, "--cache", folder)


def rename_another_keys_signature(folder, team, other):
    sign_with_another_key(folder, team, other)
    path = signature_in(folder)
    path.rename(path.with_name(path.name.replace(other.id, team.id)))
    signature_in(folder).write_text(signature_in(folder).read_text().replace(other.id, team.id))


def change_a_library_and_the_manifest(folder, team, other):
    change_a_library(folder)


def move_the_signature(folder, team, other):
    signature_in(folder).rename(folder / "signatures" / f"{change_a_library(folder)}-{team.id}.json")


def move_and_edit_the_signature(folder, team, other):
    move_the_signature(folder, team, other)
    manifest = Cache(folder).read_manifest(Cache(folder).current().id)
    document = json.loads(signature_in(folder).read_text()) | {"manifest": files.checksum(manifest)}
    signature_in(folder).write_text(json.dumps(document))


def truncate_the_signature(folder, team, other):
    signature_in(folder).write_bytes(signature_in(folder).read_bytes()[:100])


TAMPERING = {
    remove_the_signature: "it has no signature",
    sign_with_another_key: "which is not trusted",
    rename_another_keys_signature: "signature of this manifest",
    change_a_library_and_the_manifest: "changed after signing",
    move_the_signature: "is the signature of another release",
    move_and_edit_the_signature: "signature of this manifest",
    truncate_the_signature: "is damaged",
}


@pytest.mark.parametrize("tamper", TAMPERING)
def test_every_door_refuses_a_release_that_no_trusted_key_signed(
    remote, team, other, cache, tmp_path, monkeypatch, tamper
):
    cli("pull", remote, "--trust", team.public, "--cache", cache)
    before, cause = contents(cache), TAMPERING[tamper]
    tamper(remote, team, other)
    assert serves(remote, 100)
    cli("verify", "--cache", remote)

    monkeypatch.setattr(native, "_open", lambda *_: pytest.fail("a library was mapped"))
    monkeypatch.setattr(native, "_mapped", {})
    monkeypatch.setattr(os, "execvpe", lambda *_: pytest.fail("the command was started"))
    commands = [
        ["verify", "--cache", remote],
        ["verify", "--numerics", "--target", "cpu", "--cache", remote],
        ["pull", remote, "--cache", cache],
        ["pull", remote, "--release", Cache(remote).current().id, "--cache", cache],
        ["run", "--cache", remote, "true"],
        ["run", "--on-miss", "fallback", "--record", tmp_path / "seen", "--cache", remote, "true"],
    ]
    for by_variable in (False, True):
        if by_variable:
            monkeypatch.setenv("KERNELFORGE_TRUST", team.public)
        flags, keywords = ([], {}) if by_variable else (["--trust", team.public], {"trust": [team.public]})
        for name, *arguments in commands:
            assert cause in cli(name, *flags, *arguments, status=1).stderr
        for on_miss in ("raise", "fallback"):
            for function in (kernelforge.load, kernelforge.intercept):
                with pytest.raises(CacheError, match=f"is refused: .*{cause}.*; trusted: key {team.id}"):
                    function(remote, on_miss=on_miss, **keywords)
        with pytest.raises(CacheError, match=cause):
            kernelforge.load(remote, release=Cache(remote).current().id, **keywords)
    assert contents(cache) == before


def test_doctor_and_bench_map_no_release_that_is_refused(seeded, team, monkeypatch):
    monkeypatch.setenv("KERNELFORGE_TRUST", team.public)
    monkeypatch.setattr(native, "_open", lambda *_: pytest.fail("a library was mapped"))
    monkeypatch.setattr(native, "_mapped", {})
    monkeypatch.setattr("kernelforge.bench.material.missing_tool", lambda target: "there is no TileLang")
    monkeypatch.setattr("kernelforge.compiler.diagnosis.TILELANG", "one that is not installed")
    assert "it has no signature" in cli("doctor", "--cache", seeded, status=1).stdout
    bench = cli("bench", add_spec(seeded, 100), "--target", "cpu", "--cache", seeded, status=1)
    assert "it has no signature" in bench.stderr


@pytest.mark.parametrize("is_absent", [False, True])
def test_a_key_that_is_missing_or_none_at_all_is_an_error(remote, team, tmp_path, monkeypatch, is_absent):
    path = tmp_path / "absent" if is_absent else remote
    cases = {"No such file": [team.public, tmp_path / "gone.pub"], "Is a directory": [tmp_path], "empty list": []}
    for cause, keys in cases.items():
        for function in (kernelforge.load, kernelforge.intercept):
            monkeypatch.setenv("KERNELFORGE_TRUST", team.public)
            with pytest.raises(CacheError, match=cause):
                function(path, trust=keys, on_miss="fallback")
            monkeypatch.setenv("KERNELFORGE_TRUST", os.pathsep.join(map(str, keys)))
            with pytest.raises(CacheError, match=cause):
                function(path, on_miss="fallback")
        assert cause in cli("pull", remote, "--cache", tmp_path / "new", status=1).stderr
    assert not (tmp_path / "new").exists()


def test_a_change_under_a_good_signature_is_damage(remote, team):
    cache = Cache(remote)
    for path in (cache.library_path(cache.current().libraries[0]), cache.manifest_path(cache.current().id)):
        flip(path)
        with pytest.raises(CacheError, match=f"{path.name} is damaged"):
            kernelforge.load(remote, trust=[team.public], on_miss="fallback")


def test_the_signature_covers_more_of_the_checksum_than_an_id_has(remote, team, monkeypatch):
    """This stands in for a forged manifest whose checksum starts with the 64 bits of the real one's."""
    cache, real = Cache(remote), files.checksum
    release = cache.current().id
    cache.manifest_path(release).write_bytes(forged := cache.read_manifest(release) + b" ")
    monkeypatch.setattr(files, "checksum", lambda data: release + real(data)[16:] if data == forged else real(data))
    assert kernelforge.load(remote).release == release
    with pytest.raises(CacheError, match="is refused"):
        kernelforge.load(remote, trust=[team.public])


def test_the_bytes_that_were_checked_are_the_bytes_that_are_mapped(remote, team, monkeypatch):
    """Each file changes as soon as it has been read."""
    (library,), real, mapped = Cache(remote).current().libraries, files.read, []
    real_open = native._open

    def read_and_spoil(path):
        data = real(path)
        if path.parent.name in ("releases", "libraries", "signatures"):
            path.write_bytes(b"spoilt")
        return data

    monkeypatch.setattr(files, "read", read_and_spoil)
    monkeypatch.setattr(native, "_mapped", {})
    monkeypatch.setattr(native, "_open", lambda name, binary: mapped.append(binary) or real_open(name, binary))
    a = torch.ones(2, 100)
    assert torch.equal(kernelforge.load(remote, trust=[team.public]).add(a, a), a + a)
    assert list(map(files.checksum, mapped)) == [library.checksum]


def test_a_key_is_replaced_without_a_gap(seeded, cache, url, team, other, monkeypatch):
    release = cli_json("push", url, "--sign", team.private, "--cache", seeded)["release"]
    cli("pull", url, "--trust", other.public, "--trust", team.public, "--cache", cache)
    assert "is not trusted" in cli("pull", url, "--trust", other.public, "--cache", cache, status=1).stderr

    second = [f"signatures/{release}-{other.id}.json"]
    assert cli_json("push", url, "--sign", other.private, "--cache", seeded)["moved"] == second
    assert cli_json("pull", url, "--trust", other.public, "--cache", cache)["moved"] == second
    assert cli_json("pull", url, "--cache", cache)["moved"] == []
    for keys in ([team.public], [other.public], [team.public, other.public]):
        assert kernelforge.load(cache, trust=keys).release == release
    # One good signature is enough.
    (cache / second[0]).write_text("{")
    monkeypatch.setenv("KERNELFORGE_TRUST", f"{other.public}{os.pathsep}{team.public}")
    assert kernelforge.load(cache).release == release
    assert cli_json("pull", url, "--cache", cache)["moved"] == second


def test_a_pull_does_not_replace_a_signature_with_one_that_is_not_proven(seeded, remote, cache, team, other):
    cli("push", remote, "--sign", other.private, "--cache", seeded)
    cli("pull", remote, "--cache", cache)
    (path,) = remote.glob(f"signatures/*-{other.id}.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"ed25519": "0" * 128}))
    assert cli_json("pull", remote, "--trust", team.public, "--cache", cache)["moved"] == []
    assert kernelforge.load(cache, trust=[other.public]).release


def test_verify_and_ls_name_the_signer(remote, team, other, cache):
    cli("pull", remote, "--cache", cache)
    assert f"in the name of key {team.id}, which no trusted key has proven" in cli("verify", "--cache", cache).stdout
    checked = "verify", "--trust", other.public, "--trust", team.public, "--cache", cache
    assert f"it is signed by key {team.id} ({team.public})" in cli(*checked).stdout
    assert cli_json(*checked)["signers"] == [{"key": team.id, "proven_by": team.public}]
    build(cache, add_spec(cache, 8))
    assert [each["signers"] for each in cli_json("ls", "--releases", "--cache", cache)["releases"]] == [[], [team.id]]
    assert team.id in cli("ls", "--releases", "--cache", cache).stdout


def test_a_signature_lasts_as_long_as_its_release(remote, team, cache):
    first = cli_json("pull", remote, "--cache", cache)["release"]
    build(cache, add_spec(cache, 8))
    with pytest.raises(CacheError, match="it has no signature"):
        kernelforge.load(cache, trust=[team.public])
    cli("gc", "--keep", 2, "--min-age", 0, "--cache", cache)
    cli("rollback", "--cache", cache)
    assert kernelforge.load(cache, trust=[team.public]).release == first
    build(cache, add_spec(cache, 16))
    cli("gc", "--keep", 1, "--min-age", 0, "--cache", cache)
    assert os.listdir(cache / "signatures") == []


def test_an_older_signed_release_is_stopped_by_naming_the_one_expected(seeded, remote, team, cache):
    old, new = Cache(seeded).current().id, build(seeded, add_spec(seeded, 8))["release"]
    assert cli_json("pull", remote, "--trust", team.public, "--cache", cache)["release"] == old
    refused = cli("pull", remote, "--trust", team.public, "--release", new, "--cache", cache, status=1)
    assert "has no release" in refused.stderr
    with pytest.raises(CacheError, match="has no release"):
        kernelforge.load(cache, release=new, trust=[team.public])


def test_a_part_of_a_release_needs_a_signature_of_its_own(seeded, team, tmp_path):
    cache = Cache(seeded)
    (library,) = cache.current().libraries
    cache.write_library(second := library._replace(target="sm_90a"), cache.read_library(library))
    history.make_current(cache, cache.write_release([library, second]))
    cli("export", tmp_path / "whole", "--sign", team.private, "--cache", seeded)
    part = "--target", "cpu", "--cache", tmp_path / "whole"
    assert "sign that with --sign" in cli("export", tmp_path / "unsigned", *part).stderr
    assert not (tmp_path / "unsigned" / "signatures").exists()
    release = cli_json("export", tmp_path / "signed", "--sign", team.private, *part)["release"]
    assert kernelforge.load(tmp_path / "signed", trust=[team.public]).release == release != cache.current().id


def test_a_wheel_carries_signatures_and_nothing_holds_a_key(remote, team, other, tmp_path):
    done = cli_json("export", tmp_path / "dist", "--wheel", "k", "--sign", other.private, "--cache", remote)
    assert done["signers"] == sorted([team.id, other.id])
    zipfile.ZipFile(done["path"]).extractall(site := tmp_path / "site")
    program = """
        import sys, k, kernelforge
        print(k.load(trust=[sys.argv[1]]).release, k.load(trust=[sys.argv[2]]).release)
        try:
            k.load(trust=[sys.argv[3]])
        except kernelforge.CacheError as error:
            print(error)
    """
    lines = python(program, team.public, other.public, new_key(tmp_path, "third").public, cwd=site).splitlines()
    assert lines[0].split() == [done["release"]] * 2
    assert "is not trusted" in lines[1]

    shipped = b"".join([*contents(site).values(), *contents(remote).values()])
    for path in tmp_path.glob("*.[kp][eu][yb]"):
        assert path.read_bytes().splitlines()[1] not in shipped


def test_run_hands_its_keys_to_the_commands_processes(remote, team, tmp_path):
    """The command moves to another folder, and the cache is changed once it has started."""
    program = """
import os, shutil, kernelforge
os.chdir("/")
print(kernelforge.load().release)
shutil.rmtree(os.environ["KERNELFORGE_CACHE"] + "/signatures")
kernelforge.load(on_miss="fallback")
"""
    run = "run", "--trust", "team.pub", "--cache", remote, "--", sys.executable, "-c", program
    done = subprocess.run(
        [sys.executable, "-m", "kernelforge", *run], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert done.stdout.split() == [Cache(remote).current().id]
    assert "CacheError" in done.stderr and "it has no signature" in done.stderr


def test_a_signature_of_the_first_format_still_holds(cache):
    shutil.copytree(FIXTURES / "format1" / "cache", cache)
    shutil.copytree(FIXTURES / "signed" / "signatures", cache / "signatures")
    assert kernelforge.load(cache, trust=[FIXTURES / "signed" / "signer.pub"]).release == Cache(cache).current().id


def test_a_release_of_format_1_is_signed_as_it_is(team, tmp_path):
    old = shutil.copytree(FIXTURES / "format1" / "cache", tmp_path / "old")
    cli("export", tmp_path / "plain", "--cache", tmp_path / "old")
    done = cli_json("export", tmp_path / "signed", "--sign", team.private, "--cache", tmp_path / "old")
    signed = contents(tmp_path / "signed")
    del signed[f"signatures/{done['release']}-{team.id}.json"]
    assert signed == contents(tmp_path / "plain")
    assert json.loads(signed[documents.FORMAT_FILE]) == {"format": 1}
    assert kernelforge.load(tmp_path / "signed", trust=[team.public]).release == Cache(old).current().id
