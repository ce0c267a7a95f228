"""What holds for every op, on every device. An op joins these tests through its file in tests/specs."""

import pytest
import torch

from kernelforge import ArgumentError, KernelMissError, LaunchError
from kernelforge.compiler.build import Builder
from kernelforge.compiler.choose import candidates
from kernelforge.ops import known_ops
from kernelforge.ops.declaration import Kernel
from kernelforge.runtime.arguments import allocate
from kernelforge.store.cache import Cache
from kernelforge.targets import TARGETS
from kernelforge.tuner.check import as_tuple
from kernelforge.tuner.trials import build_trials
from tests.helpers import OPS, VARIANTS, assert_right, inputs_at, keywords_at

every_op = pytest.mark.parametrize("op", OPS)
every_variant = pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: f"{variant.op} {variant}")


def key_of(op, **sizes):
    """A key of the op that is built, with no dimension of 1, unless `sizes` changes it."""
    key = next(v.highest for v in VARIANTS if v.op == op and all(size > 1 for _, size in v.highest.dims))
    return key._replace(dims=tuple((name, sizes.get(name, size)) for name, size in key.dims))


def first_ranged(op):
    return known_ops()[op].signature.first_ranged


def junk(tensor):
    return torch.nan if tensor.is_floating_point() else -12345


def padded(tensor, axis, extra):
    shape = list(tensor.shape)
    shape[axis] += extra
    return tensor.new_full(shape, junk(tensor)).narrow(axis, extra, tensor.shape[axis]).copy_(tensor)


VIEWS = {
    "rows padded by a vector": lambda t: padded(t, -1, 8),
    "rows padded by an element": lambda t: padded(t, -1, 1),
    "a slice of a fused buffer": lambda t: padded(t.reshape(len(t), -1), 1, 64).view(t.shape),
    "misaligned": lambda t: padded(t.flatten(), 0, 1).view(t.shape),
    "transposed": lambda t: t.mT.contiguous().mT if t.dim() > 1 else t,
    "every other element": lambda t: torch.stack([t, torch.full_like(t, junk(t))], -1)[..., 0],
    "expanded": lambda t: t[-1:].expand(t.shape),
}


@every_op
def test_every_dtype_is_tested(op):
    assert {variant.dtype for variant in VARIANTS if variant.op == op} == set(known_ops()[op].dtypes)


@every_variant
def test_both_ends_of_a_variant_are_right(kernels, device, variant):
    for key in (variant.lowest, variant.highest):
        inputs = inputs_at(key, device)
        before = [tensor.clone() for tensor in inputs]
        result = getattr(kernels, key.op)(*inputs, **keywords_at(key))
        assert_right(key.op, result, inputs, **keywords_at(key))
        wanted = as_tuple(known_ops()[key.op].reference().compute(*inputs, **keywords_at(key)))
        assert [(type(t), t.dtype, t.device) for t in as_tuple(result)] == [
            (type(t), t.dtype, t.device) for t in wanted
        ]
        assert all(map(torch.equal, inputs, before))


@every_op
def test_every_config_is_right_and_keeps_within_its_outputs(op, device, target, cache):
    declared, chip = known_ops()[op], TARGETS[target]
    keys = [key for variant in VARIANTS if variant.op == op for key in (variant.lowest, variant.highest)]
    wanted = {
        key: [
            Kernel(family, c, chip) for c in (*candidates(declared, family, chip), *declared.view_configs(family, chip))
        ]
        for key in keys
        for family in [declared.signature.family(key)]
    }
    trials = build_trials(Builder(Cache(cache)), chip, {declared: [k for each in wanted.values() for k in each]})
    for key, each in wanted.items():
        inputs = inputs_at(key, device)
        for kernel in each:
            shapes = allocate(declared.signature, key, inputs)
            guarded = [like.new_full((like.numel() + 512,), torch.nan) for like in shapes]
            outputs = [flat[256:-256].view(like.shape) for flat, like in zip(guarded, shapes, strict=True)]
            try:
                trials[declared].launcher(kernel)(inputs, outputs)
            except LaunchError as refusal:
                # Only a view kernel that has another after it may turn these tensors down.
                assert "layout" in str(refusal)
                assert kernel.config in declared.view_configs(kernel.family, chip)[:-1]
                continue
            assert_right(op, outputs, inputs, **keywords_at(key))
            assert all(flat[:256].isnan().all() and flat[-256:].isnan().all() for flat in guarded), kernel


@pytest.mark.parametrize("view", VIEWS)
@every_op
def test_views_are_right(kernels, device, op, view):
    for key in {key_of(op), *(variant.highest for variant in VARIANTS if variant.op == op and variant.options)}:
        plain = inputs_at(key, device)
        for changed in [*([index] for index in range(len(plain))), range(len(plain))]:
            inputs = [VIEWS[view](tensor) if index in changed else tensor for index, tensor in enumerate(plain)]
            assert_right(op, getattr(kernels, op)(*inputs, **keywords_at(key)), inputs, **keywords_at(key))


@every_op
def test_an_axis_of_size_one_may_have_any_stride(kernels, device, op):
    plain = inputs_at(key_of(op, **{first_ranged(op): 1}), device)
    inputs = [t.as_strided(t.shape, (12345, *t.stride()[1:])) if len(t) == 1 else t for t in plain]
    assert_right(op, getattr(kernels, op)(*inputs), inputs)


@every_op
def test_empty_inputs_give_empty_outputs(kernels, device, op):
    inputs = inputs_at(key_of(op, **{first_ranged(op): 0}), device)
    wanted = as_tuple(known_ops()[op].reference().compute(*inputs))
    assert [tensor.shape for tensor in as_tuple(getattr(kernels, op)(*inputs))] == [tensor.shape for tensor in wanted]


@every_op
def test_one_past_a_range_is_a_miss(kernels, device, op):
    axis = first_ranged(op)
    inputs = inputs_at(key_of(op, **{axis: key_of(op).size(axis) + 1}), device)
    assert not kernels.supports(op, *inputs)
    with pytest.raises(KernelMissError, match=f"{axis} is out of range"):
        getattr(kernels, op)(*inputs)


SPOILERS = {
    "must be a torch.Tensor, not float": lambda t: 1.0,
    "must be a torch.Tensor, not NoneType": lambda t: None,
    "is float64": lambda t: t.double(),
    "is int16": lambda t: t.short(),
    "needs a gradient": lambda t: t.clone().requires_grad_(),
    "is a lazily negated view": lambda t: t._neg_view(),
    "is on meta": lambda t: t.to("meta"),
    "is sparse": lambda t: t.to_sparse(),
    "is a FakeTensor": lambda t: torch._subclasses.FakeTensorMode().from_tensor(t),
    "has no memory": lambda t: (t := t.clone(), t.untyped_storage().resize_(0))[0],
}


@pytest.mark.parametrize("problem", SPOILERS)
@every_op
def test_an_invalid_tensor_is_named(kernels, device, op, problem):
    good = inputs_at(key_of(op), device)
    for index, name in enumerate(known_ops()[op].inputs):
        if problem == "needs a gradient" and not good[index].is_floating_point():
            continue
        inputs = [*good[:index], SPOILERS[problem](good[index]), *good[index + 1 :]]
        with pytest.raises(ArgumentError, match=f"^{op}: {name} {problem}"):
            getattr(kernels, op)(*inputs)
        assert not kernels.supports(op, *inputs)


@every_op
def test_shapes_that_disagree_are_refused(kernels, device, op):
    key = key_of(op)
    good = inputs_at(key, device)
    dims = [tensor.dims for tensor in known_ops()[op].signature.form(key.dtype, key.options).tensors[: len(good)]]
    for index, name in enumerate(known_ops()[op].inputs):
        shared = [axis for axis, dim in enumerate(dims[index]) if sum(dim in each for each in dims) > 1]
        shortened = [good[index].narrow(axis, 1, good[index].shape[axis] - 1) for axis in shared]
        for spoiled in (*shortened, good[index][None], good[index].flatten()[0]):
            with pytest.raises(ArgumentError, match=rf"\b{name} has"):
                getattr(kernels, op)(*good[:index], spoiled, *good[index + 1 :])


@every_op
def test_parameters_are_served_without_grad_mode(kernels, device, op):
    inputs = inputs_at(key_of(op), device)
    for mode in (torch.no_grad, torch.inference_mode):
        parameters = [torch.nn.Parameter(tensor, tensor.is_floating_point()) for tensor in inputs]
        with mode():
            assert_right(op, getattr(kernels, op)(*parameters), inputs)


@every_op
def test_repeated_calls_are_bit_equal(kernels, device, op):
    inputs = inputs_at(key_of(op), device)
    first = as_tuple(getattr(kernels, op)(*inputs))
    for _ in range(100):
        assert all(map(torch.equal, as_tuple(getattr(kernels, op)(*inputs)), first))


@every_op
def test_a_call_inside_a_compiled_function_is_right(kernels, device, op):
    @torch.compile(backend="aot_eager")
    def model(*inputs):
        return getattr(kernels, op)(*(tensor.clone() for tensor in inputs))

    torch.compiler.reset()
    for seed in range(2):
        inputs = inputs_at(key_of(op), device, seed)
        assert_right(op, model(*inputs), inputs)
