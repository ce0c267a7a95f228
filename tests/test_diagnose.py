"""explain, doctor and verify --numerics."""

import functools
import json
import shutil

import pytest

from kernelforge.compiler import diagnosis, toolchain
from kernelforge.compiler.gpu import Gpu
from kernelforge.store import tuning
from kernelforge.store.cache import Cache
from tests.helpers import PLUGINS, ROOT, add_entry, add_spec, build, cli, cli_json, contents, flip, python, write_spec
from tests.store.test_tuning import record


def explained(cache, spec=None):
    before = contents(cache)
    document = cli_json("explain", spec or add_spec(cache, 100), "--target", "cpu", "--cache", cache)
    assert contents(cache) == before
    return [(each["op"], each["action"], each["to_compile"], *each["reasons"]) for each in document["libraries"]]


def test_explain_follows_the_spec_the_records_and_the_files(seeded):
    assert explained(seeded) == [("add", "keep", 0)]
    assert explained(seeded, write_spec(seeded.parent, "cols100", add_entry(7, dtype="float16"))) == [
        (
            *("add", "build", 1),
            "new variant float16 rows=1..8 cols=7 (spec cols100)",
            "dropped variant float32 rows=1..8 cols=100 (spec cols100)",
        )
    ]
    other = write_spec(seeded.parent, "cols100", add_entry().replace("add", "mul"))
    assert [each[:3] for each in explained(seeded, other)] == [("add", "remove", 0), ("mul", "build", 1)]

    flip(library := next((seeded / "libraries").iterdir()))
    assert explained(seeded) == [("add", "build", 0, f"{library} is damaged")]
    tuned = record(8)._replace(strategies=("direct", "explicit_parallel"))
    tuning.write_records(seeded / "tuning", [tuned._replace(key=tuned.key._replace(dims=(("rows", 8), ("cols", 100))))])
    ((*_, to_compile, reason, _),) = explained(seeded)
    assert reason.endswith(
        "from explicit_parallel(lanes=4), untuned default to direct(lanes=1), tuned on Some GPU (stale)"
    )
    assert build(seeded, add_spec(seeded, 100))["compiled"] == to_compile == 1


@pytest.mark.parametrize(
    ("name", "value", "to_compile", "reason"),
    [
        ("CPU_FLAGS", ("-O0",), 1, f"the compiler's flags changed from {' '.join(toolchain.CPU_FLAGS)} to -O0"),
        ("LINK_FLAGS", ("-O0",), 0, f"the linker's flags changed from {' '.join(toolchain.LINK_FLAGS)} to -O0"),
        ("version_of", lambda tool: "99.1", 1, f"g++ changed from {toolchain.version_of(toolchain.cxx())} to 99.1"),
    ],
    ids=["flags", "link flags", "compiler"],
)
def test_explain_names_the_flag_or_the_tool(seeded, monkeypatch, name, value, to_compile, reason):
    monkeypatch.setattr(toolchain, name, value)
    assert explained(seeded) == [("add", "build", to_compile, reason)]


@pytest.mark.parametrize(
    ("file", "addition", "output"),
    [
        ("frontend/dsl.py", "# A comment.", ["add for cpu: up to date"]),
        (
            "frontend/dsl.py",
            "X = 1",
            ["add for cpu: compile 1 kernel, and link", "  the source of kernelforge.frontend.dsl changed"],
        ),
        ("compiler/launcher/call.c", ";", ["add for cpu: compile 0 kernels, and link", "  the launcher changed"]),
    ],
)
def test_explain_names_the_source_that_was_edited(seeded, tmp_path, file, addition, output):
    for folder in ("kernelforge", "specs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    with (tmp_path / "kernelforge" / file).open("a") as source:
        source.write(addition + "\n")
    arguments = "explain", add_spec(seeded, 100), "--target", "cpu", "--cache", seeded
    program = "from kernelforge.cli import main; main()"
    assert python(program, *arguments, cwd=tmp_path, PYTHONHASHSEED=7).splitlines() == output


@pytest.mark.slow
def test_doctor_says_what_it_found_and_what_does_not_fit(seeded, cache, monkeypatch):
    monkeypatch.setattr(diagnosis, "trial_build", functools.cache(diagnosis.trial_build))

    def doctor(path, gpu, driver, status):
        monkeypatch.setattr(diagnosis, "present_gpu", lambda: gpu)
        monkeypatch.setattr(diagnosis, "driver_version", lambda: driver)
        return json.loads(cli("doctor", "--cache", path, "--json", status=status).stdout)

    found = doctor(cache, None, None, 0)["found"]
    assert (found["tilelang"], found["can build"], found["release"]) == ("0.1.16", "cpu and CUDA targets", None)
    assert not cache.exists()
    (problem,) = doctor(seeded / "format.json" / "below", None, None, 1)["problems"]
    assert problem.endswith("below: Not a directory")
    with monkeypatch.context() as patch:
        patch.setattr(diagnosis, "publishing_problem", lambda _: "it is read-only")
        assert cli("doctor", "--cache", seeded).stdout.endswith("can serve this cache, but not build in it\n")
    build(seeded, add_spec(seeded, 100), target="sm_90a")
    assert "for cpu, sm_90a" in doctor(seeded, Gpu("H100", (9, 0)), (13, 0), 0)["found"]["release"]
    monkeypatch.setattr("kernelforge.compiler.diagnosis.TILELANG", "0.1.12")
    assert cli("doctor", "--cache", cache).stdout.endswith("this machine can serve, but not build\n")
    assert (
        "built for cpu, sm_90a, but the A100 is sm_80" in doctor(seeded, Gpu("A100", (8, 0)), (13, 0), 1)["problems"][0]
    )
    assert (
        "CUDA 13, and this driver supports up to CUDA 12.8"
        in doctor(seeded, Gpu("H100", (9, 0)), (12, 8), 1)["problems"][0]
    )
    monkeypatch.setenv("PATH", "")
    flip(library := next((seeded / "libraries").iterdir()))
    document = doctor(seeded, None, None, 1)
    assert (document["found"]["g++"], document["problems"][0].startswith(str(library))) == (None, True)
    assert document["found"]["can build"].startswith("nothing")


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_doctor_finds_the_gpu_and_its_driver(cache_for, target):
    found = cli_json("doctor", "--cache", cache_for(target))["found"]
    assert (found["gpu"].endswith(f"target {target}"), found["driver"].startswith("CUDA 1")) == (True, True)


@pytest.mark.slow
def test_numerics_runs_every_kernel_of_every_op(cache_for, target):
    ran = cli_json("verify", "--numerics", "--target", target, "--cache", cache_for(target))["numerics"]
    libraries = Cache(cache_for(target)).current().libraries
    assert ran["kernels"] == sum(len({kernel for route in each.routes for kernel in route}) for each in libraries) > 100
    assert 0 < ran["error"] <= 1


def test_numerics_names_a_kernel_that_is_wrong_though_its_checksum_holds(device, target, cache, tmp_path):
    twice = "op: twice, dtypes: float32, strategies: {}, shapes: {{rows: {}, cols: 64}}"
    # The narrower variant hides the wrong kernel from every call.
    entries = (
        twice.format("skips_a_row", "1000..1001"),
        twice.format("right", [1000, 1001]),
        add_entry(8, f"1..{2**40}"),
    )
    build(
        cache,
        write_spec(tmp_path, "model", *entries[:2], entries[2] + ", tune_at: {rows: 1}", plugin="samples"),
        target=target,
    )
    cli("verify", "--cache", cache)
    result = cli(
        "verify", "--numerics", "--plugin", PLUGINS / "samples", "--target", target, "--cache", cache, status=1
    )
    errors = [line for line in result.stderr.splitlines() if line.startswith("error")]
    assert (result.stdout, len(errors)) == ("", 2)
    assert all("twice float32 rows=100" in line and "elements of y are wrong" in line for line in errors)


def test_numerics_for_a_device_that_nothing_was_built_for_fails(seeded):
    build(seeded, add_spec(seeded, 100), target="sm_90a")
    cli("drop", "cols100", "--target", "cpu", "--cache", seeded)
    assert "was built for sm_90a" in cli("verify", "--numerics", "--target", "cpu", "--cache", seeded, status=1).stderr
