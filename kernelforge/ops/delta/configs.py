"""The configs of the delta rule's kernel and of the convolution's."""

import math

from kernelforge.ops.hardware import VECTOR_BYTES, WARP
from kernelforge.plugin import Config, Key, Target
from kernelforge.signature import ITEM_BYTES

_PORTABLE = Config.of("portable")
#: Up to this many vectors of state, a call takes as long as one thread does, and memory is not the limit.
_FEW_VECTORS = 2**17
#: The same, in the channels of all of a convolution's rows.
_FEW_CHANNELS = 2**17
#: The elements of q, and of k, that a thread holds where a warp is enough for a row.
_KEYS_A_THREAD = 8


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _state_lanes(key: Key) -> int:
    return math.gcd(VECTOR_BYTES // ITEM_BYTES[dict(key.options).get("state_dtype", key.dtype)], key.size("dim_k"))


def _rows(strategy: str, key: Key, lanes: int, held: int, threads: int, **timing: int) -> Config:
    """Fit a wanted tile to the head. A team of threads shares a row, and each thread holds about `held` vectors."""
    vectors, dim_v = key.size("dim_k") // lanes, _power_of_two(key.size("dim_v"))
    # A wider team spends more on shuffles, and a narrower one needs more registers for q and k.
    team = min(_power_of_two(math.ceil(vectors / min(held, _KEYS_A_THREAD // lanes))), WARP)
    turns = math.ceil(vectors / team)
    steps = min(_power_of_two(max(held // turns, 1)), team, dim_v)
    threads = max(WARP, min(threads, team * dim_v // steps))
    # Up to four vectors fit the 64 registers at which a multiprocessor holds 1,024 threads.
    resident = min(1024 // threads, 8) if steps * turns <= 4 and turns * lanes <= _KEYS_A_THREAD else 1
    tile = {"lanes": lanes, "team": team, "steps": steps, "threads": threads, "resident": resident}
    return Config.of(strategy, **tile | {"early": 1, "eager": 0, "ahead": 0} | timing)


def _streaming(key: Key, held: int, threads: int, **timing: int) -> Config:
    return _rows("streaming", key, _state_lanes(key), held, threads, **timing)


def _rule_defaults(key: Key) -> tuple[Config, Config]:
    """For few heads in flight, and for many."""
    return _streaming(key, 2, 256, eager=1), _streaming(key, 4, 256)


def rule_candidates(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return [_PORTABLE]
    others = [
        _streaming(family, 1, 256, eager=1),
        _streaming(family, 2, 256),
        _streaming(family, 2, 512, ahead=1),
        _streaming(family, 4, 128, eager=1),
        _streaming(family, 4, 256, eager=1, early=2),
        _streaming(family, 4, 256, ahead=1),
        _streaming(family, 4, 512),
        _streaming(family, 8, 128),
        _streaming(family, 8, 256, eager=1),
    ]
    return sorted({*_rule_defaults(family), *others})


def rule_default(key: Key, target: Target) -> Config:
    if not target.is_cuda:
        return _PORTABLE
    for_few, for_many = _rule_defaults(key)
    vectors = math.prod(key.size(name) for name in ("batch", "v_heads", "dim_v", "dim_k")) // _state_lanes(key)
    return for_few if vectors <= _FEW_VECTORS else for_many


def rule_for_views(family: Key, target: Target) -> list[Config]:
    return [_rows("strided", family, 1, 4, 256)] if target.is_cuda else []


def _runs(key: Key) -> tuple[int, ...]:
    """The lengths of the runs of neighbouring channels in a convolution's inputs."""
    return (key.size("channels"),) if key.op == "causal_conv1d_update" else (key.size("dim_k"), key.size("dim_v"))


def channels_of(key: Key) -> int:
    if key.op == "causal_conv1d_update":
        return key.size("channels")
    return key.size("k_heads") * (2 * key.size("dim_k") + key.size("group") * key.size("dim_v"))


def _vectors(key: Key, vector_bytes: int) -> Config:
    return Config.of("vectors", lanes=math.gcd(vector_bytes // ITEM_BYTES[key.dtype], *_runs(key)), threads=128)


def conv_candidates(family: Key, target: Target) -> list[Config]:
    # Narrow vectors spread few rows over more threads.
    return sorted({_vectors(family, size) for size in (4, 8, VECTOR_BYTES)}) if target.is_cuda else [_PORTABLE]


def conv_default(key: Key, target: Target) -> Config:
    if not target.is_cuda:
        return _PORTABLE
    return _vectors(key, 4 if key.size("batch") * channels_of(key) <= _FEW_CHANNELS else 8)


def conv_for_views(family: Key, target: Target) -> list[Config]:
    return [Config.of("strided", lanes=1, threads=128)] if target.is_cuda else []
