"""The checks of one key, with torch standing in for kernels that go wrong in ways that are hard to compile."""

import itertools

import pytest
import torch

from kernelforge.errors import BuildError
from kernelforge.frontend.loader import known_ops
from kernelforge.frontend.number_formats import bits
from kernelforge.plugin import Dim, Key, Op, Tensor
from kernelforge.plugin.reference import Reference, WrongResultError, normal, within
from kernelforge.signature import DTYPES, Scalar
from kernelforge.tuner.case import Case, StrayWriteError
from kernelforge.tuner.check import memory_needed
from kernelforge.tuner.expected import scalars_to_check
from kernelforge.tuner.timing import Stopwatch, find_workload
from tests.helpers import key_of, keywords_at


def case_of(op, device):
    key, declared = key_of(op), known_ops()[op]

    def right(inputs, outputs):
        arguments, keywords = declared.signature.arrange(inputs, keywords_at(key))
        result = declared.reference().compute(*arguments, **keywords)
        for output in outputs:
            output.copy_(result)

    return Case(declared, key, torch.device(device)), right


def beside(tensor, offset):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset)


@pytest.mark.parametrize(
    ("op", "stray", "where"),
    [
        ("add", lambda inputs, outputs: inputs[1].view(-1)[3:4], "in or around the input b"),
        ("add", lambda inputs, outputs: beside(outputs[0], -1000), "outside y"),
        ("rotary_embedding", lambda inputs, outputs: beside(inputs[1], inputs[1].shape[1]), "outside query"),
    ],
    ids=["an input", "before an output", "between rows"],
)
def test_a_stray_write_is_found_and_undone(device, op, stray, where):
    case, right = case_of(op, device)
    with pytest.raises(StrayWriteError, match=where):
        case.check(lambda *tensors: (right(*tensors), stray(*tensors).fill_(7)))
    assert case.check(right) <= 1


def test_a_copy_from_past_an_input_to_past_an_output_is_found(device):
    case, right = case_of("add", device)

    def overrun(inputs, outputs):
        right(inputs, outputs)
        beside(outputs[0], outputs[0].numel()).copy_(beside(inputs[0], inputs[0].numel()))

    with pytest.raises(StrayWriteError):
        case.check(overrun)


def test_one_bit_in_three_calls_of_a_hundred_is_found(device):
    (case, right), calls = case_of("add", device), itertools.count(1)

    def racy(inputs, outputs):
        right(inputs, outputs)
        outputs[0].view(-1).view(torch.uint8)[0] ^= next(calls) % 33 == 0

    with pytest.raises(WrongResultError, match="run 33 differs from the first in 1 of"):
        case.check(racy, 200)


def floats(key, generator):
    return (normal((key.size("n"),), key.dtype, generator),)


def declare(reference, dtype="float32", *, inputs=("x",), outputs=("y",), dtypes=None, **fields):
    """An op on vectors of 64 elements, which have `dtype` unless `dtypes` names another, and its key."""

    class Declared(Op):
        def reference(self):
            return reference

    def tensors(dtype, options):
        return {name: Tensor((dtypes or {}).get(name, dtype), ("n",)) for name in inputs + outputs}

    fields = {"tensors": tensors, "strategies": (), "configs": lambda *_: [], "flops": lambda key: 0} | fields
    op = Declared(
        name="made_up",
        summary="",
        package="tests",
        dims=(Dim("n"),),
        dtypes=(dtype,),
        inputs=inputs,
        outputs=outputs,
        **fields,
    )
    return op, Key("made_up", dtype, (), (("n", 64),))


def doubling(device, **fields):
    return Case(*declare(Reference(lambda x: 2 * x, floats, **fields)), torch.device(device))


def double(inputs, outputs):
    torch.mul(inputs[0], 2, out=outputs[0])


def any_values(key, generator):
    if DTYPES[key.dtype].kind == "float":
        return floats(key, generator)
    count, end = key.size("n") * DTYPES[key.dtype].item_bytes, 2 if key.dtype == "bool" else 256
    drawn = torch.randint(end, (count,), dtype=torch.uint8, generator=generator, device=generator.device)
    return (drawn.view(getattr(torch, key.dtype)),)


def copy_all_but(skipped):
    return lambda inputs, outputs: bits(outputs[0])[skipped:].copy_(bits(inputs[0])[skipped:])


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_checked(device, dtype):
    case = Case(*declare(Reference(lambda x: x, any_values), dtype), torch.device(device))
    assert case.check(copy_all_but(0)) == 0
    with pytest.raises(WrongResultError, match="of y are wrong"):
        case.check(lambda inputs, outputs: bits(outputs[0]).copy_(bits(inputs[0]).roll(1)))
    with pytest.raises(WrongResultError, match="of y"):
        case.check(copy_all_but(1))
    with pytest.raises(StrayWriteError, match="outside y"):
        case.check(lambda inputs, outputs: (copy_all_but(0)(inputs, outputs), beside(bits(outputs[0]), 64).zero_()))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint64", "float4_e2m1fn_x2"])
@pytest.mark.parametrize("byte", [0xA5, 0x5A])
def test_an_unwritten_element_is_found_where_its_fill_is_the_right_value(device, dtype, byte):
    def inputs(key, generator):
        filled = torch.full((64 * DTYPES[dtype].item_bytes,), byte, dtype=torch.uint8, device=generator.device)
        return (filled.view(getattr(torch, dtype)),)

    case = Case(*declare(Reference(lambda x: x, inputs, varies=True), dtype), torch.device(device))
    assert case.check(copy_all_but(0)) == 0
    with pytest.raises(WrongResultError, match=r"left 1 of 64 elements of y unwritten|of y are wrong"):
        case.check(copy_all_but(1))


def test_a_maximum_with_what_the_output_held_is_found(device):
    with pytest.raises(WrongResultError, match="depends on what its outputs held before the call"):
        doubling(device).check(lambda inputs, outputs: torch.fmax(outputs[0], 2 * inputs[0], out=outputs[0]))


def test_a_written_input_of_integers_starts_as_the_reference_found_it(device):
    def count(x):
        x += 1

    case = Case(*declare(Reference(count, any_values), "int32", outputs=(), mutates=("x",)), torch.device(device))
    assert case.check(lambda inputs, outputs: count(*inputs)) == 0
    with pytest.raises(WrongResultError, match="64 of 64 elements of x"):
        case.check(lambda inputs, outputs: None)


def test_a_check_replaces_the_standard_one_and_sees_the_whole_call(device):
    def sort(x, *, sign):
        return torch.sort(x * sign, stable=True)

    def with_ties(key, generator):
        return (floats(key, generator)[0].round(),)

    def picks_the_values(got, want, call):
        assert (call.key.size("n"), got.dtype, want.dtype) == (64, torch.int32, torch.int64)
        return within()(call.inputs["x"][got] * call.settings["sign"], call.got["values"])

    def kernel(inputs, outputs):
        values, ids = torch.sort(-inputs[0].flip(0), stable=True)
        outputs[0].copy_(values)
        outputs[1].copy_(63 - ids)

    def case(**checks):
        reference = Reference(sort, with_ties, checks=checks)
        op, key = declare(reference, outputs=("values", "ids"), dtypes={"ids": "int32"}, scalars={"sign": -1.0})
        return Case(op, key, torch.device(device))

    with pytest.raises(WrongResultError, match="of ids are wrong"):
        case().check(kernel)
    assert case(ids=picks_the_values).check(kernel) == 0
    with pytest.raises(WrongResultError, match=r"^ids fails its check: \d+ of 64 elements are wrong"):
        case(ids=picks_the_values).check(lambda inputs, outputs: (kernel(inputs, outputs), outputs[1].zero_()))
    with pytest.raises(WrongResultError, match="of values are wrong"):
        case(ids=picks_the_values).check(lambda inputs, outputs: (kernel(inputs, outputs), outputs[0].zero_()))


@pytest.mark.parametrize(
    ("share", "error", "text"),
    [
        (1.5, WrongResultError, "1.5 times the tolerance"),
        (torch.inf, WrongResultError, "inf times the tolerance"),
        (torch.nan, WrongResultError, "the error is NaN"),
        (torch.tensor(torch.nan), WrongResultError, "the error is NaN"),
        (None, BuildError, "returned None"),
        (False, BuildError, "returned False"),
        (torch.tensor(False), BuildError, "returned False"),
        (-0.1, BuildError, "returned -0.1"),
        ("0", BuildError, "returned a str"),
        (torch.zeros(2), BuildError, "returned a Tensor"),
    ],
    ids=str,
)
def test_only_a_number_from_0_to_1_passes_a_check(share, error, text):
    with pytest.raises(error, match=text):
        doubling("cpu", checks={"y": lambda got, want, call: share}).check(double)


def test_a_checks_share_is_the_error_and_its_exception_is_the_reason():
    assert doubling("cpu", checks={"y": lambda *_: torch.tensor(0.25)}).check(double) == 0.25
    with pytest.raises(WrongResultError, match=r"y fails its check: .*test_case.py:\d+: IndexError"):
        doubling("cpu", checks={"y": lambda got, want, call: got[64]}).check(double)
    with pytest.raises(BuildError, match="changed a tensor in place"):
        doubling("cpu", checks={"y": lambda got, want, call: want.sub_(got).abs().max()}).check(double)


def test_a_check_that_passes_anything_does_not_excuse_an_unwritten_element():
    with pytest.raises(WrongResultError, match="left 64 of 64 elements of y unwritten"):
        doubling("cpu", checks={"y": lambda *_: 0}, varies=True).check(lambda inputs, outputs: None)


def test_a_result_that_varies_is_checked_in_every_run_and_the_others_keep_their_bits(device):
    def check(varies, noisy, noise=lambda run: run % 3 * 1e-6):
        runs = itertools.count(1)

        def kernel(inputs, outputs):
            for output in outputs:
                output.copy_(inputs[0])
            outputs[noisy].add_(noise(next(runs)))

        op, key = declare(Reference(lambda x: (x, x), floats, varies=varies), outputs=("y", "z"))
        return Case(op, key, torch.device(device)).check(kernel, 40)

    assert 0 < check(("y",), 0) <= 1
    assert 0 < check(True, 1) <= 1
    with pytest.raises(WrongResultError, match=r"varies between runs: run 2 differs .* of z"):
        check(("y",), 1)
    with pytest.raises(WrongResultError, match="varies between runs: in run 33, 64 of 64 elements of y are wrong"):
        check(True, 0, lambda run: float(run == 33))


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"checks": {"x": within()}}, "`checks` names 'x', and the op's outputs and written inputs are: y"),
        ({"checks": {"y": 1e-3}}, "`checks` must map names to functions"),
        ({"varies": ("z",)}, "`varies` names 'z'"),
        ({"varies": "y"}, "`varies` must be True, False or a tuple of names"),
        ({"scalars": lambda key: [{"window": 1}]}, "`scalars` names 'window', and the op's scalars are: none"),
    ],
)
def test_a_mistake_in_a_reference_is_named(fields, text):
    with pytest.raises(BuildError, match=text):
        doubling("cpu", **fields)


def windowed(scalars):
    reference = Reference(lambda x, window, *, gain: (x + window) * gain, floats, scalars=scalars)
    return declare(reference, scalars={"window": Scalar("int8"), "gain": 1.0})


def test_the_reference_is_computed_at_each_set_of_scalars():
    op, key = windowed(lambda key: [{"window": 0}, {"window": -1, "gain": 2}])
    first, second = scalars_to_check(op, key)
    assert (first, second, type(second["gain"])) == ({"window": 0}, {"window": -1, "gain": 2.0}, float)
    assert Case(op, key, torch.device("cpu")).check(copy_all_but(0)) == 0
    case = Case(op, key, torch.device("cpu"), second)
    assert str(case) == "float32 n=64 with window=-1, gain=2.0"
    assert case.check(lambda inputs, outputs: outputs[0].copy_(2 * inputs[0] - 2)) <= 1


@pytest.mark.parametrize(
    ("scalars", "text"),
    [
        (None, r'no default for window, so its Reference must say .* scalars=lambda key: \[{"window": \.\.\.}\]'),
        (lambda key: [], "one or more mappings"),
        (lambda key: {"window": 0}, "one or more mappings"),
        (lambda key: [{"gain": 1.0}], "no value for window"),
        (lambda key: [{"window": 128}], "window=128, which is not a finite value of int8"),
        (lambda key: [{"window": True}], "window=True"),
    ],
)
def test_bad_scalars_are_named(scalars, text):
    with pytest.raises(BuildError, match=text):
        scalars_to_check(*windowed(scalars))


def through_workspace(case, step, dtype=torch.float32):
    """A kernel in which `step` takes the workspace and 2x, and returns the result."""
    return lambda inputs, outputs: outputs[0].copy_(step(case.workspace(256).view(dtype), 2 * inputs[0]))


@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize(
    ("step", "dtype", "poison"),
    [
        (lambda space, y: space.add_(y), torch.float32, "FF"),
        (lambda space, y: (space.clone(), space.copy_(y))[0], torch.float32, "00"),
        (lambda space, y: y * (space.add_(1) == 1), torch.int32, "FF"),
        (lambda space, y: y * (torch.fmax(space, y.abs()) == y.abs()), torch.float32, "7B"),
        (lambda space, y: y * (space.clamp(max=-5) == -5), torch.int32, "FB"),
        (lambda space, y: y + beside(space, 64), torch.float32, "FF"),
    ],
    ids=["a sum", "an earlier call's", "a counter", "a maximum", "a minimum", "past its end"],
)
def test_reading_workspace_that_was_not_written_is_found(device, step, dtype, poison, varies):
    case = doubling(device, varies=varies)
    with pytest.raises(WrongResultError, match=rf"^it reads workspace that it has not written.* 0x{poison} in every"):
        case.check(through_workspace(case, step, dtype))
    assert case.check(through_workspace(case, torch.Tensor.copy_)) == 0


def test_the_workspace_is_not_blamed_for_other_faults(device):
    case, runs = doubling(device), itertools.count(1)
    with pytest.raises(WrongResultError, match=r"^64 of 64 elements of y are wrong"):
        case.check(through_workspace(case, lambda space, y: space.copy_(y + 1)))
    with pytest.raises(WrongResultError, match=r"^it varies between runs"):
        case.check(through_workspace(case, lambda space, y: space.copy_(y + (next(runs) == 2))))


@pytest.mark.parametrize("offset", [-1, 64])
@pytest.mark.parametrize("value", [0, -1])
def test_a_write_outside_the_workspace_is_found(device, offset, value):
    case = doubling(device)
    with pytest.raises(StrayWriteError, match="wrote 4 bytes outside its workspace"):
        case.check(through_workspace(case, lambda space, y: (beside(space, offset).fill_(value), y)[1], torch.int32))


def pooled(pool_size):
    def inputs(key, generator):
        return *floats(key, generator), normal((pool_size,), key.dtype, generator)

    def tensors(dtype, options):
        return {"x": Tensor(dtype, ("n",)), "pool": Tensor(dtype, ("slots",))}

    def store(x, pool):
        pool[:64] = x

    fields = {"mutates": ("pool",), "pools": ("pool",), "unkeyed_dims": {"slots": "n"}, "tensors": tensors}
    return declare(Reference(store, inputs), inputs=("x", "pool"), outputs=(), **fields)


def test_all_of_a_pool_is_checked(device):
    case = Case(*pooled(1000), torch.device(device))
    assert case.check(lambda inputs, outputs: inputs[1][:64].copy_(inputs[0])) == 0
    with pytest.raises(WrongResultError, match=r"pool\[999\] is 0"):
        case.check(lambda inputs, outputs: (inputs[1][:64].copy_(inputs[0]), inputs[1][999:].zero_()))


def test_a_pool_that_no_key_shows_counts_against_the_memory(monkeypatch):
    op, key = pooled(100_000)
    monkeypatch.setattr("kernelforge.tuner.expected.usable_bytes", lambda: 100 * memory_needed(op, key))
    with pytest.raises(torch.OutOfMemoryError):
        Case(op, key, torch.device("cpu"))


@pytest.mark.gpu
def test_large_pools_are_timed_on_as_many_sets_as_fit():
    device = torch.device("cuda")
    memory = torch.cuda.get_device_properties(device).total_memory
    workload = find_workload(*pooled(memory // 4 // 20), device)
    stopwatch, used = Stopwatch(device, workload.bytes_moved), []
    sets = stopwatch.input_sets(workload)
    assert stopwatch.sampler(lambda index: (used.append(index), sets[index][0].neg_()))() > 0
    # After one call to warm up, the graph has each set once.
    assert (len(sets), used) == (3, [0, 0, 1, 2])
