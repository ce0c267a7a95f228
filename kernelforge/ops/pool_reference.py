"""What the references share of ops whose rows each own a slot of a pool: the padding, and inputs to check and time."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from kernelforge.frontend.loader import known_ops
from kernelforge.plugin import Key
from kernelforge.plugin.reference import Inputs, Workload


def step_in_pool(step: Callable[[Tensor], tuple[Tensor, ...]], pool: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
    """Update the states pool[slots] by `step`, which gives its outputs and then the new states. Returns the outputs.

    A slot outside the pool is padding: it touches no state, and its row of each output is zero.
    """
    if not len(pool) or not len(slots):
        return tuple(map(torch.zeros_like, step(pool.new_zeros(len(slots), *pool.shape[1:]))[:-1]))
    inside = slots.long().clamp(0, len(pool) - 1)
    live, state = inside == slots, pool[inside]
    *outputs, new_state = step(state)

    def where_live(tensor: Tensor, other: Tensor | float) -> Tensor:
        return tensor.where(live.view(-1, *[1] * (tensor.dim() - 1)), other)

    # Selecting the live rows would make the host wait. Instead, padding repeats the write of one live row, if any.
    rows = torch.arange(len(slots), device=slots.device).where(live, live.byte().argmax())
    pool[inside[rows]] = where_live(new_state, state)[rows]
    return tuple(where_live(output, 0) for output in outputs)


def pool_size_at(key: Key) -> int:
    """With two slots to spare."""
    return key.size("batch") + 2


def shuffled_slots(key: Key, generator: torch.Generator, *, padded: bool) -> Tensor:
    """Slots in no order. Servers pad at the end of a batch."""
    dtype = getattr(torch, dict(key.options).get("slot_dtype", "int32"))
    order = torch.randperm(pool_size_at(key), generator=generator, device=generator.device, dtype=dtype)
    slots = order[: key.size("batch")]
    if padded and len(slots) > 1:
        slots[-1] = -1
    return slots


def unpadded(inputs: Callable[..., Inputs]) -> dict[str, Callable[[Key, torch.Generator], Workload]]:
    """The workloads of an op whose `inputs` take `padded`. Padding would move fewer bytes than a key says."""

    def workload(key: Key, generator: torch.Generator) -> Workload:
        sets = (inputs(key, generator, padded=False) for _ in itertools.count())
        return Workload(known_ops()[key.op].bytes_moved(key), sets)

    return {"unpadded": workload}
