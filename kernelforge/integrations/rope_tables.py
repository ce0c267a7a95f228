"""Tables of cosines and sines for rotary position embeddings, with the scalings of Hugging Face configs."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kernelforge.errors import ArgumentError, quote, unknown_name

if TYPE_CHECKING:
    import torch

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_LENGTH = "max_position_embeddings"
# Rows are made this many angles at a time, so that a long table needs little more memory than its own.
_PIECE = 1 << 22


def _positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentError(f"rope_table: {name} must be a number, not {type(value).__name__}")
    if not 0 < float(value) < math.inf:
        raise ArgumentError(f"rope_table: {name} must be positive and finite, not {value}")
    return float(value)


class _Scaling:
    """A `rope_scaling` dict, for a table of some size. As in a config, None stands for a missing value."""

    def __init__(self, given: Mapping[str, Any], positions: int, rotary_dim: int, base: object) -> None:
        self.given = {name: value for name, value in given.items() if value is not None}
        self.kind = self.given.get("rope_type", self.given.get("type"))
        self.positions, self.pairs = positions, rotary_dim // 2
        self.base = self.number("rope_theta") if "rope_theta" in self.given else _positive("base", base)
        self.frequencies = [self.base ** (-pair / self.pairs) for pair in range(self.pairs)]

    def value(self, name: str, instead_of: str = "") -> Any:
        if name not in self.given:
            alternative = f', or "{instead_of}"' if instead_of else ""
            raise ArgumentError(f'rope_table: {self.kind} scaling needs the key "{name}"{alternative}')
        return self.given[name]

    def number(self, name: str, default: float | None = None) -> float:
        if default is not None and name not in self.given:
            return default
        return _positive(f"the scaling's {name}", self.value(name))

    @property
    def original_length(self) -> float:
        # A config that gives only the one length means that it is the original.
        return self.number(
            _LENGTH if _LENGTH in self.given and _ORIGINAL_LENGTH not in self.given else _ORIGINAL_LENGTH
        )

    @property
    def factor(self) -> float:
        if "factor" in self.given:
            return self.number("factor")
        for name in (_LENGTH, _ORIGINAL_LENGTH):
            self.value(name, instead_of="factor")
        return self.number(_LENGTH) / self.number(_ORIGINAL_LENGTH)

    def slowed(self, shares: Sequence[float]) -> list[float]:
        """Each frequency, taken that share of the way, at most all of it, to its quotient by the factor."""
        factor, clamped = self.factor, (min(max(share, 0), 1) for share in shares)
        return [each * (1 - share + share / factor) for each, share in zip(self.frequencies, clamped, strict=True)]


#: Each pair's radians a position, and the attention factor, which multiplies the whole table.
_Scaled = tuple[list[float], float]


def _llama3(scaling: _Scaling) -> _Scaled:
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    if high < low:
        raise ArgumentError(f"rope_table: the scaling's high_freq_factor, {high}, is below its low_freq_factor, {low}")
    turns = [scaling.original_length * frequency / math.tau for frequency in scaling.frequencies]
    return scaling.slowed([(high - each) / (high - low) if high > low else float(each < low) for each in turns]), 1.0


def _yarn(scaling: _Scaling) -> _Scaled:
    if scaling.base == 1:
        raise ArgumentError("rope_table: yarn scaling needs a base other than 1")

    def pair_that_turns(name: str, default: float) -> float:
        """The pair that makes that many turns within the original length."""
        turns = scaling.number(name) if scaling.given.get(name) else default
        return scaling.pairs * math.log(scaling.original_length / (math.tau * turns), scaling.base)

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if scaling.given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * scaling.pairs - 1)
    frequencies = scaling.slowed([(pair - first) / (last - first or 0.001) for pair in range(scaling.pairs)])

    growth = 0.1 * math.log(max(scaling.factor, 1))
    attention = 1 + growth
    if scaling.given.get("mscale") and scaling.given.get("mscale_all_dim"):
        attention = (1 + growth * scaling.number("mscale")) / (1 + growth * scaling.number("mscale_all_dim"))
    return frequencies, scaling.number("attention_factor", attention)


def _longrope(scaling: _Scaling) -> _Scaled:
    name = "long_factor" if scaling.positions > scaling.original_length else "short_factor"
    divisors = scaling.value(name)
    if not isinstance(divisors, list | tuple) or len(divisors) != scaling.pairs:
        raise ArgumentError(
            f"rope_table: the scaling's {name} must be a list of rotary_dim / 2 = {scaling.pairs} numbers"
        )
    pairs = zip(scaling.frequencies, divisors, strict=True)
    frequencies = [frequency / _positive(f"each {name}", divisor) for frequency, divisor in pairs]
    if "attention_factor" in scaling.given:
        return frequencies, scaling.number("attention_factor")
    if scaling.original_length <= 1:
        raise ArgumentError(f"rope_table: the scaling's {_ORIGINAL_LENGTH} must be more than 1")
    return frequencies, math.sqrt(1 + math.log(max(scaling.factor, 1), scaling.original_length))


_SCALINGS: dict[str, Callable[[_Scaling], _Scaled]] = {
    "default": lambda scaling: (scaling.frequencies, 1.0),
    "linear": lambda scaling: (scaling.slowed([1] * scaling.pairs), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def _scaled(given: object, positions: int, rotary_dim: int, base: object) -> _Scaled:
    if not isinstance(given, Mapping):
        raise ArgumentError(f"rope_table: scaling must be a dict or None, not {type(given).__name__}")
    scaling = _Scaling(given, positions, rotary_dim, base)
    # Without a type, any other key would be a scaling that is silently left out.
    if scaling.kind is None and (others := scaling.given.keys() - {"rope_theta", "partial_rotary_factor", _LENGTH}):
        raise ArgumentError(f'rope_table: scaling has {quote(min(map(str, others)))}, so it needs the key "rope_type"')
    if (kind := "default" if scaling.kind is None else str(scaling.kind)) not in _SCALINGS:
        raise ArgumentError(unknown_name("rope_table", "scaling type", kind, _SCALINGS))
    return _SCALINGS[kind](scaling)


def rope_table(
    positions: int,
    rotary_dim: int,
    base: float = 10000.0,
    scaling: Mapping[str, Any] | None = None,
    dtype: "torch.dtype | None" = None,
    device: "torch.device | str | int | None" = None,
) -> "torch.Tensor":
    """A [positions, rotary_dim] table of cosines and then sines, from float64 angles. By default it is float32.

    `scaling` is the `rope_scaling` of a Hugging Face config: default, linear, llama3, yarn or longrope. A `rope_theta`
    in it wins over `base`.
    """
    import torch

    for name, size in (("positions", positions), ("rotary_dim", rotary_dim)):
        if isinstance(size, bool) or not isinstance(size, numbers.Integral):
            raise ArgumentError(f"rope_table: {name} must be an integer, not {type(size).__name__}")
    if positions < 0:
        raise ArgumentError(f"rope_table: positions must be at least 0, not {positions}")
    if rotary_dim < 2 or rotary_dim % 2:
        raise ArgumentError(f"rope_table: rotary_dim must be even and at least 2, not {rotary_dim}")
    dtype = torch.float32 if dtype is None else dtype
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ArgumentError(f"rope_table: dtype must be a floating-point torch.dtype, not {dtype!r}")
    try:
        device = None if device is None else torch.device(device)
    except (RuntimeError, TypeError):
        raise ArgumentError(f"rope_table: {device!r} is not a device") from None
    radians, attention = _scaled({} if scaling is None else scaling, positions, rotary_dim, base)

    table = torch.empty(positions, rotary_dim, dtype=dtype, device=device)
    frequencies = table.new_tensor(radians, dtype=torch.float64)
    step = max(_PIECE // rotary_dim, 1)
    for first in range(0, positions, step):
        rows = table[first : first + step]
        angles = torch.arange(first, first + len(rows), dtype=torch.float64, device=table.device)[:, None] * frequencies
        rows.copy_(torch.cat([angles.cos(), angles.sin()], 1) * attention)
    return table
