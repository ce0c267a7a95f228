"""Graphs that one process traces and another runs."""

import pytest
import torch

import kernelforge
from kernelforge.runtime import serving
from tests.helpers import add_entry, add_spec, build, cli, python, write_spec

RUN = """
    import sys
    if sys.argv[3] == "torch first":
        import torch
    import kernelforge
    kernelforge.load(sys.argv[1])
    import torch
    x = torch.ones(3, 100)
    print(torch.export.load(sys.argv[2]).module()(x).unique().item(), x.unique().item())
"""


class Model(torch.nn.Module):
    def __init__(self, kernels):
        super().__init__()
        self.kernels = kernels

    def forward(self, x):
        self.kernels.add(x[1:], x[1:], out=x[1:])
        self.kernels.add(x[:1], x[:1], out=x[:1])
        return self.kernels.add(x, x)


def export(cache, path):
    program = torch.export.export(Model(kernelforge.load(cache)), (torch.ones(3, 100),))
    torch.export.save(program.run_decompositions(), path)
    return path


@pytest.mark.parametrize("order", ["torch first", pytest.param("load first", marks=pytest.mark.slow)])
def test_an_exported_graph_runs_on_a_later_release_in_a_new_process(seeded, tmp_path, order):
    saved = export(seeded, tmp_path / "model.pt2")
    build(seeded, add_spec(seeded, 8))
    assert python(RUN, seeded, saved, order) == "4.0 2.0\n"


@pytest.mark.slow
def test_inductors_code_runs_in_a_new_process(cache_for, target, device, tmp_path):
    """As vLLM keeps it: nothing is traced there."""
    program = """
        import sys, torch, kernelforge
        from torch._inductor import CompiledArtifact, standalone_compile
        cache, path, device, step = sys.argv[1:]
        kernels, x = kernelforge.load(cache), torch.ones(4, 64, device=device)
        if step == "save":
            def backend(graph, inputs):
                fakes = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
                compiled = standalone_compile(graph, fakes, dynamic_shapes="from_tracing_context")
                compiled.save(path=path, format="unpacked")
                return compiled
            def model(x):
                y = kernels.add(x, x) * 3
                kernels.add(y[1:], x[1:], out=y[1:])
                return y
            y = torch.compile(model, backend=backend, fullgraph=True)(x)
        else:
            (y,) = CompiledArtifact.load(path=path, format="unpacked")(x)
        print(y[:, 0].tolist())
    """
    for step in ("save", "load"):
        printed = python(
            program, cache_for(target), tmp_path / "graph", device, step, TORCHINDUCTOR_CACHE_DIR=tmp_path / step
        )
        assert printed == "[6.0, 7.0, 7.0, 7.0]\n"


@pytest.mark.slow
def test_a_graph_never_runs_another_op_of_the_same_name(seeded, tmp_path):
    saved, other = export(seeded, tmp_path / "model.pt2"), tmp_path / "other"
    cli("new", tmp_path / "add")
    build(other, write_spec(tmp_path, "other", add_entry(100), plugin=tmp_path / "add"))
    program = """
        import sys
        # torch logs the cause, and raises an error of its own.
        sys.stderr = sys.stdout
        import torch, kernelforge
        kernelforge.load(sys.argv[1])
        try:
            torch.export.load(sys.argv[2])
        except Exception as error:
            print("refused:", error)
    """
    printed = python(program, other, saved)
    assert "refused:" in printed
    assert "has another declaration or other kernel source" in printed


def test_a_release_that_is_loaded_serves_its_own_graphs_and_no_other_is_guessed(seeded, tmp_path):
    first = kernelforge.load(seeded)
    build(seeded, add_spec(seeded, 8))
    second = kernelforge.load(seeded, on_miss="fallback")
    name, x = serving.torch_name(first._load, first._load.signature_of("add")), torch.ones(2, 8)
    assert name == serving.torch_name(second._load, second._load.signature_of("add"))
    add = getattr(torch.ops.kernelforge, name).default
    assert add(x, x, f"{second.release} fallback pdl 99").mean() == 2
    with pytest.raises(kernelforge.KernelMissError):
        add(x, x, f"{first.release} raise pdl 99")
    with pytest.raises(kernelforge.CacheError, match="could each take its place"):
        add(x, x, f"{'0' * 16} raise pdl 0")
