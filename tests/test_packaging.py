import subprocess
import sys
import zipfile

from tests.helpers import OPS, ROOT, environment, python


def hatchling(kind, source, destination):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", kind, "-d", destination], cwd=source, check=True)
    return next(destination.iterdir())


def test_a_wheel_outside_the_checkout_builds_the_built_in_specs_and_serves_them(tmp_path):
    subprocess.run(["tar", "-xf", hatchling("sdist", ROOT, tmp_path / "sdist"), "-C", tmp_path], check=True)
    (source,) = tmp_path.glob("kernelforge_aot-*")
    with zipfile.ZipFile(hatchling("wheel", source, tmp_path / "wheel")) as wheel:
        wheel.extractall(tmp_path / "site")
        data = {f"kernelforge/{name}" for name in ("bench/report.html", "py.typed", "runtime/builtin_ops.pyi")}
        assert data <= set(wheel.namelist())

    program = """
        import torch, kernelforge
        from kernelforge import shipped
        from kernelforge.cli import main
        print(shipped.TUNING, *(path.stem for path in sorted(shipped.TUNING.glob("*/*.json"))))
        main(["build", "--target", "cpu"], standalone_mode=False)
        a = torch.ones(2, 4096)
        print(int(kernelforge.load().add(a, a).sum()))
    """
    lines = python(program, cwd=tmp_path / "site", KERNELFORGE_CACHE=tmp_path / "cache").splitlines()
    assert lines[0] == f"{tmp_path}/site/kernelforge/_shipped/cache/tuning {' '.join(OPS)}"
    assert lines[-1] == str(2 * 2 * 4096)

    example = [sys.executable, ROOT / "examples" / "decode_loop.py", tmp_path / "cache"]
    assert "match torch" in subprocess.check_output(example, env=environment(), text=True)
