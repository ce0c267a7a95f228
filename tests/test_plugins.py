"""Users' own ops, from a folder and from an installed package."""

import json
import shutil

import pytest
import torch
import yaml

import kernelforge
from kernelforge import ArgumentError, FallbackWarning, KernelMissError
from kernelforge.compiler.objects import kernel_source
from kernelforge.frontend.loader import installed_ops, load_folder
from kernelforge.spec import read_spec
from kernelforge.store.cache import Cache
from kernelforge.tuner.check import compare
from tests.helpers import ROOT, add_entry, build, cli, cli_json, contents, edit, flip, python, write_spec

ENTRY = "op: {}, dtypes: float32, shapes: {{rows: 1..8, cols: {}}}, tune_at: {{rows: 8}}"


def new(folder, name="axpy", cols=40):
    """A plugin from `kernelforge new`, and a small spec for it."""
    cli("new", folder / name)
    return folder / name, write_spec(folder, f"{name}{cols}", ENTRY.format(name, cols), plugin=folder / name)


@pytest.mark.slow
def test_a_new_op_is_tuned_benchmarked_shipped_and_served_without_its_code(device, target, cache, tmp_path):
    (folder := tmp_path / 'it\'s "é"').mkdir()
    plugin, spec = new(folder)
    assert cli_json("check", folder / "axpy.yaml")["specs"][0]["ops"] == {"axpy": 2}
    (point,) = cli_json("tune", spec, "--target", target, "--cache", cache)["points"]
    assert (point["measured"], point["rejected"]) == (True, [])
    (row,) = cli_json("bench", spec, "--target", target, "--cache", cache)["points"]
    assert (row["op"], row["tuned_on"] is None, row["peers"]["torch"] > 0) == ("axpy", False, True)
    assert cli_json("check", spec, "--covered", "--target", target, "--cache", cache)["missing"] == []
    verify = ("verify", "--numerics", "--target", target, "--cache", cache)
    assert "name that folder with --plugin" in cli(*verify, status=1).stderr
    assert cli_json(*verify, "--plugin", plugin)["numerics"]["kernels"] == 1
    assert sorted(contents(plugin)) == ["kernel.py", "op.py", "reference.py"]

    cli("export", tmp_path / "bundle", "--cache", cache)
    shutil.rmtree(folder)
    program = """
        import sys, torch, kernelforge
        sys.modules["tilelang"] = None
        kernels, a = kernelforge.load(sys.argv[1]), torch.ones(3, 40, device=sys.argv[2])
        print(*(kernels.axpy(a, a, **more).unique().item() for more in ({}, {"alpha": None}, {"alpha": 0})))
        print([name for name in sys.modules if "plugin" in name and name.startswith("kernelforge")])
    """
    assert python(program, tmp_path / "bundle", device, PATH="") == "3.0 3.0 1.0\n[]\n"

    kernels, a = kernelforge.load(tmp_path / "bundle", on_miss="fallback"), torch.randn(5, 40, device=device)
    compiled = torch.compile(lambda a: kernels.axpy(a, kernels.axpy(a, a), alpha=0.5), fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(a), 2.5 * a)
    with pytest.raises(KernelMissError, match="no reference for axpy, whose plugin is not installed"):
        kernels.axpy(a[:, :8], a[:, :8])


@pytest.mark.slow
def test_the_tutorial_is_short_and_right(device, target, cache, tmp_path):
    plugin = ROOT / "examples" / "add_rms_norm"
    assert sum(len(path.read_text().splitlines()) for path in [*plugin.glob("*.py"), plugin.with_suffix(".yaml")]) < 100
    assert [op.name for op in read_spec(plugin.with_suffix(".yaml")).ops] == ["add_rms_norm"]
    entry = "op: add_rms_norm, dtypes: bfloat16, shapes: {rows: 1..9, cols: [1234, 4096]}, tune_at: {rows: 9}"
    spec = write_spec(tmp_path, "norm", entry, plugin=plugin)
    points = cli_json("tune", spec, "--target", target, "--cache", cache)["points"]
    assert [each["rejected"] for each in points] == [[], []]
    x, residual = torch.randn(2, 7, 4096, device=device).bfloat16()
    y, total = kernelforge.load(cache).add_rms_norm(x, residual, x[0], eps=0.5)
    exact = x.double() + residual
    assert torch.equal(total, x + residual)
    assert compare("y", y, torch.nn.functional.rms_norm(exact, [4096], x[0].double(), eps=0.5)) <= 1


@pytest.mark.slow
def test_the_tutorial_and_the_template_compile_for_gpus(cache, tmp_path):
    entry = "op: add_rms_norm, dtypes: float16, shapes: {rows: 1..9, cols: 4096}"
    norm = write_spec(tmp_path, "norm", entry, plugin=ROOT / "examples" / "add_rms_norm")
    assert build(cache, norm, new(tmp_path)[1], target="sm_90a")["compiled"] == 2


@pytest.mark.slow
def test_bfloat16_on_cpu_is_right_however_a_kernel_spells_it(cache, tmp_path):
    spec = write_spec(tmp_path, "s", "op: narrow, dtypes: bfloat16, shapes: {rows: 4, cols: 32}", plugin="narrow")
    (point,) = cli_json("tune", spec, "--target", "cpu", "--cache", cache)["points"]
    assert point["rejected"] == []
    assert [timing["error"] for timing in point["timings"]] == [0] * 14


def test_a_refused_call_gets_the_advice_that_fits_it(cache, tmp_path):
    build(cache, write_spec(tmp_path, "picky", ENTRY.format("picky", 4), plugin="picky"))
    picky, x, w = kernelforge.load(cache).picky, torch.ones(3, 4), torch.ones(3)
    assert [picky(x, w, scale=scale).unique().item() for scale in (None, 2)] == [1, 2]
    for arguments, scale, ending in (
        ((x, torch.ones(5)), None, r"w has shape \[5\] and x has shape \[3, 4\]"),
        ((torch.ones(4, 3).T, w), None, "; pass a contiguous copy"),
        # float32 would round it to the 0 that stands for None.
        ((x, w), 1e-60, r"it needs \(scale == 0\) \|\| \(\(float\)scale != 0\)"),
    ):
        with pytest.raises(ArgumentError, match=f"{ending}$"):
            picky(*arguments, scale=scale)


@pytest.mark.cold
def test_a_release_depends_on_a_plugins_source_and_not_on_its_place(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    plugin, spec = new(tmp_path)
    release = build(tmp_path / "one", spec)["release"]
    moved = shutil.copytree(plugin, tmp_path / "elsewhere" / "renamed")
    edit(moved / "kernel.py", "def build", "# A comment.\ndef build")
    (moved.parent / spec.name).write_text(f"plugins: renamed\nkernels: {{{ENTRY.format('axpy', 40)}}}")
    assert build(tmp_path / "two", moved.parent / spec.name)["release"] == release

    (plugin / "helper.py").write_text("FACTOR = 3")
    edit(plugin / "kernel.py", "def build", "from .helper import FACTOR\ndef build")
    edit(plugin / "kernel.py", "+ alpha", "+ FACTOR")
    (change,) = cli_json("explain", spec, "--target", "cpu", "--cache", tmp_path / "one")["libraries"]
    assert change["reasons"] == ["the source of axpy.kernel changed", "the source of axpy.helper changed"]
    build(tmp_path / "one", spec)
    assert kernelforge.load(tmp_path / "one").axpy(*torch.ones(2, 1, 40)).mean() == 4
    sources = {kernel_source(load_folder(plugin)["axpy"])}
    for name, text in (("helper.py", "FACTOR = 4"), ("prelude.cuh", "int a;"), ("prelude.cuh", "int b;"), ("x.md", "")):
        (plugin / name).write_text(text)
        sources.add(kernel_source(load_folder(plugin)["axpy"]))
    assert len(sources) == 4


def test_an_installed_package_offers_its_op_to_specs_fallback_and_suggest(cache, tmp_path, monkeypatch, request):
    site = tmp_path / "site"
    new(site / "offered_ops")
    (site / "offered_ops" / "__init__.py").touch()
    (info := site / "offered_ops-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: offered-ops\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[kernelforge.ops]\naxpy = offered_ops.axpy\nlost = no_such.package\n")
    monkeypatch.syspath_prepend(site)
    installed_ops.cache_clear()
    request.addfinalizer(installed_ops.cache_clear)

    build(cache, write_spec(tmp_path, "model", ENTRY.format("axpy", 40)))
    kernels, a = kernelforge.load(cache, on_miss="fallback", miss_log=tmp_path / "log"), torch.ones(3, 40)
    assert kernels.axpy(a, a).mean() == 3
    with pytest.warns(FallbackWarning, match="no axpy kernel"):
        assert kernels.axpy(a[:, :8], a[:, :8], alpha=4, out=torch.empty(3, 8)).mean() == 5
    assert "op: axpy" in cli("suggest", tmp_path / "log").stdout
    assert cli_json("verify", "--numerics", "--target", "cpu", "--cache", cache)["numerics"]["kernels"] == 1
    stderr = cli("check", write_spec(tmp_path, "lost", ENTRY.format("lost", 8)), status=2).stderr
    assert "the op lost of the package no_such.package: ModuleNotFoundError" in stderr


def test_the_commands_without_specs_take_a_plugin(tmp_path):
    plugin, _ = new(tmp_path / "a: b")
    missed = {"op": "axpy", "dtype": "float32", "options": {}, "dims": {"rows": 3, "cols": 8}, "target": "cpu"}
    (tmp_path / "log").write_text(json.dumps(missed))
    assert "--plugin names the folder" in cli("suggest", tmp_path / "log").stdout
    (tmp_path / "more.yaml").write_text(text := cli("suggest", tmp_path / "log", "--plugin", plugin).stdout)
    assert (yaml.safe_load(text)["plugins"], len(read_spec(tmp_path / "more.yaml").requests)) == ([str(plugin)], 1)
    assert "axpy(a, b, *, alpha=2.0, out=None) -> y" in cli("ops", "--plugin", plugin).stdout
    assert "axpy" in cli("schema", "--plugin", plugin).stdout
    assert "axpy" not in cli("ops").stdout


def test_a_plugin_hides_a_built_in_op_and_is_never_mixed_with_it(seeded, tmp_path):
    plugin, spec = new(tmp_path, "add")
    other = write_spec(tmp_path, "other", add_entry())
    assert "two different ops are named add" in cli("check", spec, other, status=2).stderr
    stderr = cli("build", spec, "--target", "cpu", "--cache", seeded, status=1).stderr
    assert "spec cols100 gave this cache a add for cpu that is built in, and this one is from a folder" in stderr
    cli("drop", "cols100", "--cache", seeded)
    build(seeded, spec, wide := write_spec(tmp_path, "wide", ENTRY.format("add", 48), plugin=plugin))
    kernels, a = kernelforge.load(seeded, on_miss="fallback"), torch.ones(3, 40)
    assert kernels.add(a, a).mean() == 3
    with pytest.raises(KernelMissError, match="no fallback"):
        kernels.add(a[:, :8], a[:, :8])

    # Whatever must link the library again needs the plugin.
    assert "give `drop` its --plugin" in cli("drop", "wide", "--cache", seeded, status=1).stderr
    cli("drop", "wide", "--plugin", plugin, "--cache", seeded)
    flip(Cache(seeded).library_path(Cache(seeded).current().libraries[0]))
    build(seeded, wide)
    assert kernelforge.load(seeded).add(a, a).mean() == 3
    edit(plugin / "op.py", '"alpha"', '"beta"')
    assert "declared with other arguments" in cli("build", wide, "--target", "cpu", "--cache", seeded, status=1).stderr


def test_a_target_that_an_op_has_no_kernels_for_is_named_and_left_out(seeded, tmp_path):
    plugin, alone = new(tmp_path)
    edit(plugin / "op.py", '[Config.of("loop")]', "[]")
    both = write_spec(tmp_path, "both", ENTRY.format("axpy", 40), add_entry(), plugin=plugin)
    stderr = cli("build", both, "--target", "cpu", "--cache", seeded).stderr
    assert "axpy has no cpu kernels for float32 rows=1..8 cols=40" in stderr
    assert [library.op for library in Cache(seeded).current().libraries] == ["add"]
    for command in ("build", "tune", "bench"):
        assert "there is nothing to" in cli(command, alone, "--target", "cpu", "--cache", seeded, status=1).stderr


@pytest.mark.parametrize(
    ("old", "new_text", "message"),
    [
        ("API_VERSION = 2", "API_VERSION = 3\nimport newer", "written for op API 3, and this kernelforge has up to 2"),
        ("API_VERSION = 2", "import absent", "op.py:7: ModuleNotFoundError: No module named 'absent'"),
        ("API_VERSION = 2", "def (", "op.py:7: SyntaxError"),
        ("API_VERSION = 2", "raise SystemExit", "op.py:7: SystemExit"),
        ("OPS = [", "MINE = [", "op.py must set OPS"),
        ('name="axpy"', 'name="release"', "its name must be"),
        ('name="axpy"', 'name="a;b"', "its name must be"),
        ('outputs=("y",)', 'outputs=("y")', "outputs must be a tuple of plain names, not 'y'"),
        ('outputs=("y",)', 'outputs=("z",)', "tensors gives no 'z'"),
        ('outputs=("y",)', 'outputs=("a",)', "the name 'a' is used twice"),
        ('"alpha"', '"out"', "the name 'out' is reserved"),
        ("2.0", 'float("inf")', "must be a finite number"),
        ('("tiled", "loop")', '("tiled", "lo op")', "strategies must be a tuple of plain names"),
        ("takes_out=True", 'mutates=("c",)', "mutates must be among its inputs"),
        ("takes_out=True", 'options={"mode": ("a\\n",)}', "the option 'mode' must have"),
        ('Dim("cols"))', 'Dim("width"))', "a has the dimension 'cols', which is not declared"),
        ('Dim("cols"))', 'Dim("cols"), Dim("depth"))', "no input shows the dimension depth"),
        ("Tensor(dtype,", 'Tensor("complex64",', "a must be a Tensor with one of the dtypes"),
        ('("rows", "cols")', '("rows", "cols", *"1111111")', "it has 9 axes in a tensor, and the launcher takes 8"),
        ('("rows", "cols")', '("rows", "cols / 2")', "a: the size 'cols / 2' may hold only dimensions, whole numbers"),
        ('("rows", "cols")', '("rows", "cols", "cols // 0")', "a: the size 'cols // 0' divides by 0"),
        ('("rows", "cols")', '("rows", "cols", "depth + 1")', "a has the dimension 'depth', which is not declared"),
        ('("rows", "cols")', '("rows", "cols // 2")', "no input shows the dimension cols"),
        ("2.0", '__import__("kernelforge.plugin").plugin.Scalar("int8", 200)', "must be a value of int8"),
        ("2.0", '__import__("kernelforge.plugin").plugin.Scalar("uint64", 0)', "alpha must have one of the dtypes"),
        ("2.0", "True", "scalars must map each name to a float's default, or to a Scalar"),
        ("takes_out=True", 'pools=("y",)', "pools must be among its inputs"),
    ],
)
def test_a_bad_declaration_is_a_spec_error_that_says_where(tmp_path, old, new_text, message):
    plugin, spec = new(tmp_path)
    edit(plugin / "op.py", old, new_text)
    stderr = cli("check", spec, status=2).stderr
    assert stderr.startswith(f"{spec}:1: plugin {plugin}: ") and message in stderr, stderr


@pytest.mark.parametrize(
    ("file", "old", "new_text", "message"),
    [
        ("op.py", '[Config.of("loop")]', "1 / 0", "axpy's configs for float32 cols=40 on cpu: op.py:17: ZeroDivision"),
        ("op.py", 'Config.of("loop")', 'Config.of("loop", size="big")', "must be a list of Config.of(strategy, knob="),
        ("op.py", 'Config.of("loop")', 'Config.of("other")', "with strategies that it declares"),
        ("op.py", "takes_out=True", 'default=lambda *_: Config.of("tiled")', "must be one of its configs"),
        ("reference.py", "REFERENCES", "OTHERS", 'reference.py must set REFERENCES = {"axpy"'),
        (
            "reference.py",
            "alpha=alpha)",
            "alpha=alpha).nope",
            "fails at float32 rows=1 cols=40: reference.py:11: Attrib",
        ),
        ("reference.py", "alpha=alpha)", "alpha=alpha)[0]", "its results have the shapes [[40]], and y have [[1, 40]]"),
        ("reference.py", 'key.size("rows")', "2", "its inputs are for float32 rows=2 cols=40"),
    ],
)
def test_a_fault_in_a_plugins_python_is_named(tmp_path_factory, tmp_path, file, old, new_text, message):
    plugin, spec = new(tmp_path)
    edit(plugin / file, old, new_text)
    # The kernel is the same in all of these, so they share its candidates.
    cache = tmp_path_factory.getbasetemp() / "faulty-python"
    assert message in cli("tune", spec, "--target", "cpu", "--cache", cache, status=1).stderr


def test_a_missing_plugin_is_named(tmp_path):
    plugin, spec = new(tmp_path)
    (plugin / "kernel.py").unlink()
    assert "it has no kernel.py" in cli("check", spec, status=2).stderr
    shutil.rmtree(plugin)
    assert f"plugin {plugin}: there is no such folder" in cli("check", spec, status=2).stderr


def test_new_overwrites_nothing_and_takes_only_names_that_work(tmp_path):
    (tmp_path / "mine.yaml").write_text("mine")
    assert "mine.yaml exists" in cli("new", tmp_path / "mine", status=2).stderr
    for name in ("my-op", "class", "supports", "_x", "é"):
        assert "cannot name an op" in cli("new", tmp_path / name, status=2).stderr
    assert contents(tmp_path) == {"mine.yaml": b"mine"}
    cli("new", tmp_path / "null")
    cli("check", tmp_path / "null.yaml")


def test_each_kernel_that_the_launcher_cannot_express_is_refused_with_its_reason(cache, tmp_path):
    reasons = {
        "host_loop": "it has a loop outside T.Kernel",
        "host_store": "directly accessed by host memory",
        "no_kernel": "it has no T.Kernel",
        "tall_grid": "its grid has 70,000 blocks along y",
        "other_compiler": "it asks for the compiler nvrtc",
        "outside_header": "it reads /usr/share/outside.h, and a build would not see that change",
        "outside_folder": "it reads /usr/share, and a build would not see that change",
        "bad_flag": "Unknown option '--no-such-flag'",
        "persistent_l2": "it needs the host to call __tvm_cuda_stream_set_access_policy_window",
        "many_threads": "it has 2,048 threads a block",
        "growing_shared": "its shared memory must have a constant size",
        "one_buffer": "its parameters x and y share one T.Tensor",
        "swapped": "its parameters must be in the order x, y",
        "wrong_dtype": "its parameter x must be a float32 tensor",
        "extra_tensor": "its parameters must be x, y, alpha",
        "integer_scalar": "its parameter alpha must be T.float32",
        "writes_input": "it writes to its input x",
        "clears_input": "it writes to its input x",
        "adds_to_input": "it writes to its input x",
        "not_a_function": "must return a function made with @T.prim_func, not str",
        "raises": "kernel.py:27: ValueError: no such luck",
    }
    spec = write_spec(tmp_path, "s", ENTRY.format("unlaunchable", 32), plugin="unlaunchable")
    *notes, error = cli(
        "build", spec, "--candidates", "--target", "sm_90a", "--cache", cache, status=1
    ).stderr.splitlines()
    assert error.startswith("error: cannot lower unlaunchable float32 cols=32 host_loop for sm_90a: it has a loop")
    for strategy, reason in reasons.items():
        assert any(f" {strategy} for sm_90a" in note and reason in note for note in notes), strategy
