"""Pass configs, compile flags and a plugin's own headers."""

import shutil

import pytest
import torch

import kernelforge
from kernelforge.compiler.compiling import open_compiler
from kernelforge.compiler.objects import plan_objects
from kernelforge.frontend.declaration import Kernel
from kernelforge.frontend.loader import load_folder
from kernelforge.keys import Config, Key
from kernelforge.progress import SILENT
from kernelforge.targets import TARGETS
from tests.helpers import PLUGINS, build, write_spec

#: What each gives for 4.
RESULTS = {"plain": 2, "annotated": 4, "given": 6, "both": 8}


def spec_for(folder, strategies, plugin="options"):
    entries = (f"op: scaled, strategies: {name}, shapes: {{n: {n}}}" for n, name in enumerate(strategies, 1))
    return write_spec(folder, "options", *(f"{entry}, dtypes: float32" for entry in entries), plugin=plugin)


def test_each_kernel_of_a_library_gets_its_own_flags(cache, tmp_path, device, target):
    wanted = RESULTS | {"device_flags": 10} if device == "cuda" else RESULTS
    build(cache, spec_for(tmp_path, wanted), target=target)
    scaled = kernelforge.load(cache).scaled
    assert {name: scaled(torch.full((n,), 4.0, device=device))[0].item() for n, name in enumerate(wanted, 1)} == wanted


@pytest.mark.parametrize(
    ("file", "old", "new"), [("kernel.py", "FACTOR=3", "FACTOR=7"), ("factor.h", "* F", "* 7 / 3 * F")]
)
def test_a_changed_flag_or_header_is_compiled(cache, tmp_path, file, old, new):
    plugin = shutil.copytree(PLUGINS / "options", tmp_path / "plugin")
    spec = spec_for(tmp_path, ["given"], plugin)
    build(cache, spec)
    (plugin / file).write_text((plugin / file).read_text().replace(old, new))
    assert build(cache, spec)["compiled"] == 1
    assert kernelforge.load(cache).scaled(torch.tensor([9.0])).item() == 21


def test_pass_configs_become_the_flags_that_tilelang_gives_nvcc():
    wanted = {
        "plain": [],
        "fast_math": ["--use_fast_math"],
        "annotated_fast_math": ["--use_fast_math"],
        "registers": ["--ptxas-options=--register-usage-level=10"],
    }
    op, family = load_folder(PLUGINS / "options")["scaled"], Key("scaled", "float32", (), ())
    (plan,) = plan_objects(op, [[Kernel(family, Config.of(name), TARGETS["sm_90a"]) for name in wanted]])
    with open_compiler(None, None, SILENT) as compiler:
        lowered = {
            kernel.config.strategy: wait() for kernel, wait in zip(plan.kernels, compiler.lower(plan), strict=True)
        }
        exact, fast = (compiler.compile([lowered[name]]).binary for name in ("plain", "fast_math"))
    assert {name: [flag for flag in each.setting.flags if flag != "-I."] for name, each in lowered.items()} == wanted
    # An exact division and an exact square root each bring a subroutine.
    assert (b"slowpath" in exact, b"slowpath" in fast) == (True, False)
    fingerprints = {name: each.entry["fingerprint"] for name, each in lowered.items()}
    assert fingerprints.pop("annotated_fast_math") == fingerprints["fast_math"]
    assert len(set(fingerprints.values())) == 3


@pytest.mark.slow
def test_kernels_whose_shared_memory_has_one_name_and_two_types_still_build(cache, tmp_path):
    spec = write_spec(tmp_path, "both", "op: backwards, dtypes: [float16, float32], shapes: {n: 64}", plugin="staging")
    assert build(cache, spec, target="sm_90a")["compiled"] == 2
