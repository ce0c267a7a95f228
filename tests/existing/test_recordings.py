"""A recording as a folder, and as the SPEC of each command."""

import gzip
import json
import shutil
import signal
import subprocess
import sys

import pytest
import torch

import kernelforge
from kernelforge.frontend.recording import read_recording
from kernelforge.store.files import checksum
from tests.existing.helpers import FEATURES, fresh, missing, write
from tests.helpers import ROOT, add_spec, build, cli, cli_json, contents, edit, environment, flip, serves


def add_to(folder, *amounts):
    module = fresh(FEATURES)
    for amount in amounts:
        with missing(folder):
            module.shifted.compile(amount=amount)
    return folder


def serves_shift(cache, amount):
    kernelforge.intercept(cache)
    try:
        fresh(FEATURES).shifted(x := torch.zeros(1, 8), x, amount)
    except kernelforge.KernelMissError:
        return False
    return x.tolist() == [[amount] * 8]


@pytest.fixture(scope="module")
def _built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    build(folder / "cache", add_to(folder / "seen", 1.0, 2.0))
    return folder


@pytest.fixture
def seen(_built, tmp_path):
    return shutil.copytree(_built / "seen", tmp_path / "seen")


@pytest.fixture
def cache(_built, tmp_path):
    return shutil.copytree(_built / "cache", tmp_path / "cache")


def test_ls_tells_apart_kernels_that_differ_only_in_their_tensors(tmp_path):
    program = fresh(ROOT / "examples" / "serve.py")
    for width in (8, 16):
        with missing(tmp_path / "seen"):
            program.layer_scale(x := torch.ones(2, width, device=program.DEVICE), x, x[0])
    build(tmp_path / "cache", tmp_path / "seen")
    listed = cli("ls", "--cache", tmp_path / "cache").stdout
    assert all(f"(x: float32[tokens, {width}]" in listed for width in (8, 16))


def test_check_ls_and_explain_know_it(seen, cache):
    where = "--target", "cpu", "--cache", cache
    assert cli_json("check", seen, "--covered", *where)["specs"][0]["ops"] == {"shifted": 2}
    assert [each["arguments"]["amount"] for each in cli_json("ls", "--cache", cache)["recorded"]] == [1, 2]
    assert "shifted   cpu      seen   cols=8 amount=1.0" in cli("ls", "--cache", cache).stdout
    assert cli("explain", seen, *where).stdout == "recording seen for cpu: up to date\n"
    assert (build(cache, seen)["compiled"], build(cache, seen)["reused"]) == (0, 2)

    add_to(seen, 3.0)
    assert "cols=8 amount=3.0" in cli("check", seen, "--covered", *where, status=1).stdout
    assert cli("check", seen, "--covered", "--target", "sm_90a", "--cache", cache, status=1).stdout.count("amount") == 3
    (change,) = cli_json("explain", seen, *where)["libraries"]
    assert (change["action"], len(change["reasons"]), "amount=3.0" in change["reasons"][0]) == ("build", 1, True)
    assert "has no inputs and no configs" in cli("bench", seen, *where, status=1).stderr


@pytest.mark.slow
def test_tune_only_builds_it(seen, cache):
    said = cli_json("tune", add_to(seen, 3.0), "--target", "cpu", "--cache", cache)
    assert (said["points"], said["recordings"][0]["kernels"]) == ([], 3)


def test_it_ships_beside_a_spec_and_can_be_dropped(seen, cache, tmp_path):
    build(cache, add_spec(cache, 100))
    cli("gc", "--keep", 1, "--min-age", 0, "--cache", cache)
    cli("export", tmp_path / "bundle", "--cache", cache)
    cli("push", tmp_path / "remote", "--cache", cache)
    cli("pull", tmp_path / "remote", "--cache", tmp_path / "pulled")
    for place in (cache, tmp_path / "bundle", tmp_path / "pulled"):
        cli("verify", "--cache", place)
        assert (serves(place, 100), serves_shift(place, 2.0)) == (True, True)
    assert "recorded" not in dir(kernelforge.load(cache))
    assert build(tmp_path / "pulled", seen)["compiled"] == 0
    assert "this does not run seen" in cli("verify", "--numerics", "--target", "cpu", "--cache", cache).stderr

    cli("drop", seen, "--cache", cache)
    assert (serves(cache, 100), serves_shift(cache, 2.0)) == (True, False)
    cli("gc", "--keep", 1, "--min-age", 0, "--cache", cache)
    assert [path.name.split("-")[0] for path in (cache / "libraries").iterdir()] == ["add"]


def test_a_damaged_library_is_linked_again_from_its_recording(seen, cache):
    flip(next((cache / "libraries").iterdir()))
    refusal = cli("build", add_spec(cache, 100), "--target", "cpu", "--cache", cache, status=1).stderr
    assert "give `build` the recording seen too" in refusal
    assert (build(cache, seen)["compiled"], serves_shift(cache, 1.0)) == (0, True)


@pytest.mark.slow
def test_two_merge_and_a_kernel_that_cannot_be_built_costs_only_itself(seen, cache, tmp_path):
    source = """
        @T.prim_func
        def lost(x: T.Tensor((1,), "float32")):
            with T.Kernel(1):
                x[0] = T.call_extern("float32", "nowhere", x[0])
    """
    path, other = write(tmp_path / "lost.py", source), add_to(tmp_path / "other", 2.0, 4.0)
    with missing(other):
        (module := fresh(path)).tilelang.compile(module.lost)
    copied = shutil.copytree(other, shutil.copytree(seen, tmp_path / "copied"), dirs_exist_ok=True)
    assert "name that with --into" in cli("merge", other, status=2).stderr
    assert cli_json("merge", other, "--into", seen) == {"read": 3, "taken": 2}
    assert contents(seen / "index").keys() == contents(copied / "index").keys()
    result = cli("build", seen, "--target", "cpu", "--cache", cache, status=1)
    assert "recording seen on cpu: 3 kernels" in result.stdout
    assert all(part in result.stderr for part in ("1 recorded kernel did not build", ":lost()", "nowhere"))
    assert all(serves_shift(cache, amount) for amount in (1.0, 2.0, 4.0))
    with pytest.raises(kernelforge.KernelMissError, match="it did not build for cpu"):
        module.tilelang.compile(module.lost)


@pytest.mark.slow
def test_equal_recordings_give_equal_bytes_and_a_new_kernel_recompiles_only_its_group(tmp_path):
    first, second = add_to(tmp_path / "a" / "seen", *range(40)), tmp_path / "b" / "seen"
    shutil.copytree(first, second)
    build(tmp_path / "one", first)
    cli("build", second, "--target", "cpu", "-j", 1, "--cache", tmp_path / "two")
    assert contents(tmp_path / "one") == contents(tmp_path / "two")
    assert 1 <= build(tmp_path / "one", add_to(first, 0.5))["compiled"] <= 17


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-20])


def first_in(folder):
    return min(folder.iterdir())


def with_program(seen, change):
    """The first kernel's program, changed, with checksums that match."""
    entry = read_recording(seen).entries[0]
    data = gzip.compress(json.dumps(change(json.loads(gzip.decompress(entry.read_bytes())))).encode())
    name = f"{entry.listing.digest}-{checksum(data)[:16]}.gz"
    (seen / "programs" / name).write_bytes(data)
    edit(entry.path, entry.program_file, name)


ESCAPING = {"flags": [], "files": [["own/../../outside.h", ""]], "moves": []}
DAMAGE = {
    "recording.json: it is cut short": lambda seen: cut_short(seen / "recording.json"),
    "recording.json: it is not the mark": lambda seen: (seen / "recording.json").write_text('{"tracks": 2}'),
    "recording.json: it has format 2": lambda seen: edit(seen / "recording.json", "1", "2"),
    "recording.json: cannot read": lambda seen: (seen / "recording.json").unlink(),
    ".json: it is cut short": lambda seen: cut_short(first_in(seen / "index")),
    ".json: it is not an entry": lambda seen: (seen / "index" / "notes.json").write_text("{}"),
    ".json: it names no program": lambda seen: edit(
        first_in(seen / "index"), '"program_file": "', '"program_file": "../'
    ),
    ".gz: it is cut short or changed": lambda seen: cut_short(first_in(seen / "programs")),
    ".gz: cannot read": lambda seen: first_in(seen / "programs").unlink(),
    ".json: it is of TileLang": lambda seen: edit(first_in(seen / "index"), '"tilelang": "', '"tilelang": "9'),
    ".json: its program is not one": lambda seen: with_program(seen, list),
    "lies outside the program": lambda seen: with_program(seen, lambda saved: saved | {"headers": ESCAPING}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_or_foreign_one_is_refused_with_the_file_and_the_cause(seen, tmp_path, message):
    DAMAGE[message](seen)
    refusal = cli("build", seen, "--target", "cpu", "--cache", tmp_path / "new", status=2).stderr
    assert f"{seen}/" in refusal
    assert message in refusal
    assert cli_json("ls", "--cache", tmp_path / "new")["release"] is None


def test_one_of_another_tilelang_is_neither_built_nor_added_to(seen, cache):
    for path in (seen / "index").iterdir():
        path.write_text(json.dumps(json.loads(path.read_text()) | {"tilelang": "0.1.3"}))
    assert (
        "was recorded with TileLang 0.1.3" in cli("build", seen, "--target", "cpu", "--cache", cache, status=1).stderr
    )
    kernelforge.intercept(cache, record=seen)
    with pytest.raises(kernelforge.SpecError, match=r"it is of TileLang 0\.1\.3"):
        fresh(FEATURES).shifted.compile(amount=9.0)


def test_recording_again_mends_a_damaged_entry(seen):
    cut_short(first_in(seen / "programs"))
    assert len(read_recording(add_to(seen, 1.0, 2.0)).entries) == 2


@pytest.mark.slow
def test_eight_writers_lose_nothing_that_was_whole_when_one_is_killed(tmp_path):
    script = """
        import itertools, sys, kernelforge
        from tests.existing.features import shifted
        number = int(sys.argv[1])
        # All of them record the first ten.
        for amount in [*range(10), *range(100 * number + 10, 100 * number + 20)] if number else itertools.count(1000):
            try:
                shifted.compile(amount=float(amount))
            except kernelforge.KernelMissError:
                print(amount, flush=True)
    """
    words = [sys.executable, "-m", "kernelforge", "run", "--record", tmp_path / "seen", "--", sys.executable]
    words.append(write(tmp_path / "writer.py", script))
    writers = [
        subprocess.Popen([*words, str(n)], env=environment(), stdout=subprocess.PIPE, text=True) for n in range(8)
    ]
    said = [writers[0].stdout.readline() for _ in range(5)]
    writers[0].kill()
    said += [line for writer in writers for line in writer.communicate(timeout=300)[0].split()]
    assert [writer.returncode for writer in writers] == [-signal.SIGKILL, *[0] * 7]
    entries = read_recording(tmp_path / "seen").entries
    assert {entry.listing.arguments["amount"] for entry in entries} >= set(map(float, said))
    assert len(entries) >= 10 + 7 * 10 + 5
    assert all(entry.program().digest == entry.listing.digest for entry in entries)
