"""Views, alignment and aliasing, for every op on every device."""

import pytest
import torch

from kernelforge import ArgumentError
from kernelforge.frontend.loader import known_ops
from kernelforge.runtime.arguments import allocate
from tests.helpers import OPS, VARIANTS, assert_serves, call, copies_of, inputs_at, key_of, supports

every_op = pytest.mark.parametrize("op", OPS)
with_out = pytest.mark.parametrize("op", [op for op in OPS if known_ops()[op].takes_out])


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


def keys_of(op):
    """One key with no option, and all those that have any."""
    keys = {key_of(op), *(variant.highest for variant in VARIANTS if variant.op == op and variant.options)}
    return [each for key in sorted(keys) for each in known_ops()[op].signature.expand(key)]


def bytes_around(view):
    """The bytes of a view's storage, with those of its own elements cleared."""
    storage = view.new_empty(0).set_(view.untyped_storage()).clone()
    storage.as_strided(view.shape, view.stride(), view.storage_offset()).zero_()
    return storage.view(torch.uint8)


@pytest.mark.parametrize("view", VIEWS)
@every_op
def test_inputs_may_be_views_and_nothing_around_them_changes(kernels, device, op, view):
    declared = known_ops()[op]
    for key in keys_of(op):
        for changed in [*([name] for name in declared.inputs), declared.inputs]:
            plain = dict(zip(declared.inputs, copies_of(inputs_at(key, device)), strict=True))
            named = {name: VIEWS[view](t) if name in changed and t.dim() else t for name, t in plain.items()}
            written = [named[name] for name in declared.mutates]
            if view == "expanded" and any(tensor.stride(0) == 0 and len(tensor) > 1 for tensor in written):
                with pytest.raises(ArgumentError, match=f"elements of ({'|'.join(changed)}) may share memory"):
                    call(getattr(kernels, op), key, list(named.values()))
                continue
            around = list(map(bytes_around, written))
            assert_serves(kernels, key, list(named.values()))
            assert all(map(torch.equal, map(bytes_around, written), around))


@pytest.mark.parametrize("view", [name for name in VIEWS if name != "expanded"])
@with_out
def test_out_may_be_a_view_and_nothing_around_it_changes(kernels, device, op, view):
    for key in keys_of(op):
        inputs = inputs_at(key, device)
        out = VIEWS[view](allocate(known_ops()[op].signature, key, inputs)[0].fill_(torch.nan))
        around, version = bytes_around(out), out._version
        assert assert_serves(kernels, key, inputs, out=out)[0] is out
        assert torch.equal(bytes_around(out), around) and out._version > version


@every_op
def test_an_axis_of_size_one_may_have_any_stride(kernels, device, op):
    key = key_of(op, **{known_ops()[op].signature.first_ranged: 1})
    inputs = [
        t.as_strided(t.shape, [12345 if size == 1 else step for size, step in zip(t.shape, t.stride(), strict=True)])
        for t in inputs_at(key, device)
    ]
    assert_serves(kernels, key, inputs)


def far_apart(tensor):
    """A copy whose last slice starts over 2**31 elements in. The memory between slices is never touched."""
    step = (2**31 // (len(tensor) - 1) + 16) // 16 * 16
    storage = tensor.new_empty(step * (len(tensor) - 1) + tensor[0].numel())
    return storage.as_strided(tensor.shape, (step, *tensor.contiguous().stride()[1:])).copy_(tensor)


@every_op
def test_offsets_may_pass_2_to_the_31(kernels, device, op):
    declared, key = known_ops()[op], key_of(op)
    for index, tensor in enumerate(inputs_at(key, device)):
        if tensor.is_floating_point():
            inputs = list(inputs_at(key, device))
            inputs[index] = far_apart(tensor)
            assert_serves(kernels, key, inputs)
    if declared.takes_out:
        inputs = inputs_at(key, device)
        assert_serves(kernels, key, inputs, out=far_apart(allocate(declared.signature, key, inputs)[0]))


def in_one_buffer(first, second, offset):
    """Copies of two tensors, of which the second starts `offset` elements into the first."""
    start = offset * first.element_size()
    buffer = torch.zeros((start + first.nbytes + second.nbytes) // 8 + 1, dtype=torch.int64, device=first.device)
    return [
        buffer.view(torch.uint8)[at : at + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        for at, tensor in ((0, first), (start, second))
    ]


@every_op
def test_a_written_tensor_may_not_overlap_another(kernels, device, op):
    declared, key = known_ops()[op], key_of(op)
    for written in (*declared.mutates, *["out"] * declared.takes_out):
        for other in (name for name in declared.inputs if name != written):
            named = dict(zip(declared.inputs, inputs_at(key, device), strict=True))
            if declared.takes_out:
                named["out"] = allocate(declared.signature, key, list(named.values()))[0].zero_()
            named[written], named[other] = in_one_buffer(named[written], named[other], 8)
            before = named[written].clone().view(torch.uint8)
            inputs = [named.pop(name) for name in declared.inputs]
            assert not supports(kernels, key, inputs, **named)
            with pytest.raises(
                ArgumentError, match=f"({written} overlaps {other}|{other} overlaps {written}) in memory"
            ):
                call(getattr(kernels, op), key, inputs, **named)
            assert torch.equal(
                (named | dict(zip(declared.inputs, inputs, strict=True)))[written].view(torch.uint8), before
            )


@pytest.mark.parametrize(("op", "name"), [(op, name) for op in OPS for name in known_ops()[op].out_may_be])
def test_out_may_be_exactly_an_input_where_the_op_says_so(kernels, device, op, name):
    index = known_ops()[op].inputs.index(name)
    for key in keys_of(op):
        for view in (torch.clone, VIEWS["rows padded by a vector"], VIEWS["misaligned"]):
            inputs = list(inputs_at(key, device))
            if inputs[index].shape == inputs[0].shape:
                inputs[index] = view(inputs[index])
                assert assert_serves(kernels, key, inputs, out=inputs[index])[0] is inputs[index]


@with_out
def test_a_wrong_out_is_named(kernels, device, op):
    key = key_of(op)
    inputs = inputs_at(key, device)
    (good,) = allocate(known_ops()[op].signature, key, inputs)
    cases = [(good[1:], "has shape"), (good[None], "has shape"), (good.double(), "is float64"), (3, "must be a torch")]
    for out, problem in [*cases, (good.clone().requires_grad_(), "needs a gradient")]:
        with pytest.raises(ArgumentError, match=f"out {problem}"):
            call(getattr(kernels, op), key, inputs, out=out)
    with pytest.raises(ArgumentError, match="elements of out may share memory"):
        call(getattr(kernels, op), key, inputs, out=good[:1].expand(good.shape))
