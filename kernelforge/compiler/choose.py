"""Which config serves a key: the winner of the most fitting tuning record, or the op's default."""

import bisect
import functools
from collections.abc import Iterator, Sequence

from kernelforge import shipped
from kernelforge.compiler.objects import kernel_source
from kernelforge.keys import Config, Key
from kernelforge.ops.declaration import Op
from kernelforge.store.cache import Cache
from kernelforge.store.release import Choice
from kernelforge.store.tuning import Record, read_records, slug
from kernelforge.targets import Target


@functools.lru_cache(maxsize=4096)
def candidates(op: Op, family: Key, target: Target, strategies: tuple[str, ...] = ()) -> tuple[Config, ...]:
    """A family's configs within the named strategies. A target that has none of those keeps all of its own."""
    configs = tuple(op.configs(family, target))
    return tuple(config for config in configs if config.strategy in strategies) or configs


def names_model(wanted: str, gpu: str) -> bool:
    """Whether a name given by a user, such as H100, stands for a GPU model."""
    return f"-{slug(wanted)}-" in f"-{slug(gpu)}-"


class Chooser:
    """Configs for one op and target. `models` names the GPU models whose records come first, in that order."""

    def __init__(self, cache: Cache, op: Op, target: Target, models: Sequence[str]) -> None:
        self._op, self._target, self.source = op, target, kernel_source(op)
        own, given = (read_records(root, op.name) for root in (cache.tuning, shipped.TUNING))
        self.own = {(record.gpu, record.key): record for record in own if record.target == target.name}
        records = {(record.gpu, record.key): record for record in given if record.target == target.name} | self.own
        own_models = {gpu for gpu, _ in self.own}

        def rank(gpu: str) -> tuple[object, ...]:
            named = [(slug(model) != slug(gpu), not names_model(model, gpu)) for model in models]
            return named, gpu not in own_models, gpu

        self.models = sorted({gpu for gpu, _ in records}, key=rank)
        self._axis = op.signature.first_ranged
        self._lines: dict[tuple[str, Key], list[Record]] = {}
        for record in sorted(records.values(), key=lambda record: record.key):
            self._lines.setdefault((record.gpu, self._line(record.key)), []).append(record)

    def choose(self, key: Key, strategies: tuple[str, ...]) -> Choice:
        allowed = candidates(self._op, self._op.signature.family(key), self._target, strategies)
        default = self._op.default(key, self._target)
        default = default if default in allowed else allowed[0]
        for record in self._records(key):
            # A record of only the slow strategies must not displace the default.
            if default.strategy in record.strategies:
                for timing in record.timings:
                    if timing.config in allowed:
                        return Choice(timing.config, record.gpu, record.source != self.source)
        return Choice(default)

    def _line(self, key: Key) -> Key:
        """A key without its first ranged dimension. Along that one, a record also serves the sizes below it."""
        return key._replace(dims=tuple(item for item in key.dims if item[0] != self._axis))

    def _records(self, key: Key) -> Iterator[Record]:
        for gpu in self.models:
            line = self._lines.get((gpu, self._line(key)), [])
            yield from line[bisect.bisect_left(line, key, key=lambda record: record.key) :]
