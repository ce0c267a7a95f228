"""The four products of FP8 weights on inputs that are meant to break them: as served, and under every config."""

import functools
import importlib.util

import pytest
import torch

from kernelforge import ArgumentError
from kernelforge.frontend.checks import WrongResultError
from kernelforge.frontend.loader import known_ops
from kernelforge.frontend.number_formats import bits
from kernelforge.keys import Key
from kernelforge.ops.quantize.reference import quantize_fp8
from kernelforge.tuner.check import compare, in_float64
from kernelforge.tuner.timing import find_workload
from tests.helpers import VARIANTS, assert_right, call, copies_of, inputs_at, keywords_at
from tests.ops.rig import Rig

FP8 = torch.float8_e4m3fn
#: For each op, its FP8 inputs and the scales of each.
SCALES = {
    "linear_fp8": {"weight": "scales"},
    "gated_linear_fp8": {"weight": "scales"},
    "gemm_fp8": {"a": "a_scales", "b": "b_scales"},
    "fused_moe_fp8": {"w13": "w13_scales", "w2": "w2_scales"},
}
KEYS = [variant.highest for variant in VARIANTS if variant.op in SCALES]


def name_of(key):
    return f"{key.op} {key.dtype}"


every_key = pytest.mark.parametrize("key", KEYS, ids=name_of)
on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


def with_rows(key, rows):
    return key.resized(**{key.dims[0][0]: rows})


def row_counts(key):
    """On a GPU these reach different kernels."""
    return 1, 7, key.dims[0][1]


def named_inputs(key, device):
    return dict(zip(known_ops()[key.op].inputs, inputs_at(key, device), strict=True))


def exact(key, named):
    return in_float64(known_ops()[key.op], list(named.values()), **keywords_at(key))[0]


@pytest.fixture(scope="module")
def rig_for(target, tmp_path_factory):
    return functools.cache(lambda key: Rig(tmp_path_factory.mktemp("rig"), target, [key]))


@pytest.fixture(params=["served", pytest.param("every config", marks=pytest.mark.slow)])
def outputs(request, kernels, rig_for):
    """Gives a list of each kernel's output, for a key and its inputs by name."""
    if request.param == "served":
        return lambda key, named: list(call(getattr(kernels, key.op), key, list(named.values())))
    return lambda key, named: list(rig_for(with_rows(key, 1)).results(key, list(named.values())))


def assert_all_right(outputs, key, named):
    for y in outputs(key, named):
        assert_right(key.op, y, list(named.values()), **keywords_at(key))


def patterns(like, shift):
    """With the shifts 0 and 128, any 128 rows of a column hold every FP8 number. NaN is replaced by 0."""
    rows, cols = (torch.arange(size, device=like.device) for size in like.shape[-2:])
    codes = ((rows + 77 * (rows // 256))[:, None] + 7 * cols + shift) % 256
    return codes.where(codes % 128 != 127, 0).byte().expand(like.shape).contiguous().view(FP8)


def one_a_row(matrix):
    """Only one element of each row is kept, so that each sum with it has one term."""
    rows, cols = (torch.arange(size, device=matrix.device) for size in matrix.shape[-2:])
    return (bits(matrix) * (cols == 128 * rows[:, None] % len(cols) + rows[:, None] // 128)).view(matrix.dtype)


@every_key
def test_every_fp8_number_counts_as_itself(outputs, device, key):
    """No result is a sum, so each is held to its own size, and a subnormal weight cannot hide behind a large one."""
    limits = torch.finfo(getattr(torch, key.dtype))
    for rows, shift in ((rows, shift) for rows in row_counts(key) for shift in (0, 128)):
        named = named_inputs(sized := with_rows(key, rows), device)
        for values, scales in SCALES[key.op].items():
            named[values] = patterns(named[values], shift)
            named[scales].fill_(2**-5 if values == "w2" else 2**-3)
        if "x" in named:
            named["x"].fill_(1)
        named |= {name: one_a_row(named[name]) for name in ("x", "a", "w2") if name in named}
        if key.op == "linear_fp8":
            named["bias"].zero_()
        if key.op == "fused_moe_fp8":
            named["ids"][:, 1:], named["weights"][:] = -1, 1
        # The experts round three times, and multiply an activation that may be subnormal by up to 14.
        roundings, subnormal_steps = (3, 8) if key.op == "fused_moe_fp8" else (1, 1)
        for y in outputs(sized, named):
            torch.testing.assert_close(
                y.double(),
                exact(sized, named),
                rtol=(roundings + 0.1) * limits.eps / 2,
                atol=subnormal_steps * limits.smallest_normal * limits.eps,
            )


@every_key
def test_a_nan_reaches_the_outputs_that_depend_on_it_and_no_others(outputs, device, key):
    for rows in (1, 33):
        clean = named_inputs(sized := with_rows(key, rows), device)
        expected = outputs(sized, clean)
        for name in (name for name, tensor in clean.items() if tensor.is_floating_point()):
            # The first element follows nothing, the last is next to any padding, and NaN has two signs.
            for place, nan in ((0, torch.nan), (-1, -torch.nan)):
                named = clean | {name: clean[name].clone()}
                named[name].view(-1)[place] = nan
                spoiled = exact(sized, named).isnan()
                assert rows == 1 or 0 < spoiled.sum() < spoiled.numel(), name
                for y, before in zip(outputs(sized, named), expected, strict=True):
                    assert torch.equal(y.isnan(), spoiled), (name, place)
                    assert torch.equal(y[~spoiled], before[~spoiled]), (name, place)


@every_key
def test_blocks_of_zeros_and_scales_of_zero_add_nothing(outputs, device, key):
    for rows in row_counts(key):
        named = named_inputs(sized := with_rows(key, rows), device)
        values, scales = next(iter(SCALES[key.op].items()))
        # This is the scale that quantising gives to zeros.
        bits(named[values])[..., : 1 if values == "a" else 128, :128], named[scales][..., 0, 0] = 0x80, 1e-10 / 448
        assert_all_right(outputs, sized, named)
        named[scales].zero_()
        assert all((y == named.get("bias", 0)).all() for y in outputs(sized, named))


#: For each op, two inputs of which its first product is a multiple.
FACTORS = {
    "linear_fp8": ("x", "scales"),
    "gated_linear_fp8": ("x", "scales"),
    "gemm_fp8": ("a_scales", "b_scales"),
    "fused_moe_fp8": ("x", "w13_scales"),
}


@every_key
@pytest.mark.parametrize("factor", [2.0**-12, -(2.0**20)], ids=["tiny", "huge and negative"])
def test_a_weight_times_its_scale_need_not_fit_in_16_bits(outputs, device, key, factor):
    for rows in row_counts(key):
        named = named_inputs(sized := with_rows(key, rows), device)
        activations, scales = FACTORS[key.op]
        named[activations] /= factor
        named[scales] *= factor
        assert_all_right(outputs, sized, named)


@pytest.mark.parametrize("key", [key for key in KEYS if key.op != "gemm_fp8" and key.dtype == "bfloat16"], ids=name_of)
@pytest.mark.parametrize("factor", [2.0**-122, 2.0**126], ids=["huge x", "tiny x"])
def test_x_times_a_bare_weight_need_not_fit_in_float32(outputs, device, key, factor):
    for rows in row_counts(key):
        named = named_inputs(sized := with_rows(key, rows), device)
        named["x"] /= factor
        named[FACTORS[key.op][1]] *= factor
        assert_all_right(outputs, sized, named)


@pytest.mark.parametrize("key", [key for key in KEYS if key.op in ("linear_fp8", "gemm_fp8")], ids=name_of)
def test_the_largest_numbers_add_up_exactly_and_overflow_only_the_result(outputs, device, key):
    dtype = getattr(torch, key.dtype)
    for rows in row_counts(key):
        named = named_inputs(sized := with_rows(key, rows), device)
        for name, tensor in named.items():
            tensor.fill_(0 if name == "bias" else 1 if "scales" in name else 448)
        values, scales = list(SCALES[key.op].items())[-1]
        bits(named[values])[1::2] |= 0x80
        named[scales][0] = 2**-20
        want = exact(sized, named).to(dtype)
        assert want[:, :128].isfinite().all() and want[:, 128:].isinf().all() == (dtype == torch.float16)
        assert all(torch.equal(y, want) for y in outputs(sized, named))


def by_columns(scales, padding):
    rows = scales.shape[-2]
    buffer = scales.new_full((*scales.shape[:-2], scales.shape[-1], rows + padding), torch.nan)
    return buffer[..., :rows].mT.copy_(scales)


ORDERS = {
    "by columns": lambda scales: by_columns(scales, 0),
    "by columns of whole vectors": lambda scales: by_columns(scales, -scales.shape[-2] % 4 + 4),
    "misaligned": lambda scales: torch.cat([scales.new_zeros(1), scales.flatten()])[1:].view(scales.shape),
    "every other": lambda scales: torch.stack([torch.full_like(scales, torch.nan), scales], -1)[..., 1],
}


@every_key
@pytest.mark.parametrize("order", ORDERS)
def test_scales_in_any_strides_give_the_same_bits(outputs, device, key, order):
    """A rig pins each kernel, so it also shows that no tuned kernel turns these strides down."""
    for rows in row_counts(key):
        plain = named_inputs(sized := with_rows(key, rows), device)
        named = plain | {name: ORDERS[order](plain[name]) for name in SCALES[key.op].values()}
        assert all(map(torch.equal, outputs(sized, named), outputs(sized, plain)))


@every_key
def test_scales_of_another_shape_are_refused(kernels, device, key):
    named = named_inputs(key, device)
    for name in SCALES[key.op].values():
        for wrong in (named[name][..., 1:, :], named[name][..., 1:], torch.cat([named[name]] * 2, -1)):
            with pytest.raises(ArgumentError, match=rf"\b{name} has"):
                call(getattr(kernels, key.op), key, list((named | {name: wrong}).values()))


@every_key
def test_the_reference_is_the_twin_on_weights_that_are_dequantised_one_by_one(key):
    named = named_inputs(key, "cpu")
    wanted = exact(key, named)
    for values, scales in SCALES[key.op].items():
        rows, cols = map(torch.arange, named[values].shape[-2:])
        blocks = rows[:, None] // (1 if values == "a" else 128), cols // 128
        named[values] = named[values].double() * named.pop(scales).double()[..., blocks[0], blocks[1]]
    twin = known_ops()["linear" if key.op == "gemm_fp8" else key.op.removesuffix("_fp8")]
    inputs = [tensor.double() if tensor.is_floating_point() else tensor for tensor in named.values()]
    torch.testing.assert_close(twin.reference().compute(*inputs), wanted, rtol=1e-12, atol=1e-12)


@every_key
def test_the_made_up_inputs_show_a_scale_from_the_wrong_block(key):
    named, slack = named_inputs(key, "cpu"), known_ops()[key.op].reference().slack(key)
    wanted = exact(key, named)
    for name in SCALES[key.op].values():
        for axis in (axis for axis, size in enumerate(named[name].shape) if size > 1):
            wrong = exact(key, named | {name: named[name].roll(1, axis)})
            with pytest.raises(WrongResultError):
                compare("y", wrong.to(getattr(torch, key.dtype)), wanted, 4 * slack)


def product_at(op, dtype, n, k):
    return Key(op, dtype, (), (("rows", 1), ("n", n), ("k", k)))


def experts_at(dtype, experts, top_k, hidden, inner):
    sizes = {"tokens": 1, "experts": experts, "top_k": top_k, "hidden": hidden, "inner": inner}
    return Key("fused_moe_fp8", dtype, (), tuple(sizes.items()))


def test_a_workload_of_experts_counts_the_values_and_the_scales_that_it_reads():
    key = with_rows(experts_at("bfloat16", 8, 2, 256, 128), 2)
    workload = find_workload(known_ops()[key.op], key, torch.device("cpu"))
    x, *experts, weights, ids = next(workload.sets)
    used = sum(tensor[ids.unique()].nbytes for tensor in experts)
    assert workload.bytes_moved == used + 2 * x.nbytes + weights.nbytes + ids.nbytes


#: For `cpu`, and for a GPU, whose sums should go round a pipeline's stages and whose blocks should take several tiles.
SHAPES = [
    *(
        (product_at(op, dtype, *small), product_at(op, dtype, *large))
        for op in ("linear_fp8", "gemm_fp8")
        for dtype, small, large in (("bfloat16", (129, 1152), (4104, 2432)), ("float16", (1, 128), (40_003, 128)))
    ),
    (product_at("gemm_fp8", "float16", 136, 128), product_at("gemm_fp8", "float16", 40_008, 128)),
    (product_at("gated_linear_fp8", "float16", 128, 1152), product_at("gated_linear_fp8", "float16", 4224, 2432)),
    (experts_at("bfloat16", 7, 3, 384, 256), experts_at("bfloat16", 20, 4, 2176, 1408)),
]


@pytest.mark.slow
@pytest.mark.parametrize(("small", "large"), SHAPES, ids=name_of)
def test_every_config_is_right_for_any_rows(rig_for, device, small, large):
    family = large if device == "cuda" else small
    for rows in (1, 2, 7, 9, 17, 33, 64, 65, 301):
        key = with_rows(family, rows)
        first, *others = inputs_at(key, device)
        # What lies past the last row and past the end of each must not reach the result.
        first = first.new_full((rows + 128, first.shape[1] + 16), torch.nan)[:rows, : first.shape[1]].copy_(first)
        for y in rig_for(family).results(key, [first, *others]):
            assert_right(key.op, y, [first, *others], **keywords_at(key))


def cut(values, exponents):
    """Toward zero, to the 14 bits below 2 to the power of `exponents`."""
    steps = (exponents - 14.0).exp2()
    return (values / steps).trunc() * steps


def on_modelled_tensor_cores(a, a_scales, b, b_scales):
    """An instruction adds 32 products to a sum. It cuts all 33 to 14 bits of the largest, and then its result too."""
    c = 0
    for group, (left, right) in enumerate(zip(a.double().split(128, 1), b.double().split(128, 1), strict=True)):
        sums = torch.zeros(len(a), len(b), 1, dtype=torch.float64)
        for products in (left[:, None] * right).split(32, 2):
            terms = torch.cat([sums, products], 2)
            sums = cut(terms, terms.abs().amax(2, keepdim=True).frexp().exponent).sum(2, keepdim=True)
            sums = cut(sums, sums.frexp().exponent)
        c = c + sums[..., 0] * a_scales[:, group, None] * b_scales[torch.arange(len(b)) // 128, group]
    return c


@pytest.mark.parametrize("k", [128, 1024])
def test_gemms_slack_covers_sums_of_14_bits_and_is_not_far_wider(k):
    key = with_rows(product_at("gemm_fp8", "float16", 130, k), 64)
    named, slack = named_inputs(key, "cpu"), known_ops()[key.op].reference().slack(key)
    got = on_modelled_tensor_cores(*named.values()).half()
    assert compare("c", got, exact(key, named), slack) <= 1
    with pytest.raises(WrongResultError):
        compare("c", got, exact(key, named), slack / 20)


@on_gpu
@pytest.mark.parametrize("mean", [0.0, 1.0], ids=["signs cancel", "signs agree"])
@pytest.mark.parametrize(("n", "k"), [(6144, 4096), (4096, 12288)])
def test_gemms_error_is_no_worse_than_deep_gemms(rig_for, device, n, k, mean):
    key = with_rows(product_at("gemm_fp8", "bfloat16", n, k), 512)
    (peer,) = (peer for peer in known_ops()[key.op].reference().peers if peer.name == "DeepGEMM")
    if importlib.util.find_spec(peer.module) is None or not peer.takes(key, ()):
        pytest.skip("needs DeepGEMM, which comes with vLLM, and a Hopper GPU")
    named, generator = named_inputs(key, device), torch.Generator(device).manual_seed(1)
    named["a"], named["a_scales"] = quantize_fp8(mean + torch.randn(512, k, generator=generator, device=device))
    if mean:
        bits(named["b"]).bitwise_and_(0x7F)
    wanted, inputs = exact(key, named), list(named.values())

    def error(c):
        return float((c - wanted).norm() / wanted.norm())

    theirs = error(*call(peer.make(), key, copies_of(inputs)))
    # Sums in another order round differently. Over two million elements, that moves the norm by under a thousandth.
    assert max(map(error, rig_for(with_rows(key, 1)).results(key, inputs))) <= 1.001 * theirs
