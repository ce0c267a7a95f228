"""rollback, drop and gc."""

import os
import threading
import time
from pathlib import Path

import pytest
import torch

import kernelforge
from kernelforge import KernelMissError
from kernelforge.store import files, gc, gc_protection, history
from kernelforge.store.cache import Cache
from tests.helpers import add_spec, build, cli, cli_json, contents, flip, serves


@pytest.fixture
def releases(seeded):
    """The ids of three releases in `seeded`, oldest first."""
    return [Cache(seeded).current().id, *(build(seeded, add_spec(seeded, cols))["release"] for cols in (8, 9))]


def age(cache):
    for path in cache.rglob("*"):
        os.utime(path, (time.time() - 7200,) * 2)


def test_rollbacks_go_on_backwards_and_a_build_goes_on_from_there(seeded, releases):
    def rollback(*arguments):
        return cli_json("rollback", *arguments, "--cache", seeded)["release"]

    assert [rollback(), rollback()] == releases[1::-1]
    assert "has no earlier release" in cli("rollback", "--cache", seeded, status=1).stderr
    build(seeded, add_spec(seeded, 10))
    assert [serves(seeded, cols) for cols in (100, 8, 9, 10)] == [True, False, False, True]
    assert [rollback(), rollback(releases[2]), rollback(releases[2]), rollback()] == [releases[n] for n in (0, 2, 2, 1)]
    listed = cli_json("ls", "--releases", "--cache", seeded)["releases"]
    assert [each["generation"] for each in listed] == list(range(9, 0, -1))
    assert (listed[0]["release"], listed[0]["specs"]) == (releases[1], ["cols100", "cols8"])
    assert releases[0] in cli("rollback", "../x", "--cache", seeded, status=1).stderr


def test_a_rollback_leaves_a_damaged_release_and_never_goes_to_one(seeded, releases):
    cache = Cache(seeded)
    flip(oldest := cache.library_path(cache.release(releases[0]).libraries[0]))
    flip(cache.generation_path(3))
    cli("rollback", "--cache", seeded)
    assert f"{oldest} is damaged" in cli("rollback", "--cache", seeded, status=1).stderr
    assert kernelforge.load(seeded).release == releases[1]
    assert "`rollback` cannot return to generation 1" in cli("verify", "--cache", seeded).stderr
    flip(current := cache.library_path(cache.current().libraries[0]))
    assert f"{current} is damaged" in cli("rollback", releases[1], "--cache", seeded, status=1).stderr


def test_drop_gives_the_release_that_never_had_the_spec(seeded, releases):
    dropped = cli_json("drop", add_spec(seeded, 9), "--cache", seeded)
    assert (dropped["release"], [each["spec"] for each in dropped["dropped"]]) == (releases[1], ["cols9"])
    assert 'no spec "cols9" (did you mean "cols8"?)' in cli("drop", "cols9", "--cache", seeded, status=2).stderr
    assert "on sm_90a has no spec" in cli("drop", "cols8", "--target", "sm_90a", "--cache", seeded, status=2).stderr
    cli("drop", "cols8", "cols100", "--cache", seeded)
    with pytest.raises(KernelMissError):
        kernelforge.load(seeded).add(*torch.ones(2, 3, 8))
    cli("rollback", "--cache", seeded)
    assert serves(seeded, 8)


def test_gc_spares_what_is_recent_and_removes_only_its_own_files(seeded, releases):
    def gc(*flags):
        return cli_json("gc", "--keep", 2, *flags, "--cache", seeded)

    litter = [f"objects/{'0' * 64}", f"libraries/{files.STAGING_PREFIX}{'0' * 24}"]
    for name in (*litter, "objects/notes.txt", "libraries/mine.so", f"generations/{0:020}.json", "README"):
        (seeded / name).write_text("text")
    assert (gc()["removed"], gc()["spared"]) == ([], 5)
    age(seeded)
    before, loaded, planned = contents(seeded), kernelforge.load(seeded, release=releases[0]), gc("--dry-run")
    assert contents(seeded) == before
    assert gc() == planned | {"dry_run": False}
    assert set(before) - set(contents(seeded)) == set(planned["removed"]) >= set(litter)
    assert (planned["kept"], len(planned["removed"])) == (releases[:0:-1], 6)

    assert torch.equal(loaded.add(*torch.ones(2, 3, 100)), torch.full((3, 100), 2.0))
    assert cli("verify", "--cache", seeded).stderr == ""
    assert cli_json("rollback", "--cache", seeded)["release"] == releases[1]
    assert build(seeded, add_spec(seeded, 11))["compiled"] == 0


def test_gc_keeps_a_release_that_was_current_a_moment_ago(seeded, releases):
    age(seeded)
    latest = build(seeded, add_spec(seeded, 10))["release"]
    assert cli_json("gc", "--keep", 1, "--cache", seeded)["kept"] == [latest, releases[2]]


def test_gc_refuses_a_folder_that_is_no_cache_and_a_cache_that_it_cannot_read(seeded, releases, tmp_path):
    assert "is not a cache" in cli("gc", "--cache", tmp_path, status=1).stderr
    flip(Cache(seeded).manifest_path(releases[2]))
    before = contents(seeded)
    assert "is damaged" in cli("gc", "--keep", 1, "--min-age", 0, "--cache", seeded, status=1).stderr
    assert contents(seeded) == before


def once_before(monkeypatch, module, name, action):
    real = getattr(module, name)

    def interrupted(*arguments):
        monkeypatch.setattr(module, name, real)
        action()
        return real(*arguments)

    monkeypatch.setattr(module, name, interrupted)


def before_the_first_removal(monkeypatch, action):
    """gc has made its plan by then. It removes a file by moving it into its bin."""
    rename = Path.rename

    def interrupted(path, target):
        if Path(target).parent.name.startswith(gc_protection.BIN_PREFIX):
            monkeypatch.setattr(Path, "rename", rename)
            action()
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)


def collect_all(cache):
    return gc.collect(Cache(cache), keep=1, min_age=0, dry_run=False)


def test_a_rollback_and_gc_may_interrupt_one_another(seeded, releases, monkeypatch):
    before_the_first_removal(monkeypatch, lambda: history.roll_back(Cache(seeded), releases[0]))
    assert collect_all(seeded).kept[0] == releases[0]
    assert serves(seeded, 100)
    build(seeded, add_spec(seeded, 8))
    once_before(monkeypatch, files, "create", lambda: collect_all(seeded))
    cli("rollback", "--cache", seeded)
    assert (kernelforge.load(seeded).release, serves(seeded, 100)) == (releases[0], True)


@pytest.mark.parametrize("collector", ["starts late", "is overtaken"])
def test_a_release_is_whole_from_the_moment_that_it_is_current(seeded, releases, monkeypatch, collector):
    """A reader, another builder or a kill may come straight after the generation is created."""
    create, cache, whole = files.create, Cache(seeded), []
    planned, claimed = threading.Event(), threading.Event()
    thread = threading.Thread(target=collect_all, args=(seeded,))

    def wait_for_the_claim():
        planned.set()
        claimed.wait(60)

    def create_after_gc(*arguments):
        claimed.set()
        if collector == "is overtaken":
            thread.join()
        else:
            collect_all(seeded)
        is_created = create(*arguments)
        whole.append(cache.snapshot()[0].id)
        return is_created

    before_the_first_removal(monkeypatch, wait_for_the_claim)
    monkeypatch.setattr(files, "create", create_after_gc)
    if collector == "is overtaken":
        thread.start()
        assert planned.wait(60)
    history.roll_back(cache, releases[0])
    assert (whole, list(seeded.glob(".*"))) == ([releases[0]], [])


def test_gc_clears_up_after_a_dead_publisher_and_a_dead_collector(seeded, releases):
    library = Cache(seeded).library_path(Cache(seeded).release(releases[0]).libraries[0])
    (seeded / f".claim-{'0' * 24}").write_text(f"libraries/{library.name}")
    (seeded / f".bin-{'0' * 24}").mkdir()
    (seeded / f".bin-{'0' * 24}" / "file").touch()
    collect_all(seeded)
    assert (library.exists(), len(list(seeded.glob(".*")))) == (True, 2)
    age(seeded)
    collect_all(seeded)
    collect_all(seeded)
    assert (library.exists(), list(seeded.glob(".*"))) == (False, [])


def test_a_slow_builder_is_not_fooled_by_a_number_that_gc_has_freed(seeded, monkeypatch):
    def overtake():
        build(seeded, add_spec(seeded, 1))
        build(seeded, add_spec(seeded, 2))
        collect_all(seeded)

    once_before(monkeypatch, files, "create", overtake)
    build(seeded, add_spec(seeded, 3))
    assert all(serves(seeded, cols) for cols in (1, 2, 3, 100))


def test_a_slow_reader_follows_on_to_the_new_release(seeded, monkeypatch):
    once_before(monkeypatch, Cache, "read_library", lambda: (build(seeded, add_spec(seeded, 8)), collect_all(seeded)))
    assert serves(seeded, 8)
