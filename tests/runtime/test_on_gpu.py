"""What only a real GPU can show: streams, graphs, PDL, TMA, clusters and very large tensors."""

import pytest
import torch

import kernelforge
from kernelforge import ArgumentError
from kernelforge.tuner.check import as_tuple
from tests.helpers import OPS, VARIANTS, add_entry, assert_right, build, inputs_at, keywords_at, python, write_spec

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"], indirect=True)]
KEYS = [next(variant.highest for variant in reversed(VARIANTS) if variant.op == op) for op in OPS]


def test_a_first_call_inside_capture_replays_with_new_inputs(device, target, cache_for):
    program = """
        import sys, torch, kernelforge
        from tests.helpers import VARIANTS, assert_right, inputs_at, keywords_at
        kernels = kernelforge.load(sys.argv[1])
        for key in {variant.op: variant.highest for variant in VARIANTS}.values():
            inputs, graph = inputs_at(key, "cuda"), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                result = getattr(kernels, key.op)(*inputs, **keywords_at(key))
            for tensor, fresh in zip(inputs, inputs_at(key, "cuda", seed=1)):
                tensor.copy_(fresh)
            graph.replay()
            assert_right(key.op, result, inputs, **keywords_at(key))
            print(key.op)
    """
    assert python(program, cache_for(target)).split() == OPS


@pytest.mark.parametrize("key", KEYS, ids=OPS)
def test_a_call_follows_a_slow_producer_on_a_side_stream(kernels, device, key):
    kernels.preload(device)
    wanted = inputs_at(key, device)
    inputs = [torch.zeros_like(tensor) for tensor in wanted]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        for tensor, value in zip(inputs, wanted, strict=True):
            tensor.copy_(value)
        result = getattr(kernels, key.op)(*inputs, **keywords_at(key))
    torch.cuda.synchronize()
    assert_right(key.op, result, wanted, **keywords_at(key))


@pytest.mark.parametrize("in_graph", [False, True], ids=["eager", "graph"])
def test_a_pdl_kernel_reads_what_a_slow_producer_wrote(sample_ops, device, target, cache, tmp_path, in_graph):
    """The producer lets the next kernel start at once, and writes milliseconds later."""
    producer = "op: twice, dtypes: float32, strategies: slow, shapes: {rows: 64, cols: 64}"
    gla = "op: gla_decode, dtypes: float32, shapes: {batch: 1, heads: 1, dim_k: 64, dim_v: 64}"
    gemm = "op: grouped_gemm, dtypes: bfloat16, shapes: {rows: 64, groups: 1, n: 64, k: 128}"
    build(cache, write_spec(tmp_path, "pdl", producer, add_entry(64, 64), gla, gemm), target=target)
    kernels = kernelforge.load(cache)
    kernels.preload()
    # Both halves of each element of x are finite as bfloat16.
    x, token = torch.randn(64, 64, device=device).bfloat16().float(), -torch.rand(4, 1, 1, 64, device=device)
    weights, ends = x.view(torch.bfloat16)[None], torch.tensor([64], dtype=torch.int32, device=device)
    consumers = [
        ("add", lambda y: (y, x)),
        ("add", lambda y: (x, y.T)),
        ("gla_decode", lambda y: (*token, y[None, None])),
        ("gla_decode", lambda y: (*token, y.T[None, None])),
        ("grouped_gemm", lambda y: (y.view(torch.bfloat16), weights, ends)),
        ("grouped_gemm", lambda y: (y.view(torch.bfloat16), weights[..., 1:2].expand_as(weights), ends)),
    ]
    for op, arguments in consumers:
        y, graph = torch.full_like(x, torch.nan), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph) if in_graph else torch.no_grad():
            result = getattr(kernels, op)(*arguments(kernels.twice(x, out=y)))
        if in_graph:
            graph.replay()
        assert_right(op, result, arguments(2 * x))


def test_tma_descriptors_clusters_and_the_multiprocessor_count(sample_ops, device, target, cache, tmp_path):
    spec = write_spec(tmp_path, "tma", "op: widen, dtypes: float16, shapes: {rows: 1..1000, cols: 64}")
    build(cache, spec, target=target)
    kernels = kernelforge.load(cache)
    buffer = torch.randn(1000, 128, dtype=torch.float16, device=device)
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    for x in (buffer[:1, :64], buffer[:333, 64:], buffer[:, :64].contiguous()):
        ranks = torch.arange(len(x), device=device)[:, None] // 64 % 2
        assert torch.equal(kernels.widen(x), x.float() + (ranks + processors))
    with pytest.raises(ArgumentError, match=r"no kernel takes x .* % 16 == 0"):
        kernels.widen(buffer[:, 1:65])


def test_a_child_forked_after_load_can_use_the_gpu(device, target, cache_for):
    program = """
        import os, sys, torch, kernelforge
        kernels = kernelforge.load(sys.argv[1])
        kernels.add
        if not os.fork():
            torch.cuda.set_device(0)
            a = torch.ones(3, 64, device="cuda")
            print(kernels.add(a, a).sum().item(), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    assert float(python(program, cache_for(target))) == 2 * 3 * 64


def test_mixed_devices_are_refused(kernels, device):
    with pytest.raises(ArgumentError, match="b is on cpu, but a is on cuda:0"):
        kernels.add(torch.ones(3, 64, device=device), torch.ones(3, 64))


def test_running_out_of_memory_is_torchs_own_error(kernels, device):
    huge = torch.ones(1, 64, device=device).expand(2**36, 64)
    with pytest.raises(torch.OutOfMemoryError):
        kernels.add(huge, huge)


@pytest.mark.parametrize("key", KEYS, ids=OPS)
def test_results_are_the_same_without_pdl(kernels, device, target, cache_for, key):
    inputs = inputs_at(key, device)
    plain = getattr(kernelforge.load(cache_for(target), pdl=False), key.op)(*inputs, **keywords_at(key))
    assert all(map(torch.equal, as_tuple(plain), as_tuple(getattr(kernels, key.op)(*inputs, **keywords_at(key)))))


def test_more_than_2_to_the_31_elements(device, target, cache, tmp_path):
    rows, cols = 65536, 34816
    gla = "op: gla_decode, dtypes: bfloat16, shapes: {batch: 4100, heads: 32, dim_k: 128, dim_v: 128}"
    build(
        cache, write_spec(tmp_path, "large", add_entry(f"[{cols - 1}, {cols}]", rows, "bfloat16"), gla), target=target
    )
    kernels = kernelforge.load(cache)
    a = torch.empty(rows, cols, dtype=torch.bfloat16, device=device).normal_()
    for view in (a, a[:, 1:]):
        assert torch.equal(kernels.add(view, view), view + view)

    state = a.flatten()[: 4100 * 32 * 128 * 128].view(4100, 32, 128, 128)
    token = -torch.rand(4, 4100, 32, 128, dtype=torch.bfloat16, device=device)
    o, new_state = kernels.gla_decode(*token, state)
    assert_right("gla_decode", (o[-2:], new_state[-2:]), (*token[:, -2:], state[-2:]))
