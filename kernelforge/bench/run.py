"""A benchmark: each tuning point of some specs, with every rival timed in the same rounds."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kernelforge.bench.ceilings import Ceilings, measure_ceilings, multiplies_in_fp8
from kernelforge.bench.host import HostTime, measure_host
from kernelforge.bench.material import Points, Subject, gather
from kernelforge.compiler.build import Builder
from kernelforge.errors import BuildError
from kernelforge.frontend.checks import WrongResultError
from kernelforge.frontend.declaration import Kernel, Op, TracedOp
from kernelforge.frontend.reference import Peer, Scalars
from kernelforge.keys import Key
from kernelforge.ops.hardware import FP8_CAPABILITY
from kernelforge.runtime.arguments import allocate
from kernelforge.runtime.kernels import Kernels
from kernelforge.spec import Spec, ops_of
from kernelforge.store.release import Choice, Release
from kernelforge.tuner.case import Case
from kernelforge.tuner.device import Device
from kernelforge.tuner.expected import scalars_to_check, timed_settings
from kernelforge.tuner.pinned import Trials
from kernelforge.tuner.race import Sample
from kernelforge.tuner.timing import Stopwatch, find_workload, workload_name

_ROUNDS = 21
Function = Callable[..., Any]


class Row(NamedTuple):
    """One key. Times are microseconds a call."""

    key: Key
    choice: Choice
    flops: int
    bytes_moved: int
    microseconds: float
    #: None on targets that have no PDL.
    without_pdl: float | None
    #: Each strategy's best config. Empty where the target has only one.
    strategies: dict[str, float]
    #: The torch reference where it can be timed, and each peer that ran.
    peers: dict[str, float]


class Results(NamedTuple):
    device: Device
    ceilings: Ceilings
    rows: list[Row]
    host: list[HostTime]
    #: For each op, the peers that did not run, and why.
    absent: dict[str, dict[str, str]]
    #: For each op that has several, the one that was timed.
    workloads: dict[str, str]


def benchmark(
    builder: Builder,
    specs: Sequence[Spec],
    device: Device,
    points: Points,
    workload: str | None = None,
) -> Results:
    """This compiles what it needs where it can, but publishes nothing."""
    named = ops_of(specs)
    ops = [named[name] for name in sorted({key.op for key in points})]
    libraries, binaries, subjects = gather(builder, specs, device.target, points)
    release = Release("unpublished", libraries)
    pdl_settings = (False, True) if device.target.has_pdl else (True,)
    loaded = {pdl: Kernels(release, binaries, pdl=pdl) for pdl in pdl_settings}

    rows, host = [], []
    absent = {op.name: _absent_peers(op, device) for op in ops}
    workloads = {op.name: name for op in ops if (name := workload_name(op, workload))}
    for op in ops:
        keys = sorted(key for key in points if key.op == op.name)
        served = {pdl: getattr(each, op.name) for pdl, each in loaded.items()}
        with builder.progress.task(f"measuring {op.name}", len(keys)) as advance:
            for key in keys:
                ours = {
                    ("served", "pdl" if pdl else "no pdl"): _at(op, key, function, is_served=True)
                    for pdl, function in served.items()
                }
                subject = subjects[key]
                ours |= {("strategy", name): _pinned(key, *each) for name, each in subject.strategies.items()}
                with device.measuring(op, key):
                    for scalars in scalars_to_check(op, key):
                        _check(op, key, scalars, subject, device)
                    rows.append(_measure(op, key, subject.choice, ours, device, workload, absent[op.name]))
                advance()
        host += measure_host(op, served[True], min(keys, key=op.bytes_moved), device.torch)
    in_fp8 = device.target.capability >= FP8_CAPABILITY and any(multiplies_in_fp8(named[key.op], key) for key in points)
    return Results(device, measure_ceilings(device.torch, in_fp8=in_fp8), rows, host, absent, workloads)


def _at(op: Op, key: Key, function: Function, *, is_served: bool = False) -> Function:
    """Turns a function of an op's arguments into one of its tensors alone."""
    arrange, settings = op.signature.arrange_for_user if is_served else op.signature.arrange, timed_settings(op, key)

    def call(*inputs: torch.Tensor) -> Any:
        arguments, keywords = arrange(inputs, settings)
        return function(*arguments, **keywords)

    return call


def _check(op: Op, key: Key, scalars: Scalars, subject: Subject, device: Device) -> None:
    case = Case(op, key, device.torch, scalars)
    # The served config is also the best of its strategy, and mostly runs from the same library.
    for trials, kernel in [subject.served, *(each for each in subject.strategies.values() if each != subject.served)]:
        try:
            case.check(trials.launcher(kernel, scalars=scalars, workspace=case.workspace))
        except WrongResultError as error:
            raise BuildError(f"{kernel.config} is wrong at {key.op} {case}, so nothing was timed: {error}") from None


def _pinned(key: Key, trials: Trials, kernel: Kernel) -> Function:
    launch = trials.launcher(kernel, scalars=scalars_to_check(trials.op, key)[0])

    def call(*inputs: torch.Tensor) -> list[torch.Tensor]:
        outputs = allocate(trials.op.signature, key, inputs)
        launch(inputs, outputs)
        return outputs

    return call


def _absent_peers(op: Op, device: Device) -> dict[str, str]:
    def reason(peer: Peer) -> str:
        if importlib.util.find_spec(peer.module) is None:
            return f"not installed (it needs {peer.module})"
        return "" if device.target.is_cuda else "runs only on a GPU"

    return {peer.name: why for peer in op.reference().peers if (why := reason(peer))}


def _measure(
    op: Op,
    key: Key,
    choice: Choice,
    ours: Mapping[tuple[str, str], Function],
    device: Device,
    wanted: str | None,
    absent: dict[str, str],
) -> Row:
    reference, workload = op.reference(), find_workload(op, key, device.torch, wanted)
    stopwatch = Stopwatch(device.torch, workload.bytes_moved)
    sets = stopwatch.input_sets(workload)

    def sampler(function: Function) -> Sample:
        return stopwatch.sampler(lambda index: function(*sets[index]))

    samples = {name: sampler(function) for name, function in ours.items()}
    is_torch = not isinstance(op, TracedOp) or op.checked_against
    if is_torch and not (reference.synchronises and device.target.is_cuda):
        samples["peer", "torch"] = sampler(_at(op, key, reference.compute))
    if len(absent) < len(reference.peers):
        # Dynamo keeps only a few specialisations of one function, and then stops compiling it.
        torch.compiler.reset()
    for peer in reference.peers:
        if peer.name not in absent and all(peer.takes(key, inputs) for inputs in sets):
            try:
                function = _at(op, key, peer.make())
                for inputs in sets:
                    function(*inputs)
                # A peer that runs may still be one that no graph can capture.
                samples["peer", peer.name] = sampler(function)
            except Exception as error:
                cause = str(error).strip().partition("\n")[0]
                absent[peer.name] = f"failed at {key}, and was left out from there on: {type(error).__name__}: {cause}"

    times = stopwatch.race(samples, _ROUNDS)
    samples.clear()
    if device.target.is_cuda:
        # The memory of a graph that is gone stays reserved until this.
        torch.cuda.empty_cache()
    strategies, peers = ({name: t for (of, name), t in times.items() if of == kind} for kind in ("strategy", "peer"))
    served, without_pdl = times["served", "pdl"], times.get(("served", "no pdl"))
    return Row(key, choice, op.flops(key), workload.bytes_moved, served, without_pdl, strategies, peers)
