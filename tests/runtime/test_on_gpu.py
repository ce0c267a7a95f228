"""What only a real GPU can show: streams, graphs, PDL, TMA and clusters."""

import pytest
import torch

import kernelforge
from kernelforge import ArgumentError, KernelMissError
from kernelforge.frontend.loader import known_ops
from tests.helpers import (
    OPS,
    ROOT,
    add_entry,
    assert_right,
    build,
    call,
    copies_of,
    inputs_at,
    key_of,
    keywords_at,
    python,
    write_spec,
)

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"], indirect=True)]
KEYS = list(map(key_of, OPS))


def test_a_first_call_inside_capture_replays_with_new_inputs(device, target, cache_for):
    program = """
        import sys, torch, kernelforge
        from tests.helpers import assert_right, call, inputs_at, keywords_at, variants_on
        kernels = kernelforge.load(sys.argv[1])
        for key in {variant.op: variant.highest for variant in variants_on(sys.argv[2])}.values():
            inputs, graph = inputs_at(key, "cuda"), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                result = call(getattr(kernels, key.op), key, inputs)
            fresh = inputs_at(key, "cuda", seed=1)
            for tensor, values in zip(inputs, fresh):
                tensor.copy_(values)
            graph.replay()
            assert_right(key.op, result, fresh, **keywords_at(key))
            print(key.op)
    """
    assert sorted(python(program, cache_for(target), target).split()) == OPS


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
        result = call(getattr(kernels, key.op), key, inputs)
    torch.cuda.synchronize()
    assert_right(key.op, result, wanted, **keywords_at(key))


def in_a_green_context(cache, body):
    """Run a program's body, which has `kernels`, `green` and a `late` copy that waits behind other work."""
    head = """
        import sys, torch, kernelforge
        from tests.helpers import OPS, assert_right, call, inputs_at, key_of, keywords_at
        kernels = kernelforge.load(sys.argv[1])
        torch.zeros(1, device="cuda")
        green = torch.cuda.green_contexts.GreenContext.create(num_sms=32, device_id=0)

        def late(tensors):
            copies = [torch.zeros_like(tensor) for tensor in tensors]
            torch.cuda.synchronize()
            torch.cuda._sleep(50_000_000)
            return [copy.copy_(tensor) for copy, tensor in zip(copies, tensors)]
    """
    return python(head.rstrip() + body, cache).split()


def test_a_call_follows_a_slow_producer_in_a_green_context(device, target, cache_for):
    body = """
        def check_every_op():
            for key in map(key_of, OPS):
                wanted = inputs_at(key, "cuda")
                # The first call loads the kernel, which may wait for the device.
                for _ in range(2):
                    result = call(getattr(kernels, key.op), key, late(wanted))
                    assert_right(key.op, result, wanted, **keywords_at(key))
                print(key.op)

        green.set_context()
        check_every_op()
        with torch.cuda.stream(torch.cuda.Stream()):
            check_every_op()
        green.pop_context()
        check_every_op()
        with torch.cuda.stream(green.Stream()):
            check_every_op()
    """
    assert in_a_green_context(cache_for(target), body) == OPS * 4


def test_the_first_launcher_gives_an_error_where_it_would_leave_the_callers_stream(device, target):
    body = """
        ones = torch.ones(2, 16, 4096, dtype=torch.float16, device="cuda")
        for step in (green.set_context, green.pop_context, lambda: torch.cuda.set_stream(green.Stream())):
            step()
            try:
                print(int(kernels.add(*late(ones)).min()))
            except kernelforge.CacheError as error:
                print("green" if "green context" in str(error) else "other")
    """
    wanted = ["green", "2", "2"] if target == "sm_90a" else ["other"] * 3
    assert in_a_green_context(ROOT / "tests" / "fixtures" / "format1" / "cache", body) == wanted


@pytest.mark.parametrize("in_graph", [False, True], ids=["eager", "graph"])
def test_a_pdl_kernel_reads_what_a_slow_producer_wrote(device, target, cache, tmp_path, in_graph):
    """The producer lets the next kernel start at once, and writes milliseconds later."""
    producer = "op: twice, dtypes: float32, strategies: slow, shapes: {rows: 64, cols: 64}"
    gla = "op: gla_decode, dtypes: float32, shapes: {batch: 1, heads: 1, dim_k: 64, dim_v: 64}"
    gemm = "op: grouped_gemm, dtypes: bfloat16, shapes: {rows: 64, groups: 1, n: 64, k: 128}"
    build(cache, write_spec(tmp_path, "pdl", producer, add_entry(64, 64), gla, gemm, plugin="samples"), target=target)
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


@pytest.fixture(scope="module")
def slow_copy(target, tmp_path_factory):
    """Takes stale and fresh values. Returns a launch that is slow to replace one by the other, and its tensor."""
    folder = tmp_path_factory.mktemp("late_copy")
    entry = "op: late_copy, dtypes: int32, shapes: {rows: 1..9999, cols: 1024}, tune_at: {rows: 9999}"
    build(folder, write_spec(folder, "late", entry, plugin="samples"), target=target)
    late_copy = kernelforge.load(folder).late_copy

    def prepare(stale, fresh):
        words = torch.zeros(2, fresh.nbytes // 4096 + 1, 1024, dtype=torch.int32, device=fresh.device)
        tensors = words.view(fresh.dtype).flatten(1)[:, : fresh.numel()].view(2, *fresh.shape)
        tensors.copy_(torch.stack([fresh, stale]))
        return lambda: late_copy(words[0], out=words[1]), tensors[1]

    return prepare


@pytest.mark.parametrize("key", KEYS, ids=OPS)
def test_every_input_may_come_from_a_slow_pdl_producer(kernels, slow_copy, device, key):
    """Until the producer writes, each input holds valid but stale values, which a kernel may take as a guess."""
    wanted = copies_of(inputs_at(key, device))
    for index in range(len(wanted)):
        inputs, graph = copies_of(wanted), torch.cuda.CUDAGraph()
        produce, inputs[index] = slow_copy(inputs_at(key, device, seed=1)[index], wanted[index])
        with torch.cuda.graph(graph):
            produce()
            result = call(getattr(kernels, key.op), key, inputs)
        graph.replay()
        assert_right(key.op, result, wanted, **keywords_at(key))


def test_tma_descriptors_clusters_and_the_multiprocessor_count(device, target, cache, tmp_path):
    spec = write_spec(
        tmp_path, "tma", "op: widen, dtypes: float16, shapes: {rows: 1..1000, cols: 64}", plugin="samples"
    )
    build(cache, spec, target=target)
    kernels = kernelforge.load(cache)
    buffer = torch.randn(1000, 128, dtype=torch.float16, device=device)
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    for x in (buffer[:1, :64], buffer[:333, 64:], buffer[:, :64].contiguous()):
        ranks = torch.arange(len(x), device=device)[:, None] // 64 % 2
        assert torch.equal(kernels.widen(x), x.float() + (ranks + processors))
    with pytest.raises(ArgumentError, match=r"no kernel takes x .* \(x\.data % 16\) == 0"):
        kernels.widen(buffer[:, 1:65])


@pytest.mark.parametrize("key", KEYS, ids=OPS)
def test_a_call_returns_while_the_gpu_is_still_busy(kernels, device, key):
    inputs, done = inputs_at(key, device), torch.cuda.Event()
    call(getattr(kernels, key.op), key, inputs)
    torch.cuda._sleep(500_000_000)
    done.record()
    call(getattr(kernels, key.op), key, inputs)
    assert not done.query()


@pytest.mark.filterwarnings("ignore::kernelforge.FallbackWarning")
@pytest.mark.parametrize("key", KEYS, ids=OPS)
def test_a_fallback_is_captured_unless_it_would_synchronise(device, cache, key):
    op = getattr(kernelforge.load(cache, on_miss="fallback"), key.op)
    inputs, fresh, graph = inputs_at(key, device), inputs_at(key, device, seed=1), torch.cuda.CUDAGraph()
    if known_ops()[key.op].reference().synchronises:
        with torch.cuda.graph(graph):
            with pytest.raises(KernelMissError, match="no fallback: its reference waits for the GPU"):
                call(op, key, inputs)
            # The capture is still sound.
            doubled = inputs[0] * 2
        graph.replay()
        assert torch.equal(doubled, inputs[0] * 2)
        return
    # cuBLAS cannot start inside a capture.
    torch.cuda.current_blas_handle()
    with torch.cuda.graph(graph):
        result = call(op, key, inputs)
    for tensor, values in zip(inputs, fresh, strict=True):
        tensor.copy_(values)
    graph.replay()
    assert_right(key.op, result, fresh, **keywords_at(key))


def test_a_child_forked_after_load_can_use_the_gpu(device, target, cache_for):
    program = """
        import os, sys, torch, kernelforge
        kernels = kernelforge.load(sys.argv[1], on_miss="fallback")
        kernels.add, kernels.misses()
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
    both = (kernels, kernelforge.load(cache_for(target), pdl=False))
    assert all(map(torch.equal, *(call(getattr(each, key.op), key, inputs_at(key, device)) for each in both)))
