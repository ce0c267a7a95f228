"""Building with other compilers than the default one, and within a container's limits."""

import json
import shutil

import pytest

from kernelforge import BuildError
from kernelforge.compiler import compiling, toolchain
from kernelforge.targets import TARGETS
from kernelforge.workers import limits
from tests.helpers import add_entry, add_spec, build, cli, finish, serves, start, write_spec

GXX = shutil.which("g++")
EMPTY_KERNEL = 'extern "C" __global__ void nothing() {}'


def script(path, text):
    """A compiler that runs some lines of shell, and then the real one."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\n{text}\nexec {GXX} "$@"\n')
    path.chmod(0o755)
    return path


def too_new(folder):
    return script(folder / "new" / "g++", 'set -- -U__GNUC__ -D__GNUC__=99 "$@"')


@pytest.mark.parametrize("variable", ["CXX", "CUDAHOSTCXX", "NVCC_CCBIN"])
def test_a_variable_chooses_nvccs_host_compiler_where_the_default_is_too_new(tmp_path, monkeypatch, variable):
    monkeypatch.setenv("PATH", str(too_new(tmp_path).parent), prepend=":")
    with pytest.raises(BuildError, match=r"host compiler .*new/g\+\+: unsupported GNU version.* CUDAHOSTCXX$"):
        toolchain.compile_object(TARGETS["sm_90a"], EMPTY_KERNEL)
    chosen = script(tmp_path / "it's $(old)" / "g++", "")
    spellings = {"CXX": f'env "{chosen}" -pipe', "CUDAHOSTCXX": GXX, "NVCC_CCBIN": str(chosen.parent)}
    monkeypatch.setenv(variable, spellings[variable])
    assert toolchain.compile_object(TARGETS["sm_90a"], EMPTY_KERNEL).startswith(b"\x7fELF")


@pytest.mark.parametrize(("value", "problem"), [("no-such-c++", "no such program"), ("g++ 'open", "not a command")])
def test_a_cxx_that_cannot_run_is_named(seeded, monkeypatch, value, problem):
    monkeypatch.setenv("CXX", value)
    stderr = cli("build", add_spec(seeded, 8), "--target", "cpu", "--cache", seeded, status=1).stderr
    assert stderr.startswith("error: CXX ") and problem in stderr


@pytest.mark.slow
def test_doctor_finds_a_host_compiler_that_nvcc_refuses(cache, tmp_path):
    process = start("doctor", "--json", "--cache", cache, CUDAHOSTCXX=too_new(tmp_path))
    document = json.loads(process.communicate(timeout=300)[0])
    assert (process.returncode, document["found"]["can build"]) == (1, "cpu")
    (problem,) = document["problems"]
    assert "fails: nvcc does not take the host compiler" in problem


def test_a_compiler_that_adds_its_prefix_to_every_link_leaves_no_trace(seeded, tmp_path, monkeypatch):
    """conda's does, through its specs."""
    releases = {build(seeded, add_spec(seeded, 8))["release"]}
    for prefix in (tmp_path / "conda", tmp_path / "another conda"):
        compiler = script(prefix / "g++", f'set -- "-specs={prefix}/specs" "$@"')
        monkeypatch.setenv("CXX", f"'{compiler}'")
        (prefix / "specs").write_text(f"*link:\n+ -rpath {prefix.name.replace(' ', '-')}/lib\n")
        for library in (seeded / "libraries").iterdir():
            library.unlink()
        releases.add(build(seeded, add_spec(seeded, 8))["release"])
        (library,) = (seeded / "libraries").iterdir()
        assert b"conda" not in library.read_bytes()
    assert len(releases) == 1 and serves(seeded, 8)


@pytest.mark.slow
def test_a_compiler_that_is_killed_runs_again_with_fewer_jobs(seeded, tmp_path):
    """This one is killed twice, as nvcc reports of its cicc, and from then on never or always."""
    killed = "echo \"nvcc error   : 'cicc' died due to signal 9 (Kill signal)\" >&2; exit 9"
    spec = write_spec(tmp_path, "new", add_entry(dtype="float16"))
    for lives, status in ((9, 1), (2, 0)):
        count = tmp_path / f"count{lives}"
        dies = f"echo >> {count}; if [ $(wc -l < {count}) -le {lives} ]; then {killed}; fi"
        compiler = script(tmp_path / "g++", f'case "$*" in *kernels.cc*) {dies};; esac')
        stderr = finish(start("build", spec, "-j", 4, "--target", "cpu", "--cache", seeded, CXX=compiler), status)
        assert "going on with -j 2" in stderr and "going on with -j 1" in stderr
        assert ("error: a compiler ran out of memory, or was killed, even at -j 1" in stderr) == bool(status)


GIB = 1 << 30


@pytest.mark.parametrize(
    ("membership", "files", "jobs"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 63),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"memory.max": 5 * GIB}, 4),
        ("0::/", {"memory.max": GIB // 2}, 1),
        ("0::/jobs/7", {"jobs/memory.max": 9 * GIB, "jobs/7/memory.max": "max"}, 8),
        ("4:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 63),
        ("5:memory:/slurm/7", {"memory/slurm/7/memory.limit_in_bytes": 3 * GIB}, 2),
    ],
)
def test_the_default_jobs_keep_within_a_containers_limits(tmp_path, monkeypatch, membership, files, jobs):
    for name, text in {**files, "self/cgroup": membership, "meminfo": f"MemAvailable: {64 << 20} kB"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(limits, "_PROC", tmp_path)
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(96))
    assert compiling.default_jobs() == jobs
