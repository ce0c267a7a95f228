"""A volume like gcsfuse or SMB: no hard links, locks or permissions, and no renaming of folders."""

import errno
import itertools
import json
import os
import shutil
import threading
from pathlib import Path

import pytest

from kernelforge import CacheError
from kernelforge.store import files, history, tuning
from kernelforge.store.cache import Cache
from kernelforge.store.verify import publishing_problem, verify
from tests.helpers import add_spec, cli, cli_json, contents, finish, python, serves, start
from tests.store.test_format1 import FIXTURE, RELEASE
from tests.store.test_tuning import record


@pytest.fixture
def volume(tmp_path):
    """It holds a copy of the ready-made cache, as `cache`."""
    shutil.copytree(FIXTURE, tmp_path / "volume" / "cache")
    return tmp_path / "volume"


def refuse_link(source, destination):
    raise OSError(errno.EPERM, os.strerror(errno.EPERM))


def test_every_command_that_writes_works_there(volume, faults, tmp_path):
    program = """
        import json, os, sys
        from kernelforge.cli import main
        from kernelforge.store.cache import Cache
        from kernelforge.store.verify import publishing_problem
        sys.stderr = sys.stdout
        for command in json.loads(sys.argv[1]):
            assert not main(command, standalone_mode=False), command
        assert publishing_problem(Cache()) is None
        try:
            os.link(Cache().format_path, Cache().path / "link")
        except OSError as error:
            print("the volume says:", error.strerror)
    """
    tuning.write_records(tmp_path / "records", [record(1)])
    (volume / "empty").mkdir()
    commands = [
        ["merge", tmp_path / "records"],
        ["push", volume / "remote"],
        ["pull", volume / "remote", "--cache", volume / "pulled"],
        ["export", volume / "new"],
        ["export", volume / "empty"],
        *[["export", volume / "dist", "--wheel", "kernels"]] * 2,
        ["rollback"],
        ["gc", "--keep", "1", "--min-age", "0"],
    ]
    variables = faults(volume, BARE=1, KERNELFORGE_CACHE=volume / "cache")
    printed = python(program, json.dumps(commands, default=str), **variables)
    assert "the volume says: Operation not supported" in printed
    assert f"{volume / 'new'} is still writable" in printed
    cli("export", tmp_path / "bundle", "--cache", FIXTURE)
    assert contents(volume / "new") == contents(volume / "empty") == contents(tmp_path / "bundle")
    assert cli_json("verify", "--cache", volume / "pulled")["release"] == RELEASE
    assert cli_json("verify", "--cache", volume / "cache")["release"] != RELEASE
    assert record(1) in tuning.read_records(volume / "pulled" / "tuning", "add")
    assert (len(list(volume.glob("dist/*.whl"))), list(volume.rglob(".*"))) == (1, [])


def test_builders_that_race_there_all_end_up_served(seeded, faults):
    arguments, variables = ("--target", "cpu", "--cache", seeded), faults(seeded, BARE=1)
    for builder in [start("build", add_spec(seeded, cols), *arguments, **variables) for cols in (1, 2, 3)]:
        finish(builder)
    assert all(serves(seeded, cols) for cols in (1, 2, 3, 100))
    assert (cli("verify", "--cache", seeded).stderr, list(seeded.rglob(".*"))) == ("", [])


@pytest.fixture
def killed(volume, faults):
    """Runs a statement on one `copy` of the cache after another, killed one change later each time. Gives those."""
    program = """
        import itertools, os, subprocess, sys
        from pathlib import Path
        from kernelforge.store import bundle, history, tuning
        from kernelforge.store.cache import Cache
        for point in itertools.count():
            copy = Path(sys.argv[1], str(point))
            subprocess.run(["cp", "-r", copy.with_name("cache"), copy], env={"PATH": os.environ["PATH"]}, check=True)
            if not os.fork():
                os.environ["KILL_AT"] = str(point)
                exec(sys.argv[2])
                os._exit(0)
            if (status := os.waitstatus_to_exitcode(os.wait()[1])) >= 0:
                print(point)
                sys.exit(status)
    """

    def copies(statement):
        points = int(python(program, volume, statement, **faults(volume, BARE=1)))
        return [volume / str(point) for point in range(points)]

    return copies


def test_a_killed_publisher_leaves_a_whole_release_and_holds_nobody_up(killed, monkeypatch):
    monkeypatch.setattr(os, "link", refuse_link)
    earlier, current = "0fc579dcdbbd847e", []
    for copy in killed(f"history.roll_back(Cache(copy), {earlier!r})"):
        release, problems, *_ = verify(Cache(copy))
        assert problems == []
        current.append(release.id)
        assert history.roll_back(Cache(copy), earlier) == Cache(copy).current()
        assert Cache(copy).highest() == 6
    assert [release for release, _ in itertools.groupby(current)] == [RELEASE, earlier]


def test_a_killed_merge_loses_no_record(killed, volume, monkeypatch):
    monkeypatch.setattr(os, "link", refuse_link)
    tuning.write_records(volume / "cache" / "tuning", [record(1)])
    tuning.write_records(volume / "more", [record(2)])
    held = set()
    for copy in killed("tuning.merge_records(copy / 'tuning', tuning.read_records(copy.with_name('more'), 'add'))"):
        folder = copy / "tuning" / "some-gpu"
        held.add(tuple(each.key.size("rows") for each in tuning.read_folder(folder, "add")))
        tuning.merge_records(copy / "tuning", [record(2), record(3)])
        assert tuning.read_file(folder / "add.json") == [record(1), record(2), record(3)]
    assert held == {(1,), (1, 2)}


def test_a_killed_export_holds_no_release_or_all_of_it_and_the_next_goes_on(killed, tmp_path):
    cli("export", tmp_path / "whole", "--cache", FIXTURE)
    states = set()
    for copy in killed("bundle.write_folder(bundle.make_bundle(Cache(copy), None), copy / 'bundle')"):
        bundle = Cache(copy / "bundle")
        states.add((bundle.path.exists(), None if bundle.is_absent() else bundle.snapshot()[0].id))
        cli("export", bundle.path, "--cache", copy)
        assert contents(bundle.path) == contents(tmp_path / "whole")
    assert states == {(False, None), (True, None), (True, RELEASE)}


class Writer(threading.Thread):
    """Creates a file, but stops before its step of the number `stop`, until it is told to go on."""

    def __init__(self, path, data, stop, has_links):
        super().__init__(daemon=True)
        self.path, self.data, self.stop, self.has_links = path, data, stop, has_links
        self.steps, self.created = 0, None
        self.resting, self.going_on = threading.Event(), threading.Event()
        self.start()
        assert self.resting.wait(60)

    def run(self):
        try:
            self.created = files.create(self.path, self.data)
        finally:
            self.resting.set()

    def step(self):
        if self.steps == self.stop:
            self.resting.set()
            self.going_on.wait(60)
        self.steps += 1


@pytest.mark.parametrize("has_links", [(False, False), (False, True), (True, False)], ids=str)
def test_one_of_two_writers_creates_a_file_wherever_each_is_overtaken(tmp_path, monkeypatch, has_links):
    def stepping(real):
        def step(*arguments, **keywords):
            writer = threading.current_thread()
            writer.step()
            return (refuse_link if real is link and not writer.has_links else real)(*arguments, **keywords)

        return step

    link, steps = os.link, range(9)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda file: None)
        for owner, name in ((Path, "rename"), (Path, "unlink"), (files, "names_in"), (os, "link")):
            patch.setattr(owner, name, stepping(getattr(owner, name)))
        for number, (stops, order) in enumerate(itertools.product(itertools.product(steps, steps), (1, -1))):
            path = tmp_path / str(number) / "file"
            writers = [Writer(path, *each) for each in zip((b"first", b"second"), stops, has_links, strict=True)]
            for writer in writers[::order]:
                writer.going_on.set()
                writer.join(60)
            assert {writer.created for writer in writers} == {True, False}
            (winner,) = (writer for writer in writers if writer.created)
            assert contents(path.parent) == {"file": winner.data}


def test_a_rivals_bid_that_cannot_be_deleted_is_never_overwritten(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", refuse_link)
    monkeypatch.setattr(files, "_MOST_BIDS", 3)
    # No user may unlink a folder.
    (tmp_path / f"{files.STAGING_PREFIX}{files.checksum(b'file')[:8]}{'0' * 16}").mkdir()
    with pytest.raises(CacheError, match="other writers got in the way 3 times"):
        files.create(tmp_path / "file", b"mine")
    assert contents(tmp_path) == {}


def test_trying_a_cache_names_what_stops_a_build_and_leaves_nothing(volume, monkeypatch):
    before = sorted(volume.rglob("*"))
    assert [publishing_problem(Cache(volume / name)) for name in ("cache", "not/yet")] == [None, None]
    below_a_file = volume / "cache" / "format.json" / "cache"
    assert publishing_problem(Cache(below_a_file)) == f"cannot publish to {below_a_file}: Not a directory"
    monkeypatch.setattr(os, "link", refuse_link)
    monkeypatch.setattr(files, "names_in", lambda folder: [])
    assert "does not show a file as soon as it is written" in publishing_problem(Cache(volume / "cache"))
    assert sorted(volume.rglob("*")) == before
