"""grouped_gemm through the public call."""

import itertools

import pytest
import torch

import kernelforge
from kernelforge import ArgumentError, KernelMissError
from kernelforge.frontend.loader import known_ops
from kernelforge.keys import Key
from kernelforge.tuner.timing import find_workload
from tests.helpers import assert_right, build, cli, cli_json, inputs_at, write_spec

LAYOUTS = ("nt", "nn", "tn", "tt")
OP = known_ops()["grouped_gemm"]
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


def key_at(layout, rows, groups=3, n=328, k=200, dtype="float16"):
    dims = (("rows", rows), ("groups", groups), ("n", n), ("k", k))
    return Key(OP.name, dtype, OP.key_options({"layout": layout}), dims)


def ends_of(sizes, device):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


def on_gpu(test):
    return pytest.mark.gpu(pytest.mark.parametrize("device", ["cuda"], indirect=True)(test))


@every_layout
def test_each_layout_is_its_formula(kernels, device, layout):
    """Small integers make every product and sum exact."""
    a, b = (tensor.normal_().round_() for tensor in inputs_at(key_at(layout, 16), device)[:2])
    c = kernels.grouped_gemm(a, b, ends_of([5, 0, 11], device), layout=layout)
    a, b, c = a.double(), b.double(), c.double()
    for g, rows in enumerate([slice(0, 5), slice(5, 5), slice(5, 16)]):
        if layout == "nt":
            assert torch.equal(c[rows], a[rows] @ b[g].T)
        elif layout == "nn":
            assert torch.equal(c[rows], a[rows] @ b[g])
        else:
            assert torch.equal(c[g], a[rows].T @ (b[rows] if layout == "tn" else b[:, rows].T))


@pytest.mark.parametrize("rows", [1, 7, 16, 17, 399])
def test_tt_takes_a_contiguous_b_of_any_row_length(kernels, device, rows):
    a, b, ends = inputs_at(key_at("tt", rows), device)
    inputs = a, b.contiguous(), ends
    assert_right(OP.name, kernels.grouped_gemm(*inputs, layout="tt"), inputs, layout="tt")


@pytest.mark.parametrize("layout", ["tn", "tt"])
def test_no_rows_at_all_give_zeros_from_any_range(device, target, cache, tmp_path, layout):
    entry = "op: grouped_gemm, dtypes: float16, options: {{layout: {}}}, shapes: {{rows: {}, groups: 3, n: {}, k: 8}}"
    spec = write_spec(tmp_path, "ranges", entry.format(layout, 1, 8), entry.format(layout, "5..8", 16))
    build(cache, spec, target=target)
    kernels = kernelforge.load(cache)
    a, b, ends = inputs_at(key_at(layout, 0, n=16, k=8), device)
    out = a.new_full((3, 16, 8), torch.nan)
    assert torch.equal(kernels.grouped_gemm(a, b, ends + 9, layout=layout, out=out), torch.zeros_like(out))
    with pytest.raises(KernelMissError, match=r"rows=0 [^$]*shapes: \[{rows: 1, groups: 3, n: 24, k: 8}"):
        kernels.grouped_gemm(*inputs_at(key_at(layout, 0, n=24, k=8), device), layout=layout)


@every_layout
@pytest.mark.parametrize("padding", [8, 1])
def test_out_may_be_a_slice_and_is_returned(kernels, device, layout, padding):
    inputs = inputs_at(key_at(layout, 100), device)
    plain = kernels.grouped_gemm(*inputs, layout=layout)
    buffer = plain.new_full((*plain.shape[:-1], plain.shape[-1] + padding), 7)
    out = buffer[..., padding:]
    assert kernels.grouped_gemm(*inputs, layout=layout, out=out) is out
    assert_right(OP.name, out, inputs, layout=layout)
    assert (buffer[..., :padding] == 7).all()


def test_out_may_not_overlap_an_input(kernels, device):
    a, b, ends = inputs_at(key_at("nt", 10), device)
    with pytest.raises(ArgumentError, match="out overlaps b"):
        kernels.grouped_gemm(a, b, ends, out=b.view(-1, 328)[:10])


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("NT", 'layout must be one of "nt", "nn", "tn", "tt", not "NT"'),
        (None, "layout must be one of .*, not NoneType"),
        (["nt"], "layout must be one of .*, not list"),
        ("nn", r'with layout="nn", b has shape \[3, 328, 200\], so k=328, but a has k=200'),
        ("tn", r'with layout="tn", b has shape \[3, 328, 200\]; it must be \[rows, k\]'),
    ],
)
def test_a_wrong_layout_is_named(kernels, device, layout, message):
    inputs = inputs_at(key_at("nt", 10), device)
    assert not kernels.supports(OP.name, *inputs, layout=layout)
    with pytest.raises(ArgumentError, match=message):
        kernels.grouped_gemm(*inputs, layout=layout)


def test_ends_must_be_int32(kernels, device):
    a, b, ends = inputs_at(key_at("nt", 10), device)
    with pytest.raises(ArgumentError, match=r"ends is int64; it must be int32$"):
        kernels.grouped_gemm(a, b, ends.long())


def test_square_weights_are_not_served_by_another_layout(cache, tmp_path):
    entry = "op: grouped_gemm, dtypes: float16, shapes: {rows: 4, groups: 3, n: 8, k: 8}"
    build(cache, write_spec(tmp_path, "square", entry))
    with pytest.raises(KernelMissError, match=r"layout differs[^$]*options: {layout: nn}"):
        kernelforge.load(cache).grouped_gemm(*inputs_at(key_at("nn", 4, n=8, k=8), "cpu"), layout="nn")


def test_tuning_inputs_are_uneven_and_count_only_the_weights_that_are_read():
    key = key_at("nt", 40, groups=128, n=8, k=16)
    workload = find_workload(OP, key, torch.device("cpu"))
    read = []
    for _, b, ends in itertools.islice(workload.sets, 10):
        sizes = ends.diff(prepend=ends[:1] * 0)
        assert (sizes.min(), sizes.sum(), sizes.max() > 1) == (0, 40, True)
        read += [b[group] for group in sizes.nonzero()[:, 0]]
        assert workload.bytes_moved == 2 * (40 * (8 + 16) + sizes.count_nonzero() * 8 * 16) + 4 * 128
    assert len({weights.data_ptr() for weights in read}) == len(read)
    even = find_workload(OP, key_at("nt", 12), torch.device("cpu"), "even")
    assert next(even.sets)[2].tolist() == [4, 8, 12]


@pytest.mark.slow
def test_tune_and_bench_take_layouts_and_workloads(target, cache, tmp_path):
    entry = "op: grouped_gemm, dtypes: bfloat16, options: {layout: tt}, shapes: {rows: 64, groups: 2, n: 32, k: 16}"
    common = (write_spec(tmp_path, "model", entry), "--target", target, "--cache", cache)
    cli("tune", *common)
    results = cli_json("bench", *common, "--workload", "even")
    (point,) = results["points"]
    assert (results["workloads"], point["tuned_on"]) == ({OP.name: "even"}, results["device"])
    assert ("torch" if target == "cpu" else "cuBLAS per group") in point["peers"]
    assert 'did you mean "even"' in cli("bench", *common, "--workload", "evens", status=2).stderr


@on_gpu
@every_layout
def test_a_graph_follows_new_ends_and_needs_no_memory(kernels, device, layout):
    a, b, ends = inputs = inputs_at(key_at(layout, 400), device)
    out, graph = kernels.grouped_gemm(*inputs, layout=layout), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        kernels.grouped_gemm(*inputs, layout=layout, out=out)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    for sizes in ([400, 0, 0], [1, 130, 269], [0, 333, 67]):
        ends.copy_(ends_of(sizes, device))
        out.fill_(torch.nan)
        graph.replay()
        assert_right(OP.name, out, inputs, layout=layout)
        assert torch.equal(out, kernels.grouped_gemm(a, b, ends, layout=layout))


@on_gpu
def test_more_than_2_to_the_31_elements(device, target, cache, tmp_path):
    rows, groups, side = 530_000, 130, 4096
    shape = f"rows: {rows}, groups: {groups}, n: {side}, k: {side}"
    entry = f"op: grouped_gemm, dtypes: bfloat16, options: {{layout: [nn, tt]}}, shapes: {{{shape}}}"
    build(cache, write_spec(tmp_path, "large", entry), target=target)
    kernels = kernelforge.load(cache)
    ends = ends_of([4085] * (groups - 1) + [rows - 4085 * (groups - 1)], device)
    start = int(ends[-2])
    for layout in ("nn", "tt"):
        a, b, _ = inputs_at(key_at(layout, rows, groups, side, side, "bfloat16"), device)
        last = a[start:], b[-1:] if layout == "nn" else b[:, start:], ends[-1:] - start
        misaligned = a.new_empty(a.numel() + 1)[1:].view_as(a).copy_(a)
        for each in (a, misaligned):
            c = kernels.grouped_gemm(each, b, ends, layout=layout)
            assert_right(OP.name, c[start:] if layout == "nn" else c[-1:], last, layout=layout)
