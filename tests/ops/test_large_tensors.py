"""Tensors of more than 2**31 elements. Beside their references they take most of an 80 GB GPU."""

import pytest
import torch

import kernelforge
from kernelforge.frontend.loader import known_ops
from kernelforge.keys import Key
from kernelforge.tuner.check import compare, with_copies
from tests.helpers import OPS, VARIANTS, build, call, entry_for, inputs_at, write_spec

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"], indirect=True)]


def large_key(variant):
    """The variant's key, grown until the largest input that grows with it passes 2**31 elements."""
    key, axis = variant.highest, known_ops()[variant.op].signature.first_ranged
    small, twice = (inputs_at(key.resized(**{axis: size}), "cpu") for size in (8, 16))
    growth = max(b.numel() - a.numel() for a, b in zip(small, twice, strict=True)) // 8
    return key.resized(**{axis: (2**31 // growth + 16) // 8 * 8})


def large_keys():
    by_size = sorted(VARIANTS, key=lambda variant: known_ops()[variant.op].bytes_moved(variant.highest))
    chosen = {(variant.op, variant.options): variant for variant in by_size if variant.dtype == "bfloat16"}
    keys = [large_key(v) for (op, options), v in chosen.items() if not options or op in ("add", "rope")]
    assert {key.op for key in keys} == set(OPS)
    return [*keys, Key("silu_and_mul", "bfloat16", (), (("rows", 65536), ("cols", 17408)))]


KEYS = large_keys()


@pytest.fixture(scope="module")
def large(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    build(folder, write_spec(folder, "large", *map(entry_for, KEYS)), target=target)
    yield kernelforge.load(folder)
    torch.cuda.empty_cache()


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
@pytest.mark.parametrize("key", KEYS, ids=lambda key: f"{key.op} {key}")
def test_every_element_is_right(large, device, key, offset):
    torch.cuda.empty_cache()
    declared = known_ops()[key.op]
    inputs = [t.new_empty(t.numel() + offset)[offset:].view(t.shape).copy_(t) for t in inputs_at(key, device)]
    assert max(tensor.numel() for tensor in inputs) > 2**31
    # The reference works in float32, since float64 would not fit.
    wanted = call(declared.reference().compute, key, with_copies(declared, inputs))
    got = call(getattr(large, key.op), key, inputs)
    for each in zip(declared.signature.results, got, wanted, strict=True):
        assert compare(*each, declared.reference().slack(key)) <= 1
