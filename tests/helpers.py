import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from click.testing import CliRunner

import kernelforge
from kernelforge.cli import main
from kernelforge.compiler import toolchain
from kernelforge.frontend.loader import known_ops
from kernelforge.spec import find_specs
from kernelforge.targets import TARGETS

ROOT = Path(__file__).parent.parent
SPECS = Path(__file__).parent / "specs"
PLUGINS = Path(__file__).parent / "plugins"
#: The ops that are built and that the generic tests run: all, or those in KERNELFORGE_TEST_OPS, such as "add,rope".
OPS = sorted(os.environ["KERNELFORGE_TEST_OPS"].split(",") if os.environ.get("KERNELFORGE_TEST_OPS") else known_ops())


def specs_of(ops):
    """The parts of tests/specs that are about these ops. It has a file for each family."""
    specs = []
    for spec in find_specs([str(SPECS)]):
        if requests := tuple(request for request in spec.requests if request.variant.op in ops):
            specs.append(spec._replace(requests=requests, ops=tuple(op for op in spec.ops if op.name in ops)))
    return specs


_EVERY_VARIANT = [request.variant for spec in specs_of(known_ops()) for request in spec.requests]
VARIANTS = [variant for variant in _EVERY_VARIANT if variant.op in OPS]


def has_kernels(key, target):
    """Some ops take float32 only on cpu."""
    op = known_ops()[key.op]
    return bool(op.configs(op.signature.family(key), TARGETS[target]))


def variants_on(target):
    return [variant for variant in VARIANTS if has_kernels(variant.lowest, target)]


def ends_of(variant):
    """A variant's lowest and highest keys, with each choice of its implied options."""
    signature = known_ops()[variant.op].signature
    return [key for end in (variant.lowest, variant.highest) for key in signature.expand(end)]


def key_of(op, **sizes):
    """A key of the op that is built, with no dimension of 1, unless `sizes` changes it."""
    keys = (variant.highest for variant in _EVERY_VARIANT if variant.op == op)
    return next(key for key in keys if all(size > 1 for _, size in key.dims)).resized(**sizes)


def cli(*arguments, status=0):
    """Run a command in this process."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def cli_json(*arguments):
    return json.loads(cli(*arguments, "--json").stdout)


def build(cache, *specs, target="cpu"):
    return cli_json("build", *specs, "--target", target, "--cache", cache)


def write_spec(folder, name, *entries, plugin=None):
    """`plugin` is a path, or the name of one in tests/plugins."""
    path = Path(folder) / f"{name}.yaml"
    head = f"plugins: {json.dumps(str(PLUGINS / plugin))}\n" if plugin else ""
    path.write_text(f"{head}kernels:\n" + "".join(f"  - {{{entry}}}\n" for entry in entries))
    return path


def add_entry(cols=8, rows="1..8", dtype="float32"):
    return f"op: add, dtypes: {dtype}, shapes: {{rows: {rows}, cols: {cols}}}"


def serves(cache, cols):
    """Whether the current release has `add_entry(cols)`, and computes it rightly."""
    import torch

    a, kernels = torch.randn(3, cols), kernelforge.load(cache)
    return kernels.supports("add", a, a) and torch.equal(kernels.add(a, a), a + a)


def add_spec(cache, cols):
    """A spec that is named for its width. All of these share one kernel, so only the first needs compiling."""
    return write_spec(cache.parent, f"cols{cols}", add_entry(cols))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def start(*arguments, cold=True, **variables):
    """Start a command in a process group of its own. Unless it is cold, it uses the shared compile cache."""
    module = "kernelforge" if cold else "tests.compile_cache"
    command, pipe = [sys.executable, "-m", module, *map(str, arguments)], subprocess.PIPE

    def as_from_a_terminal():
        os.setsid()
        # A background job ignores Ctrl-C, and so would its children.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    variables = environment(**variables)
    return subprocess.Popen(command, env=variables, stdout=pipe, stderr=pipe, text=True, preexec_fn=as_from_a_terminal)


def finish(process, status=0):
    """Wait for it, and return its stderr."""
    stderr = process.communicate(timeout=300)[1]
    assert (process.returncode, "Traceback" in stderr) == (status, False), stderr
    return stderr


def entry_for(key):
    shape, options = (", ".join(f"{name}: {value}" for name, value in pairs) for pairs in (key.dims, key.options))
    entry = f"op: {key.op}, dtypes: {key.dtype}, shapes: {{{shape}}}"
    return f"{entry}, options: {{{options}}}" if options else entry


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


def assert_sanitized(tool, ops, module, *arguments):
    """Run a module, which must print "sanitized", with the kernels of some ops under compute-sanitizer."""
    path = os.pathsep.join([os.environ["PATH"], str(Path(toolchain.nvcc()).parent)])
    sanitizer = shutil.which("compute-sanitizer", path=path)
    assert sanitizer, "compute-sanitizer is not on PATH or beside nvcc"
    command = [sanitizer, "--tool", tool, "--error-exitcode", "9"]
    command += [word for op in ops for word in ("--kernel-name", f"kns={op}_")]
    # Without torch's cache, each tensor is an allocation of its own, whose bounds the sanitizer knows.
    variables = environment(PYTORCH_NO_CUDA_MEMORY_CACHING=1)
    program = [sys.executable, "-m", module, *arguments]
    done = subprocess.run([*command, *program], env=variables, capture_output=True, text=True, timeout=900)
    assert (done.returncode, "sanitized" in done.stdout) == (0, True), done.stdout[:5000] + done.stderr[-3000:]


def inputs_at(key, device, seed=0):
    import torch

    return known_ops()[key.op].reference().inputs(key, torch.Generator(device).manual_seed(seed))


def keywords_at(key):
    return known_ops()[key.op].signature.settings(key)


def call(function, key, inputs, **more):
    """Call a function of an op's arguments. Returns its outputs, and then the inputs that it wrote."""
    from kernelforge.tuner.check import results

    declared = known_ops()[key.op]
    arguments, keywords = declared.signature.arrange(inputs, keywords_at(key) | more)
    return results(declared, function(*arguments, **keywords), inputs)


def supports(kernels, key, inputs, **more):
    arguments, keywords = known_ops()[key.op].signature.arrange(inputs, keywords_at(key) | more)
    return kernels.supports(key.op, *arguments, **keywords)


def copies_of(inputs):
    return [None if tensor is None else tensor.detach().clone() for tensor in inputs]


def assert_serves(kernels, key, inputs, **more):
    before = copies_of(inputs)
    got = call(getattr(kernels, key.op), key, inputs, **more)
    assert_right(key.op, got, before, **keywords_at(key))
    return got


def assert_right(op, result, inputs, **keywords):
    """Every element of the results of these inputs is within the tuner's tolerance of the float64 reference."""
    from kernelforge.runtime.arguments import bind
    from kernelforge.tuner.check import as_tuple, compare, in_float64

    declared = known_ops()[op]
    detached = {name: t.detach() for name, t in zip(declared.inputs, inputs, strict=True) if t is not None}
    slack = declared.reference().slack(bind(declared.signature, detached | keywords)[0])
    wanted = in_float64(declared, inputs, **keywords)
    for name, got, want in zip(declared.signature.results, as_tuple(result), wanted, strict=True):
        assert got.shape == want.shape
        assert compare(name, got, want, slack) <= 1
