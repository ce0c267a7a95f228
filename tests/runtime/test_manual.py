"""What `help()`, editors and type checkers are told."""

import inspect
import pydoc
import subprocess
import sys
import textwrap

import pytest

import kernelforge
from kernelforge.frontend.loader import known_ops
from tests.helpers import OPS, ROOT, environment


@pytest.fixture(scope="module")
def loaded(cache_for):
    return kernelforge.load(cache_for("cpu"))


def test_signatures_are_the_documented_ones(loaded):
    def shown(function):
        return str(inspect.signature(function)).replace("torch.", "")

    assert shown(loaded.add) == "(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor"
    assert shown(loaded.gla_decode).endswith("state: Tensor, *, scale: float | None = None) -> tuple[Tensor, Tensor]")
    assert "*, layout: Literal['nt', 'nn', 'tn', 'tt'] = 'nt', out: " in shown(loaded.grouped_gemm)
    assert shown(loaded.rope).startswith(
        "(x: Tensor, table: Tensor, *, is_neox: bool = True, out: Tensor | None = None)"
    )
    assert shown(loaded.rotary_embedding) == (
        "(positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor, is_neox: bool)"
        " -> None"
    )


@pytest.mark.parametrize("op", OPS)
def test_help_describes_each_parameter_and_output(loaded, op):
    function, declared = getattr(loaded, op), known_ops()[op]
    text = pydoc.plain(pydoc.render_doc(function))
    assert f"function {op} in module kernelforge" in text
    assert declared.summary in text
    assert all(f"    {name}: " in text for name in (*inspect.signature(function).parameters, *declared.outputs))


def test_help_on_a_release_lists_its_ops_and_methods(loaded):
    text = pydoc.plain(pydoc.render_doc(loaded))
    assert all(f" {name}(" in text for name in (*OPS, "misses", "preload", "supports"))
    assert "pool: [pool_size, heads, dim_k, dim_v], may also be float32, written in place" in text


def test_the_stub_is_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "tools" / "stubs.py", tmp_path / "new.pyi"], env=environment(), check=True)
    committed = (ROOT / "kernelforge" / "runtime" / "builtin_ops.pyi").read_text()
    assert (tmp_path / "new.pyi").read_text() == committed, "run `make generated`"


def test_a_type_checker_sees_the_ops(tmp_path):
    program = """
        import kernelforge, torch
        kernels, x = kernelforge.load(on_miss="fallback"), torch.ones(1)
        reveal_type(kernels.gla_decode(x, x, x, x, x))
        kernels.rope(x, x, neox=True)
    """
    (path := tmp_path / "server.py").write_text(textwrap.dedent(program))
    output = subprocess.run([sys.executable, "-m", "mypy", path], cwd=ROOT, capture_output=True, text=True)
    assert 'Revealed type is "tuple[torch._tensor.Tensor, torch._tensor.Tensor]"' in output.stdout
    assert 'Unexpected keyword argument "neox"' in output.stdout
