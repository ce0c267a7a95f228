"""Real processes that are killed, starved and raced. After each, the last good release is still served."""

import contextlib
import itertools
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time

import pytest

import kernelforge
from kernelforge.compiler import toolchain
from kernelforge.store import history
from kernelforge.store.cache import Cache
from tests.helpers import add_entry, add_spec, build, cli, environment, finish, serves, start, write_spec


@pytest.fixture(autouse=True)
def temporary(monkeypatch):
    """The builds' temporary folder. A killed one leaves files there."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield folder


def start_build(cache, spec, **variables):
    return start("build", spec, "--target", "cpu", "--cache", cache, **variables)


def uncompiled_spec(cache):
    return write_spec(cache.parent, "uncompiled", add_entry(7, dtype="[float16, bfloat16]"))


def was_killed(process):
    stderr = process.communicate(timeout=300)[1]
    assert process.returncode in (0, -signal.SIGKILL), stderr
    assert "Traceback" not in stderr
    return process.returncode != 0


def assert_one_moment_of_publishing(published):
    """`published` says, for a fault at each point in turn, whether the new release was current afterwards."""
    assert published == sorted(published)
    assert (published[0], published[-1]) == (False, True)


@pytest.mark.slow
def test_builds_killed_at_every_change_and_at_random_moments_lose_nothing(seeded, faults):
    began = time.monotonic()
    finish(start_build(seeded, add_spec(seeded, 101)))
    chance, seconds, served = random.Random(0), time.monotonic() - began, [100, 101]
    widths, published = itertools.count(1), []

    def check_after(cols):
        if serves(seeded, cols):
            served.append(cols)
        assert all(serves(seeded, each) for each in served)
        cli("verify", "--cache", seeded)

    for point, cols in enumerate(widths):
        if not was_killed(start_build(seeded, add_spec(seeded, cols), **faults(seeded, KILL_AT=point))):
            break
        published.append(serves(seeded, cols))
        # Otherwise the next build would start by writing the spare, and its changes would count from there.
        history.mend(Cache(seeded), Cache(seeded).highest())
        check_after(cols)
    assert_one_moment_of_publishing(published)

    # Moments while linking, and then moments while compiling.
    for is_compiling, cols in zip([False] * 28 + [True] * 4, widths, strict=False):
        builder = start_build(seeded, uncompiled_spec(seeded) if is_compiling else add_spec(seeded, cols))
        with contextlib.suppress(subprocess.TimeoutExpired):
            builder.wait(chance.uniform(0, seconds * (5 if is_compiling else 0.9)))
        # Its workers must end by themselves, or this waits for their pipes.
        builder.kill()
        builder.communicate(timeout=60)
        check_after(cols)

    specs = sorted(seeded.parent.glob("*.yaml"))
    clean = build(seeded.with_name("clean"), *specs, add_spec(seeded, 100))
    assert build(seeded, *specs)["release"] == clean["release"]


@pytest.mark.slow
def test_eight_builders_and_a_collector_with_no_locks_all_end_up_served(seeded, faults):
    builders = [start_build(seeded, add_spec(seeded, cols), **faults(seeded)) for cols in range(1, 9)]
    while any(builder.poll() is None for builder in builders):
        cli("gc", "--keep", 1, "--min-age", 0, "--cache", seeded)
        time.sleep(0.05)
    for builder in builders:
        finish(builder)
    assert all(serves(seeded, cols) for cols in (*range(1, 9), 100))
    cli("verify", "--cache", seeded)


@pytest.mark.slow
def test_a_disk_that_fills_at_any_point_is_named_and_leaves_no_litter(seeded, faults):
    published = []
    for full_from in itertools.count():
        cache = shutil.copytree(seeded, seeded.with_name(f"copy{full_from}"))
        builder = start_build(cache, add_spec(cache, 8), **faults(cache, FULL_FROM=full_from))
        stderr = builder.communicate(timeout=300)[1]
        assert (serves(cache, 100), list(cache.rglob(".*"))) == (True, [])
        is_published = serves(cache, 8)
        assert (builder.returncode, "Traceback" in stderr) == (0 if is_published else 1, False), stderr
        assert is_published or (f"cannot write {cache}" in stderr and "No space left on device" in stderr)
        published.append(is_published)
        # The spare is the last file that a build writes.
        is_complete = Cache(cache).generation_path(Cache(seeded).highest() + 1, "spare").exists()
        build(cache, add_spec(cache, 8))
        assert serves(cache, 8)
        assert cli("verify", "--cache", cache).stderr == ""
        if is_complete:
            break
    assert_one_moment_of_publishing(published)


def wrapped_compiler(folder, on_kernels):
    """A PATH whose g++ runs a line of shell in place of compiling kernels."""
    script = f'#!/bin/sh\ncase "$*" in *kernels.cc*) {on_kernels};; esac\nexec {toolchain.cxx()} "$@"\n'
    (folder / "g++").write_text(script)
    (folder / "g++").chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["importing", "compiling"])
def test_ctrl_c_stops_a_build_and_all_its_processes(seeded, tmp_path, temporary, stage):
    marker = tmp_path / "compiling"
    # One process makes the marker and then waits. A shell could start a second command just after the signal.
    endless = f"exec {sys.executable} -c 'import sys, time; open(sys.argv[1], \"w\"); time.sleep(250)' {marker}"
    builder = start_build(seeded, uncompiled_spec(seeded), PATH=wrapped_compiler(tmp_path, endless))
    assert builder.stderr.readline().startswith("compiling")
    time.sleep(1)
    while stage == "compiling" and not marker.exists() and builder.poll() is None:
        time.sleep(0.05)
    os.killpg(builder.pid, signal.SIGINT)
    # Every process of the build has this pipe open, so its end shows that none is left.
    assert (builder.communicate(timeout=100)[1].strip(), builder.returncode) == ("Aborted!", 1)
    assert serves(seeded, 100)
    assert not os.listdir(temporary)
    cli("verify", "--cache", seeded)


@pytest.mark.slow
def test_a_compiler_error_shows_the_variant_and_the_log(seeded, tmp_path):
    release, spec = kernelforge.load(seeded).release, write_spec(tmp_path, "new", add_entry(dtype="float16"))
    path = wrapped_compiler(tmp_path, "echo 'the back end gave up' >&2; exit 4")
    # Some build systems give a temporary folder whose path is too long for a socket's.
    (deep := seeded.with_name("deep" * 30)).mkdir()
    stderr = finish(start_build(seeded, spec, PATH=path, TMPDIR=deep), 1)
    assert "cannot compile add float16 explicit_parallel(lanes=8) for cpu" in stderr
    assert "g++ exited with status 4:\nthe back end gave up" in stderr
    assert kernelforge.load(seeded).release == release


@pytest.mark.slow
def test_a_reader_sees_only_whole_releases_while_others_publish_and_collect(seeded):
    program = """if True:
        import os, sys, torch, kernelforge
        a, seen = torch.ones(3, 100), set()
        while not os.path.exists(sys.argv[2]):
            kernels = kernelforge.load(sys.argv[1])
            assert torch.equal(kernels.add(a, a), a + a)
            if kernels.release not in seen:
                seen.add(kernels.release)
                print(kernels.release, flush=True)
    """
    stop = seeded.with_name("stop")
    command = [sys.executable, "-c", program, seeded, stop]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True) as reader:
        try:
            assert reader.stdout.readline().strip() == Cache(seeded).current().id
            for cols in range(1, 7):
                release = build(seeded, add_spec(seeded, cols))["release"]
                cli("gc", "--keep", 1, "--min-age", 0, "--cache", seeded)
                assert reader.stdout.readline().strip() == release
        finally:
            stop.touch()
    assert reader.returncode == 0


def test_an_interrupted_pull_changes_nothing_and_the_next_goes_on(seeded, faults, tmp_path):
    source, remote = shutil.copytree(seeded, seeded.with_name("source")), tmp_path / "remote"
    build(source, add_spec(seeded, 8))
    cli("push", remote, "--cache", source)
    published, left_to_copy = [], []
    for point in itertools.count(step=2):
        cache = shutil.copytree(seeded, seeded.with_name(f"copy{point}"))
        if not was_killed(start("pull", remote, "--cache", cache, **faults(cache, KILL_AT=point))):
            break
        assert serves(cache, 100)
        published.append(serves(cache, 8))
        left_to_copy.append(int(re.search(r"copied (\d+) file", cli("pull", remote, "--cache", cache).stdout)[1]))
        assert serves(cache, 8)
    assert_one_moment_of_publishing(published)
    # The library, and then the manifest.
    assert [count for count, _ in itertools.groupby(left_to_copy)] == [2, 1, 0]
