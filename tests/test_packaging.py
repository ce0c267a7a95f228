import re
import subprocess
import sys
import zipfile

import pytest

from kernelforge.tilelang_versions import OLDEST_TILELANG, TILELANG
from tests.helpers import OPS, ROOT, environment, python


def hatchling(kind, source, destination):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", kind, "-d", destination], cwd=source, check=True)
    return next(destination.iterdir())


@pytest.mark.slow
def test_libraries_run_under_the_oldest_tvm_ffi_allowed(cache_for, tmp_path):
    project = (ROOT / "pyproject.toml").read_text()
    assert f'"tilelang>={OLDEST_TILELANG},<={TILELANG}"' in project
    # No upper bound either: each server pins its own.
    (oldest,) = re.findall(r'"apache-tvm-ffi>=([0-9.]+)"', project)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path]
    subprocess.run([*pip, f"apache-tvm-ffi=={oldest}"], check=True, capture_output=True)
    program = """
        import sys
        sys.path.insert(0, sys.argv[2])
        import kernelforge, tvm_ffi
        from tests.helpers import OPS, assert_serves, inputs_at, key_of, supports
        kernels = kernelforge.load(sys.argv[1])
        for key in map(key_of, OPS):
            inputs = inputs_at(key, "cpu")
            assert_serves(kernels, key, inputs)
            assert not supports(kernels, key, [inputs[0].double(), *inputs[1:]])
        print(tvm_ffi.__version__, *{line.split()[-1] for line in open("/proc/self/maps") if "libtvm_ffi.so" in line})
    """
    assert python(program, cache_for("cpu"), tmp_path).split() == ["0.1.10", f"{tmp_path}/tvm_ffi/lib/libtvm_ffi.so"]


@pytest.mark.slow
def test_a_wheel_outside_the_checkout_builds_built_in_specs_and_serves_them(tmp_path):
    subprocess.run(["tar", "-xf", hatchling("sdist", ROOT, tmp_path / "sdist"), "-C", tmp_path], check=True)
    (source,) = tmp_path.glob("kernelforge_aot-*")
    with zipfile.ZipFile(hatchling("wheel", source, tmp_path / "wheel")) as wheel:
        wheel.extractall(tmp_path / "site")
        data = {f"kernelforge/{name}" for name in ("bench/report.html", "py.typed", "runtime/builtin_ops.pyi")}
        data |= {f"kernelforge/_shipped/specs/{spec.name}" for spec in (ROOT / "specs").iterdir()}
        assert data <= set(wheel.namelist())

    program = """
        import torch, kernelforge
        from kernelforge import shipped
        from kernelforge.cli import main
        print(shipped.TUNING, *sorted({path.stem for path in shipped.TUNING.glob("*/*.json")}))
        main(["build", "add", "gla_decode", "--target", "cpu"], standalone_mode=False)
        a = torch.ones(2, 4096)
        print(int(kernelforge.load().add(a, a).sum()))
    """
    lines = python(program, cwd=tmp_path / "site", KERNELFORGE_CACHE=tmp_path / "cache").splitlines()
    assert lines[0] == f"{tmp_path}/site/kernelforge/_shipped/cache/tuning {' '.join(OPS)}"
    assert lines[-1] == str(2 * 2 * 4096)

    example = [sys.executable, ROOT / "examples" / "decode_loop.py", tmp_path / "cache"]
    assert "match torch" in subprocess.check_output(example, env=environment(), text=True)
