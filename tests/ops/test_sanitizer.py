"""Every op under compute-sanitizer, which sees the stray reads and races that no result shows."""

import sys

import pytest
import torch

import kernelforge
from kernelforge.frontend.loader import known_ops
from tests.helpers import OPS, VARIANTS, assert_sanitized, call, ends_of, inputs_at


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(device, target, cache_for, tool):
    assert_sanitized(tool, OPS, __name__, cache_for(target))


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1, device="cuda")[1:].view(tensor.shape).copy_(tensor)


if __name__ == "__main__":
    kernels = kernelforge.load(sys.argv[1])
    # Grouped GEMM has a run of its own, over every config.
    variants = [each for each in VARIANTS if each.dtype == "bfloat16" and each.op != "grouped_gemm"]
    for key in (key for variant in variants for key in ends_of(variant)):
        for move in (torch.Tensor.cuda, misaligned):
            inputs = list(map(move, inputs_at(key, "cpu")))
            call(getattr(kernels, key.op), key, inputs)
            if absent := len(known_ops()[key.op].signature.omissible):
                call(getattr(kernels, key.op), key, inputs[:-absent] + [None] * absent)
    torch.cuda.synchronize()
    print("sanitized")
