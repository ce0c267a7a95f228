"""Every config of grouped_gemm, on group sizes that are meant to break it."""

import functools
import sys

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kernelforge.compiler.build import Builder
from kernelforge.frontend.declaration import Kernel
from kernelforge.store.cache import Cache
from kernelforge.targets import TARGETS
from kernelforge.tuner.check import compare, in_float64
from kernelforge.tuner.pinned import build_trials
from tests.helpers import assert_sanitized, inputs_at
from tests.ops.test_grouped_gemm import LAYOUTS, OP, ends_of, every_layout, key_at, on_gpu

GUARD = 256
UNTOUCHED = 7.0
EDGES = [0, 1, 7, 8, 9, 15, 16, 17, 63, 64, 65, 127, 128, 129, 191, 257]
size = st.sampled_from(EDGES) | st.integers(0, 700)


class Rig:
    """All the kernels of a few families. On a GPU, `main` has several tiles for each block."""

    def __init__(self, cache, target):
        self.cache, self.target = cache, TARGETS[target]
        self.device = "cuda" if self.target.is_cuda else "cpu"
        self.shapes = {
            "main": (6, 1352, 840) if self.target.is_cuda else (6, 72, 40),
            "many": (512, 8, 64),
            "odd": (1, 35, 19),
        }
        kernels = [kernel for layout in LAYOUTS for shape in self.shapes for kernel in self.kernels(layout, shape)]
        self.trials = build_trials(Builder(Cache(cache)), self.target, {OP: kernels})[OP]

    def kernels(self, layout, shape):
        family = OP.signature.family(key_at(layout, 1, *self.shapes[shape]))
        configs = {*OP.configs(family, self.target), *OP.view_configs(family, self.target)}
        return [Kernel(family, config, self.target) for config in sorted(configs)]

    def inputs(self, layout, shape, rows):
        return inputs_at(key_at(layout, rows, *self.shapes[shape]), self.device)[:2]

    def results(self, layout, shape, inputs):
        """Each kernel's output, which starts as UNTOUCHED and lies between guards."""
        groups, n, k = self.shapes[shape]
        size = torch.Size((groups, n, k) if layout[0] == "t" else (len(inputs[0]), n))
        for kernel in self.kernels(layout, shape):
            flat = inputs[0].new_full((size.numel() + 2 * GUARD,), UNTOUCHED)
            out = flat[GUARD:-GUARD].view(size)
            self.trials.launcher(kernel)(inputs, [out])
            assert (torch.cat([flat[:GUARD], flat[-GUARD:]]) == UNTOUCHED).all(), kernel
            yield kernel, out

    def check(self, layout, shape, ends, rows):
        """Rows past the last end hold NaN."""
        used = min(max(0, *ends), rows)
        a, b = self.inputs(layout, shape, rows)
        poison(layout, a, b, slice(used, None))
        inputs = a, b, torch.tensor(ends, dtype=torch.int32, device=self.device)
        (want,) = in_float64(OP, inputs, layout=layout)
        written = slice(None if layout[0] == "t" else used)
        slack = OP.reference().slack(key_at(layout, rows, *self.shapes[shape]))
        for kernel, out in self.results(layout, shape, inputs):
            assert layout[0] == "t" or (out[used:] == UNTOUCHED).all(), kernel
            assert (out[written] - want[written]).norm() <= torch.finfo(out.dtype).eps / 2 * want.norm(), kernel
            assert not out[written].numel() or compare(str(kernel), out[written], want[written], slack) <= 1

    def check_sizes(self, layout, shape, sizes, spare):
        self.check(layout, shape, ends_of(sizes, "cpu").tolist(), max(sum(sizes) + spare, 1))


def poison(layout, a, b, rows):
    a[rows] = torch.nan
    if layout[0] == "t":
        (b if layout == "tn" else b.T)[rows] = torch.nan


@pytest.fixture(scope="module")
def rig_for(tmp_path_factory):
    return functools.cache(lambda target: Rig(tmp_path_factory.mktemp("rig"), target))


@pytest.fixture(scope="module")
def rig(rig_for, target):
    return rig_for(target)


@every_layout
@settings(max_examples=30)
@given(sizes=st.lists(size, min_size=6, max_size=6), spare=st.sampled_from([0, 1, 40, 200]))
@example(sizes=[162, 0, 2577, 446, 0, 83], spare=40)
@example(sizes=[0] * 6, spare=40)
@example(sizes=[0, 0, 16384, 0, 0, 0], spare=0)
@example(sizes=[1] * 6, spare=1)
def test_any_group_sizes(rig, layout, sizes, spare):
    rig.check_sizes(layout, "main", sizes, spare)


@every_layout
@settings(max_examples=15)
@given(used=st.dictionaries(st.integers(0, 511), size, max_size=20), others=st.sampled_from([0, 1, 5]))
@example(used={511: 3}, others=0)
def test_512_groups(rig, layout, used, others):
    rig.check_sizes(layout, "many", [used.get(group, others) for group in range(512)], 3)


@every_layout
@settings(max_examples=10)
@given(rows=size, spare=st.integers(0, 9))
def test_one_group_with_odd_n_and_k(rig, layout, rows, spare):
    rig.check_sizes(layout, "odd", [rows], spare)


@every_layout
@settings(max_examples=20)
@given(ends=st.lists(st.integers(-50, 400) | st.integers(-(2**31), 2**31 - 1), min_size=6, max_size=6))
@example(ends=[200, 100, -(2**31), 250, 2**31 - 1, 0])
def test_ends_out_of_order_or_range_are_clamped(rig, layout, ends):
    rig.check(layout, "main", ends, 300)


@every_layout
def test_a_group_of_nan_does_not_reach_its_neighbours(rig, layout):
    a, b = rig.inputs(layout, "main", 300)
    ends = torch.tensor([3, 5, 131, 133, 290, 300], dtype=torch.int32, device=rig.device)
    clean = dict(rig.results(layout, "main", (a, b, ends)))
    spoiled = torch.zeros(len(next(iter(clean.values()))), dtype=torch.bool, device=rig.device)
    for group, rows in ((1, slice(3, 5)), (3, slice(131, 133)), (5, slice(290, 300))):
        poison(layout, a, b, rows)
        spoiled[group if layout[0] == "t" else rows] = True
    for kernel, out in rig.results(layout, "main", (a, b, ends)):
        assert out[spoiled].isnan().all(), kernel
        assert torch.equal(out[~spoiled], clean[kernel][~spoiled]), kernel


@pytest.mark.parametrize("layout", ["nt", "nn"])
def test_a_row_has_the_same_bits_in_any_batch_and_config(rig, layout):
    a, b = rig.inputs(layout, "main", 1000)
    alone = a[700:701], b, ends_of([0, 0, 1, 0, 0, 0], rig.device)
    rows = [out[0] for _, out in rig.results(layout, "main", alone)]
    rows += [out[700] for _, out in rig.results(layout, "main", (a, b, ends_of([5, 300, 695, 0, 0, 0], rig.device)))]
    assert all(torch.equal(row, rows[0]) for row in rows)


@on_gpu
@every_layout
def test_repeated_runs_are_bit_equal(device, rig, layout):
    inputs = *rig.inputs(layout, "main", 9000), ends_of([1, 5003, 0, 70, 3000, 900], device)
    first = dict(rig.results(layout, "main", inputs))
    for _ in range(200):
        for kernel, out in rig.results(layout, "main", inputs):
            assert torch.equal(out, first[kernel]), kernel


@on_gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(device, rig, target, tool):
    assert_sanitized(tool, ["grouped_gemm"], __name__, rig.cache, target)


if __name__ == "__main__":
    built = Rig(*sys.argv[1:])
    for name in LAYOUTS:
        built.check(name, "main", [3, 3, 140, 100, 215, 2**31 - 1], 221)
        built.check_sizes(name, "many", [group % 3 for group in range(512)], 1)
        built.check_sizes(name, "odd", [77], 0)
    print("sanitized")
