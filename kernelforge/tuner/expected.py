"""What an op's reference says of one call: its inputs and scalars, the right results, and how they are judged."""

import contextlib
import math
import numbers
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch

from kernelforge.errors import BuildError, describe_error
from kernelforge.frontend.checks import Call, WrongResultError
from kernelforge.frontend.declaration import Op
from kernelforge.frontend.number_formats import PACKED_FP4
from kernelforge.frontend.reference import Inputs, Scalars, standard_slack
from kernelforge.keys import Key
from kernelforge.runtime.arguments import allocate, bind, dtype_name
from kernelforge.signature import Signature
from kernelforge.tuner.check import compare, in_float64, memory_of
from kernelforge.workers.limits import usable_bytes

Tensors = Mapping[str, torch.Tensor]


@contextlib.contextmanager
def _in_reference(op: Op, key: Key) -> Iterator[None]:
    try:
        yield
    except (BuildError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise BuildError(f"the reference of {op.name} fails at {key}: {describe_error(error, op.package)}") from None


def scalars_to_check(op: Op, key: Key) -> list[Scalars]:
    """The values that the reference names for the op's scalars. The first are also the ones to time."""
    required = [name for name, scalar in op.signature.typed_scalars.items() if scalar.is_required]
    choose = op.reference().scalars
    if choose is None and required:
        example = ", ".join(f'"{name}": ...' for name in required)
        raise BuildError(
            f"{op.name} has no default for {', '.join(required)}, so its Reference must say what to check at:"
            f" add scalars=lambda key: [{{{example}}}]"
        )
    if choose is None:
        return [{}]
    with _in_reference(op, key):
        chosen = choose(key)
        if not (isinstance(chosen, Sequence) and chosen and all(isinstance(each, Mapping) for each in chosen)):
            raise ValueError("its scalars must give a list of one or more mappings from a scalar's name to its value")
        return [_valid_scalars(op.signature, each) for each in chosen]


def timed_settings(op: Op, key: Key) -> dict[str, object]:
    """What the call that is timed passes beside its tensors."""
    return {**op.signature.settings(key), **scalars_to_check(op, key)[0]}


def _valid_scalars(signature: Signature, given: Scalars) -> Scalars:
    declared = signature.typed_scalars
    _check_names("scalars", given, "scalars", signature.scalars)
    valid = {}
    for name, scalar in declared.items():
        if (value := given.get(name)) is None:
            if scalar.is_required:
                raise ValueError(f"its scalars give no value for {name}, which has no default")
            continue
        if scalar.python_type is float and type(value) is int:
            value = float(value)
        if not scalar.takes(value):
            raise ValueError(f"its scalars give {name}={value!r}, which is not a finite value of {scalar.dtype}")
        valid[name] = value
    return valid


def _check_names(field: str, names: Collection[str], kind: str, known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"`{field}` names {name!r}, and the op's {kind} are: {', '.join(known) or 'none'}")


def _varying(op: Op) -> tuple[str, ...]:
    varies, results = op.reference().varies, op.signature.results
    if isinstance(varies, bool):
        return results if varies else ()
    if isinstance(varies, str) or not isinstance(varies, Collection):
        raise ValueError(f"`varies` must be True, False or a tuple of names, not {varies!r}")
    _check_names("varies", varies, "outputs and written inputs", results)
    return tuple(varies)


def _check_checks(op: Op) -> None:
    checks = op.reference().checks
    if not (isinstance(checks, Mapping) and all(map(callable, checks.values()))):
        raise ValueError("`checks` must map names to functions of (got, want, call)")
    _check_names("checks", checks, "outputs and written inputs", op.signature.results)


def _inputs_at(op: Op, key: Key, device: torch.device, settings: Mapping[str, object]) -> Inputs:
    inputs = op.reference().inputs(key, torch.Generator(device).manual_seed(0))
    if not (
        isinstance(inputs, tuple | list)
        and len(inputs) == len(op.inputs)
        and all(isinstance(each, torch.Tensor) for each in inputs)
    ):
        raise ValueError(f"its inputs must be a tuple of the tensors {', '.join(op.inputs)}")
    found = bind(op.signature, {**dict(zip(op.inputs, inputs, strict=True)), **settings})
    if key not in found or inputs[0].device.type != device.type:
        raise ValueError(f"its inputs are for {found[0]} on {inputs[0].device}, and {device.type} is wanted")
    return tuple(inputs)


def _check_pools_fit(op: Op, tensors: Tensors) -> None:
    """Only now is a pool's size known. Linux grants more memory than it has, and kills the process that uses it."""
    held = [tensors[name] for name in op.signature.inputs + op.signature.results]
    if held[0].is_cpu and memory_of((dtype_name(each), each.numel()) for each in held) > usable_bytes():
        raise torch.OutOfMemoryError


def _check_wanted(results: Tensors, wanted: Inputs) -> None:
    for (name, result), want in zip(results.items(), wanted, strict=False):
        if (result.dtype == PACKED_FP4) != (want.dtype == PACKED_FP4):
            raise ValueError(
                f"it gives {name} as {dtype_name(want)}, and that is {dtype_name(result)};"
                " pack_fp4 and unpack_fp4 convert them"
            )
    shapes = [list(each.shape) for each in results.values()]
    if (found := [list(each.shape) for each in wanted]) != shapes:
        raise ValueError(f"its results have the shapes {found}, and {', '.join(results)} have {shapes}")


def prepare(op: Op, key: Key, device: torch.device, scalars: Scalars) -> tuple[Tensors, "Expected"]:
    """A call's inputs and its empty outputs, by name, and what its results must be."""
    signature = op.signature
    settings = {**signature.settings(key), **scalars}
    with _in_reference(op, key):
        _check_checks(op)
        inputs = _inputs_at(op, key, device, settings)
        tensors = dict(zip(signature.tensors, (*inputs, *allocate(signature, key, inputs)), strict=True))
        if signature.pools:
            _check_pools_fit(op, tensors)
        wanted = in_float64(op, inputs, **settings)
        _check_wanted({name: tensors[name] for name in signature.results}, wanted)
        return tensors, Expected(op, key, settings, dict(zip(signature.results, wanted, strict=True)))


class Expected:
    def __init__(self, op: Op, key: Key, settings: Mapping[str, object], wanted: Tensors) -> None:
        self._op, self._key, self._wanted = op, key, wanted
        self._settings = {**dict.fromkeys(op.signature.scalars), **settings}
        reference = op.reference()
        self._checks = reference.checks
        self._slack = None if reference.slack is standard_slack else reference.slack(key)
        #: The results that need not have the same bits in every run.
        self.varying = _varying(op)

    def judge(self, inputs: Tensors, got: Tensors) -> float:
        """The largest error of a call's results, as a share of its tolerance. Raises WrongResultError above 1."""
        # The standard checks come first, so that the reference's own can count on the results that those pass.
        standard = [name for name in got if name not in self._checks]
        errors = [compare(name, got[name], self._wanted[name], self._slack) for name in standard]
        call = Call(self._key, dict(inputs), dict(self._settings), dict(got), dict(self._wanted))
        return max(errors + [self._own_check(name, call) for name in self._checks])

    def _own_check(self, name: str, call: Call) -> float:
        tensors = [*call.inputs.values(), *call.got.values(), *call.want.values()]
        versions = [tensor._version for tensor in tensors]
        try:
            share: object = self._checks[name](call.got[name], call.want[name], call)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except WrongResultError as wrong:
            raise WrongResultError(f"{name} fails its check: {wrong}") from None
        except Exception as error:
            # Wrong results can break a check, as an index out of range does, and must lose only their config.
            raise WrongResultError(f"{name} fails its check: {describe_error(error, self._op.package)}") from None
        finally:
            if versions != [tensor._version for tensor in tensors]:
                raise BuildError(f"{self._op.name}'s check of {name} changed a tensor in place; it must work on copies")

        if isinstance(share, torch.Tensor) and share.numel() == 1:
            share = share.item()
        if isinstance(share, bool) or not isinstance(share, numbers.Real) or share < 0:
            shown = repr(share) if isinstance(share, numbers.Real | None) else f"a {type(share).__name__}"
            raise BuildError(
                f"{self._op.name}'s check of {name} returned {shown} at {self._key}; it must return one number of at"
                " least 0, the error as a share of its tolerance, or raise WrongResultError"
            )
        if math.isnan(share):
            raise WrongResultError(f"{name} fails its check: the error is NaN")
        if float(share) > 1:
            raise WrongResultError(f"{name} fails its check: the error is {float(share):.3g} times the tolerance")
        return float(share)
