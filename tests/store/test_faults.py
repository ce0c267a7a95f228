"""Real processes that are killed, starved and raced. After each, the last good release is still served."""

import contextlib
import os
import random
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

#: Publishing writes a library, a manifest, a generation and a spare. Each is written, synced, renamed and synced.
#: The claim, which comes before the generation, is only written. The generation is renamed twice.
CHANGES = 18
#: The first change after the one that creates the generation.
PUBLISHED = 13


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


@pytest.mark.slow
def test_builds_killed_at_fifty_points_lose_nothing(seeded, faults):
    began = time.monotonic()
    finish(start_build(seeded, add_spec(seeded, 101)))
    chance, seconds, served = random.Random(0), time.monotonic() - began, [100, 101]
    # Each change to the cache, then moments while linking, and then moments while compiling.
    points = [*range(CHANGES), *(chance.uniform(0, scale * seconds) for scale in [0.9] * 28 + [5] * 4)]
    for cols, point in enumerate(points, 1):
        if isinstance(point, int):
            finish(start_build(seeded, add_spec(seeded, cols), **faults(seeded, KILL_AT=point)), -signal.SIGKILL)
            assert serves(seeded, cols) == (point >= PUBLISHED)
            # Otherwise the next build would start by writing the spare, and its changes would count from there.
            history.mend(Cache(seeded), Cache(seeded).highest())
        else:
            builder = start_build(seeded, add_spec(seeded, cols) if cols <= 46 else uncompiled_spec(seeded))
            with contextlib.suppress(subprocess.TimeoutExpired):
                builder.wait(point)
            # Its workers must end by themselves, or this waits for their pipes.
            builder.kill()
            builder.communicate(timeout=60)
        served += [cols] * serves(seeded, cols)
        assert all(serves(seeded, each) for each in served)
        cli("verify", "--cache", seeded)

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


@pytest.mark.parametrize("full_from", [0, 1, 4, 8, 11, 12, 14])
def test_a_full_disk_is_named_and_leaves_no_litter(seeded, faults, full_from):
    spec, is_published = add_spec(seeded, 8), full_from >= PUBLISHED
    stderr = finish(start_build(seeded, spec, **faults(seeded, FULL_FROM=full_from)), 0 if is_published else 1)
    assert is_published or (f"cannot write {seeded}" in stderr and "No space left on device" in stderr)
    assert (serves(seeded, 100), serves(seeded, 8), list(seeded.rglob(".*"))) == (True, is_published, [])
    build(seeded, spec)
    assert serves(seeded, 8)
    assert cli("verify", "--cache", seeded).stderr == ""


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
    for point in range(0, CHANGES, 3):
        cache = shutil.copytree(seeded, seeded.with_name(f"copy{point}"))
        finish(start("pull", remote, "--cache", cache, **faults(cache, KILL_AT=point)), -signal.SIGKILL)
        assert (serves(cache, 100), serves(cache, 8)) == (True, point >= PUBLISHED)
        assert f"copied {(point < 3) + (point < 7)} file" in cli("pull", remote, "--cache", cache).stdout
        assert serves(cache, 8)
