import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from click.testing import CliRunner

from kernelforge.cli import main
from kernelforge.ops import known_ops
from kernelforge.spec import find_specs

ROOT = Path(__file__).parent.parent
SPECS = Path(__file__).parent / "specs"
#: Every variant that the generic tests run: `specs/` has a file for each op.
VARIANTS = [request.variant for spec in find_specs([str(SPECS)]) for request in spec.requests]
OPS = sorted(known_ops())


def cli(*arguments, status=0):
    """Run a command in this process."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def cli_json(*arguments):
    return json.loads(cli(*arguments, "--json").stdout)


def build(cache, *specs, target="cpu"):
    return cli_json("build", *specs, "--target", target, "--cache", cache)


def write_spec(folder, name, *entries):
    path = Path(folder) / f"{name}.yaml"
    path.write_text("kernels:\n" + "".join(f"  - {{{entry}}}\n" for entry in entries))
    return path


def add_entry(cols=8, rows="1..8", dtype="float32"):
    return f"op: add, dtypes: {dtype}, shapes: {{rows: {rows}, cols: {cols}}}"


def environment(**changes):
    """This process's environment, with the checkout importable. A value of None removes a variable."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    merged = {**os.environ, "PYTHONPATH": paths, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def python(code, *arguments, cwd=None, **variables):
    """Run a program in a new process, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, env=environment(**variables), cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def inputs_at(key, device, seed=0):
    import torch

    return known_ops()[key.op].reference().inputs(key, torch.Generator(device).manual_seed(seed))


def keywords_at(key):
    return known_ops()[key.op].signature.selection(key.options)


def assert_right(op, result, inputs, **keywords):
    """Every element is within the tuner's tolerance of the float64 reference."""
    from kernelforge.runtime.arguments import bind
    from kernelforge.tuner.check import as_tuple, compare, in_float64

    declared = known_ops()[op]
    detached = {name: tensor.detach() for name, tensor in zip(declared.inputs, inputs, strict=True)}
    slack = declared.reference().slack(bind(declared.signature, detached | keywords)[0])
    wanted = in_float64(declared, inputs, **keywords)
    for name, got, want in zip(declared.outputs, as_tuple(result), wanted, strict=True):
        assert got.shape == want.shape
        assert compare(name, got, want, slack) <= 1
