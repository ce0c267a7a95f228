"""Bundles, as folders and as wheels."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import kernelforge
from kernelforge import CacheError
from kernelforge.store import history, host
from kernelforge.store.cache import Cache
from tests.helpers import add_entry, add_spec, build, cli, cli_json, contents, flip, python, serves, write_spec

WITHOUT_THE_COMPILER = """
        import sys
        sys.modules.update(dict.fromkeys(["tilelang", "ml_dtypes", "torch_c_dlpack_ext", "matplotlib"]))
"""


@pytest.mark.slow
def test_a_moved_read_only_bundle_serves_a_user_with_no_home_and_no_compiler(device, target, cache, tmp_path):
    release = build(cache, write_spec(tmp_path, "model", add_entry()), target=target)["release"]
    cli("export", tmp_path / "bundle", "--cache", cache)
    shutil.rmtree(cache)
    assert [name.partition("/")[0] for name in sorted(contents(tmp_path / "bundle"))] == [
        "format.json",
        "generations",
        "libraries",
        "releases",
    ]
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "bundle").rglob("*")} == {0o444, 0o555}
    program = """
        import os, torch, tvm_ffi, kernelforge.runtime.wrapper
        a = torch.ones(3, 8, device=sys.argv[2])
        if not os.getuid():
            os.setgid(65534), os.setuid(65534)
        kernels = kernelforge.load(sys.argv[1])
        print(kernels.release, int(kernels.add(a, a).sum()), os.access(sys.argv[1], os.W_OK))
    """
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        moved = shutil.copytree(tmp_path / "bundle", Path(folder, 'it\'s "é"'))
        before = contents(moved)
        assert python(WITHOUT_THE_COMPILER + program, moved, device, HOME=None, PATH="") == f"{release} 48 False\n"
        assert contents(moved) == before


@pytest.mark.slow
def test_pip_installs_a_wheel_whose_package_loads_it(device, target, cache, tmp_path):
    release = build(cache, write_spec(tmp_path, "model", add_entry()), target=target)["release"]
    wheel = Path(cli_json("export", tmp_path / "dist", "--wheel", "Model-Kernels", "--cache", cache)["path"])
    (library,) = (cache / "libraries").iterdir()
    symbols = subprocess.check_output(["readelf", "--version-info", library], text=True)
    glibc = max(17, *map(int, re.findall(r"GLIBC_2\.([0-9]+)", symbols)))
    assert wheel.name == f"model_kernels-0+r{release}-py3-none-manylinux_2_{glibc}_{platform.machine()}.whl"
    install = ["install", "--quiet", "--no-index", "--no-deps", "--target", tmp_path / "site", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    shutil.rmtree(cache)
    program = """
        import importlib.metadata, torch, model_kernels
        from kernelforge.cli import main
        kernels, a = model_kernels.load(on_miss="fallback"), torch.ones(3, 8, device=sys.argv[1])
        needs = importlib.metadata.requires("model-kernels")
        print(kernels.release, int(kernels.add(a, a).sum()), kernels.misses(), *needs)
        main(["verify", "--numerics", "--target", sys.argv[2], "--cache", model_kernels.PATH])
    """
    lines = python(WITHOUT_THE_COMPILER + program, device, target, cwd=tmp_path / "site", PATH="").splitlines()
    assert lines[0] == f"{release} 48 {{}} kernelforge-aot>=0.2.0"
    assert "gave right results" in lines[2]


@pytest.mark.slow
def test_export_takes_a_release_or_some_targets(seeded, tmp_path):
    first = Cache(seeded).current().id
    build(seeded, add_spec(seeded, 100), target="sm_90a")
    for name, flags in {"release": ["--release", first], "target": ["--target", "cpu"]}.items():
        assert cli_json("export", tmp_path / name, *flags, "--cache", seeded)["release"] == first
    assert contents(tmp_path / "release") == contents(tmp_path / "target")
    assert cli("export", tmp_path / "all", "--cache", seeded).stdout.endswith("or later, and a driver for CUDA 13\n")
    assert "not for sm_80" in cli("export", tmp_path / "no", "--target", "sm_80", "--cache", seeded, status=1).stderr


def test_export_overwrites_nothing_and_ships_no_damage(seeded, tmp_path):
    (tmp_path / "bundle").mkdir()
    wheel = "export", tmp_path / "dist", "--wheel", "k", "--wheel-version", "1.0", "--cache", seeded
    folder = "export", tmp_path / "bundle", "--cache", seeded
    for command in (folder, folder, wheel, wheel):
        cli(*command)
    build(seeded, add_spec(seeded, 8))
    assert "is not empty" in cli(*folder, status=1).stderr
    assert "give another --wheel-version" in cli(*wheel, status=1).stderr
    assert "is not empty" in cli("export", seeded, "--cache", seeded, status=1).stderr
    assert (serves(tmp_path / "bundle", 100), serves(tmp_path / "bundle", 8)) == (True, False)

    flip(Cache(seeded).library_path(Cache(seeded).current().libraries[0]))
    assert "is damaged" in cli("export", tmp_path / "new", "--cache", seeded, status=1).stderr
    assert not (tmp_path / "new").exists()


BAD_FLAGS = [
    (["--wheel", "../x"], "is not a name such as"),
    (["--wheel", "x\nRequires-Dist: y"], "is not a name such as"),
    (["--wheel", "Torch"], "cannot name a package"),
    (["--wheel", "x", "--wheel-version", "1.0-beta/"], "is not a version"),
    (["--wheel-version", "1"], "goes with --wheel"),
]


@pytest.mark.parametrize(("flags", "problem"), BAD_FLAGS)
def test_a_bad_name_or_version_is_refused(seeded, tmp_path, flags, problem):
    assert problem in cli("export", tmp_path / "dist", *flags, "--cache", seeded, status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("needs", "problem"),
    [
        ({"glibc": (2, 99)}, f"needs glibc 2.99, but this host has glibc {host.dotted(host.glibc_found())}"),
        ({"machine": "riscv64"}, f"was built for riscv64 hosts, but this is {platform.machine()}"),
    ],
)
def test_a_bundle_for_another_host_is_refused_with_both_sides(seeded, needs, problem):
    cache = Cache(seeded)
    history.make_current(cache, cache.write_release([cache.current().libraries[0]._replace(**needs)]))
    with pytest.raises(CacheError, match=problem):
        kernelforge.load(seeded, on_miss="fallback")
    assert problem in cli("doctor", "--cache", seeded, status=1).stdout
    assert problem in cli("verify", "--cache", seeded).stderr
    assert problem in cli("verify", "--numerics", "--target", "cpu", "--cache", seeded, status=1).stderr
