"""Which config serves a key: the winner of the most fitting tuning record, or the op's default."""

import bisect
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelforge import shipped
from kernelforge.compiler.objects import kernel_source
from kernelforge.errors import BuildError, printable
from kernelforge.frontend.declaration import Op
from kernelforge.keys import Config, Key
from kernelforge.store.cache import Cache
from kernelforge.store.release import Choice
from kernelforge.store.tuning import Record, read_records, slug
from kernelforge.targets import Target


@functools.lru_cache(maxsize=4096)
def candidates(op: Op, family: Key, target: Target, strategies: tuple[str, ...] = ()) -> tuple[Config, ...]:
    """A family's configs within the named strategies. A target that has none of those keeps all of its own."""
    configs = tuple(dict.fromkeys(op.configs(family, target)))
    return tuple(config for config in configs if config.strategy in strategies) or configs


def names_model(wanted: str, gpu: str) -> bool:
    """Whether a name given by a user, such as H100, stands for a GPU model."""
    return f"-{slug(wanted)}-" in f"-{slug(gpu)}-"


def _records_of(op: Op, root: Path) -> list[Record]:
    """With their dimensions in the op's order. Those from before a plugin's dimensions changed are left out."""
    dims = [dim.name for dim in op.dims]
    return [ordered for record in read_records(root, op.name) if (ordered := record.in_order(dims))]


class Chooser:
    """Configs for one op and target. `models` names the GPU models whose records come first, in that order."""

    def __init__(self, cache: Cache, op: Op, target: Target, models: Sequence[str]) -> None:
        self._op, self._target, self.source = op, target, kernel_source(op)
        own, given = _records_of(op, cache.tuning), [] if op.plugin else _records_of(op, shipped.TUNING)
        self.own = {(record.gpu, record.key): record for record in own if record.target == target.name}
        records = {(record.gpu, record.key): record for record in given if record.target == target.name} | self.own
        self._has_rejections = any(record.rejected for record in records.values())
        own_models = {gpu for gpu, _ in self.own}

        def rank(gpu: str) -> tuple[object, ...]:
            named = [(slug(model) != slug(gpu), not names_model(model, gpu)) for model in models]
            return named, gpu not in own_models, gpu

        self.models = sorted({gpu for gpu, _ in records}, key=rank)
        self._axis = next((axis for axis, dim in enumerate(op.dims) if dim.ranged), len(op.dims))
        #: The records on each line, by GPU model, in order of preference.
        self._lines: dict[object, dict[str, list[Record]]] = {}
        for record in sorted(records.values(), key=lambda record: (self.models.index(record.gpu), record.key)):
            self._lines.setdefault(self._line(record.key), {}).setdefault(record.gpu, []).append(record)

    def choose(self, key: Key, strategies: tuple[str, ...]) -> Choice:
        return self.choose_all([key], strategies)[0]

    def choose_all(self, keys: Sequence[Key], strategies: tuple[str, ...]) -> list[Choice]:
        """The keys are of one family."""
        allowed = candidates(self._op, self._op.signature.family(keys[0]), self._target, strategies)
        choices = [self._choose(key, allowed) for key in keys]
        for key, choice in zip(keys, choices, strict=True) if self._has_rejections else ():
            self._check_not_rejected(key, choice)
        return choices

    def holder(self, key: Key) -> Config:
        """The config that a tuning run must beat."""
        return self._choose(key, candidates(self._op, self._op.signature.family(key), self._target)).config

    def _choose(self, key: Key, allowed: Sequence[Config]) -> Choice:
        default = self._op.untuned(key, self._target)
        default = default if default in allowed else allowed[0]
        for record in self._records(key):
            # A record of only the slow strategies must not displace the default.
            if default.strategy in record.strategies:
                for timing in record.timings:
                    if timing.config in allowed:
                        return Choice(timing.config, record.gpu, record.source != self.source)
        return Choice(default)

    def _check_not_rejected(self, key: Key, choice: Choice) -> None:
        nearest = next(self._records(key), None)
        if nearest and nearest.source == self.source and choice.config in nearest.rejected:
            raise BuildError(
                f"{key.op} {key} would be served by {choice.config}, which `tune` rejected on {printable(nearest.gpu)}:"
                f" {nearest.rejected[choice.config]}\nmend the kernel, or run `kernelforge tune --force`"
            )

    def _records(self, key: Key) -> Iterator[Record]:
        """Those that could serve a key, best first."""
        for line in self._lines.get(self._line(key), {}).values():
            yield from line[bisect.bisect_left(line, key, key=lambda record: record.key) :]

    def _line(self, key: Key) -> object:
        """A key without its first ranged dimension. Along that one, a record also serves the sizes below it."""
        return key.dtype, key.options, key.dims[: self._axis], key.dims[self._axis + 1 :]
