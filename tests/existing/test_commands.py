"""`record` and `run` around real commands."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from kernelforge.tilelang_versions import OLDEST_TILELANG, TILELANG
from tests.existing.helpers import command, write
from tests.helpers import ROOT, add_spec, build, cli, environment, python

PROGRAM = """
import multiprocessing


@tilelang.jit(target="c")
def doubled(x, factor: float):
    n = T.dynamic("n")
    x: T.Tensor[[n], T.float32]
    y = T.empty([n], T.float32)
    with T.Kernel(n) as i:
        y[i] = x[i] * factor
    return y


def show():
    print("result", doubled(torch.ones(2), 2.0).tolist(), type(doubled.compile(factor=2.0)).__name__, flush=True)


if __name__ == "__main__":
    import sys

    if "--in-a-child" in sys.argv:
        (child := multiprocessing.get_context("spawn").Process(target=show)).start()
        child.join()
        sys.exit(child.exitcode)
    show()
"""
SERVED = "result [2.0, 2.0] ServedKernel\n"


def bare(folder):
    """The variables of a host with no compiler and nowhere to write."""
    (folder / "file").touch()
    nowhere = folder / "file" / "below"
    return {"PATH": "", "HOME": nowhere, "TILELANG_CACHE_DIR": nowhere, "XDG_CACHE_HOME": None}


@pytest.mark.slow
def test_a_miss_is_recorded_then_built_with_the_source_gone_and_served(tmp_path, cache):
    script, seen = write(tmp_path / "app" / "serve.py", PROGRAM), tmp_path / "seen"
    refusal = command("run", "--cache", cache, "--record", seen, "--", sys.executable, script, status=1).stderr
    assert "KernelMissError: no kernel for __main__:doubled(factor=2.0)\n  the cache holds no release" in refusal
    shutil.rmtree(script.parent)
    build(cache, seen)
    script = write(tmp_path / "elsewhere" / "serve.py", PROGRAM)
    assert command("run", "--cache", cache, "--", sys.executable, script, **bare(tmp_path)).stdout == SERVED


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    """The variables that give a process the oldest TileLang."""
    site = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site]
    subprocess.run([*pip, f"tilelang=={OLDEST_TILELANG}", "apache-tvm-ffi==0.1.11"], check=True, capture_output=True)
    yield {"PYTHONPATH": f"{site}{os.pathsep}{environment()['PYTHONPATH']}"}
    shutil.rmtree(site)


@pytest.mark.slow
@pytest.mark.parametrize("number", [OLDEST_TILELANG, TILELANG])
def test_both_ways_work_with_each_tested_tilelang(number, request, tmp_path, cache):
    version = request.getfixturevalue("oldest") if number == OLDEST_TILELANG else {}
    assert python("from importlib.metadata import version; print(version('tilelang'))", **version) == f"{number}\n"
    script, seen = write(tmp_path / "serve.py", PROGRAM), tmp_path / "seen"
    program = "--", sys.executable, script, "--in-a-child"
    # The second run takes its kernel from TileLang's own cache.
    for folder in (tmp_path / "cold", seen):
        said = command("record", folder, *program, **version).stdout
        assert "result [2.0, 2.0] JITKernel" in said
    assert "begins to compile" not in said
    command("build", seen, "--target", "cpu", "--target", "sm_90a", "--cache", cache, **version)
    assert command("run", "--cache", cache, *program, **version, **bare(tmp_path)).stdout == SERVED

    spec, other = tmp_path / "spec.yaml", tmp_path / "other"
    spec.write_text("kernels: {jit: 'serve.py:doubled', args: {factor: [2.0, 3.0]}, dynamic: {n: 1..2}}")
    command("tune", spec, "--target", "cpu", "--cache", other, **version)
    command("build", spec, "--candidates", "--target", "sm_90a", "--cache", other, **version)
    assert command("run", "--cache", other, "--", sys.executable, script, **version).stdout == SERVED
    call = "import kernelforge, torch; print(kernelforge.load().doubled(torch.ones(1), factor=3.0).item())"
    assert python(call, KERNELFORGE_CACHE=other) == "3.0\n"
    if version:
        refusal = command("build", "add", "--target", "cpu", "--cache", other, status=1, **version).stderr
        assert "building add needs TileLang 0.1.16, and this is 0.1.12" in refusal
        refusal = command("run", "--cache", cache, "--", sys.executable, script, status=1).stderr
        assert "this is TileLang 0.1.16, and release" in refusal


@pytest.mark.slow
def test_the_features_are_served_under_the_oldest_tilelang_too(oldest):
    names = "features", "misses", "constants", "jit_entries", "jit_specs"
    tests = [ROOT / "tests" / "existing" / f"test_{name}.py" for name in names]
    words = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", *tests]
    done = subprocess.run(words, env=environment(**oldest), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]


@pytest.fixture(params=["record", "run"])
def under(request, tmp_path):
    return ("record", tmp_path / "seen", "--") if request.param == "record" else ("run", "--on-miss", "fallback", "--")


def test_streams_arguments_and_the_exit_code_pass_through(under):
    done = command(*under, "sh", "-c", 'cat; echo "$1" >&2; exit 7', "sh", "--help $HOME", stdin="in", status=7)
    assert (done.stdout, done.stderr) == ("in", "--help $HOME\n")
    assert "cannot run no-such-program" in command(*under, "no-such-program", status=127).stderr
    command(*under, "sh", "-c", "kill -PIPE $$", status=-signal.SIGPIPE)


def test_a_signal_reaches_the_command(under):
    script = "trap 'exit 9' TERM; echo ready; while :; do sleep 0.05; done"
    words = [sys.executable, "-m", "kernelforge", *under, "sh", "-c", script]
    with subprocess.Popen(words, env=environment(), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(60) == 9


def test_the_commands_own_sitecustomize_works_and_nothing_else_is_imported(under, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 1\n")
    code = "import sys, sitecustomize; print(sitecustomize.MINE, {'kernelforge', 'torch'} & set(sys.modules))"
    paths = f"{tmp_path}{os.pathsep}{environment()['PYTHONPATH']}"
    assert command(*under, sys.executable, "-c", code, PYTHONPATH=paths).stdout == "1 set()\n"


def test_what_cannot_work_is_refused_before_the_command_starts(tmp_path, seeded):
    assert (
        "does not exist; run `kernelforge build`"
        in cli("run", "--cache", tmp_path / "no", "--", "true", status=1).stderr
    )
    assert "holds other files" in cli("record", add_spec(seeded, 8).parent, "--", "true", status=2).stderr
    assert "under -I Python does not" in cli("run", "--cache", seeded, "--", "python3", "-uI", "a.py", status=2).stderr
    assert "Missing argument" in cli("record", tmp_path / "seen", "--", status=2).stderr
