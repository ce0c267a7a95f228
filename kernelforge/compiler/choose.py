"""Which config serves a key: the winner of the most fitting tuning record, or the op's default."""

import bisect
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

from kernelforge import shipped
from kernelforge.compiler.staleness import config_fingerprint, has_todays_source, kernels_of
from kernelforge.errors import BuildError, printable
from kernelforge.frontend.declaration import Kernel, Op
from kernelforge.keys import Config, Key
from kernelforge.store.cache import Cache
from kernelforge.store.release import Choice
from kernelforge.store.tuning import Record, read_records, slug
from kernelforge.targets import Target

#: The sizes of an op's ranged dimensions after the first.
_Sizes = tuple[int, ...]
#: Records that differ only in the first ranged dimension, in its order.
_Line = list[Record]


@functools.lru_cache(maxsize=4096)
def allowed_configs(op: Op, family: Key, target: Target, strategies: tuple[str, ...] = ()) -> tuple[Config, ...]:
    """A family's configs within the named strategies. A target that has none of those keeps all of its own."""
    configs = tuple(dict.fromkeys(op.configs(family, target)))
    return tuple(config for config in configs if config.strategy in strategies) or configs


def names_model(wanted: str, gpu: str) -> bool:
    """Whether a name given by a user, such as H100, stands for a GPU model."""
    return f"-{slug(wanted)}-" in f"-{slug(gpu)}-"


def records_of(op: Op, root: Path, target: Target) -> dict[tuple[str, Key], Record]:
    """By GPU model and key, in the op's order of dimensions. Those from before its dimensions changed are left out."""
    dims = [dim.name for dim in op.dims]
    records = (record.in_order(dims) for record in read_records(root, op.name) if record.target == target.name)
    return {(record.gpu, record.key): record for record in records if record}


class Chooser:
    """Configs for one op and target. `models` names the GPU models whose records come first, in that order.

    Whether a record is stale may depend on a kernel's fingerprint. A kernel that is not in `fingerprints` is then added
    to `doubts`, and the caller should choose again once it has put that one there. No config depends on this.
    """

    def __init__(
        self,
        cache: Cache,
        op: Op,
        target: Target,
        models: Sequence[str],
        fingerprints: Mapping[Kernel, str] = MappingProxyType({}),
    ) -> None:
        self._op, self._target, self._fingerprints = op, target, fingerprints
        self.own = records_of(op, cache.tuning, target)
        records = self.own if op.plugin else records_of(op, shipped.TUNING, target) | self.own
        self.doubts: set[Kernel] = set()
        #: The records that have been chosen from.
        self.used: dict[tuple[str, Key], Record] = {}
        self._is_stale: dict[tuple[str, Key, Config], bool] = {}
        self._has_rejections = any(record.rejected for record in records.values())
        own_models = {gpu for gpu, _ in self.own}

        def rank(gpu: str) -> tuple[object, ...]:
            named = [(slug(model) != slug(gpu), not names_model(model, gpu)) for model in models]
            return named, gpu not in own_models, gpu

        self.models = sorted({gpu for gpu, _ in records}, key=rank)
        ranged = [axis for axis, dim in enumerate(op.dims) if dim.ranged]
        self._axis, self._other_axes = ranged[0] if ranged else len(op.dims), ranged[1:]
        #: For each family, its lines by GPU model and sizes.
        self._lines: dict[Key, dict[tuple[str, _Sizes], _Line]] = {}
        for record in sorted(records.values(), key=lambda record: record.key):
            lines = self._lines.setdefault(op.signature.family(record.key), {})
            lines.setdefault((record.gpu, self._sizes(record.key)), []).append(record)
        self._near: dict[object, list[_Line]] = {}

    def choose(self, key: Key, strategies: tuple[str, ...]) -> Choice:
        return self.choose_all([key], strategies)[0]

    def choose_all(self, keys: Sequence[Key], strategies: tuple[str, ...]) -> list[Choice]:
        """The keys are of one family."""
        allowed = allowed_configs(self._op, self._op.signature.family(keys[0]), self._target, strategies)
        choices = [self._choose(key, allowed) for key in keys]
        if self._has_rejections:
            for key, choice in zip(keys, choices, strict=True):
                self._check_not_rejected(key, choice)
        return choices

    def holder(self, key: Key) -> Config:
        """The config that a tuning run must beat."""
        return self._choose(key, allowed_configs(self._op, self._op.signature.family(key), self._target)).config

    def review(self, key: Key, choice: Choice) -> Choice:
        """An earlier build's choice, marked stale or not as its record is today."""
        for record in self._records(key):
            if record.gpu == choice.tuned_on and any(timing.config == choice.config for timing in record.timings):
                return choice._replace(stale=self._has_changed(record, choice.config))
        return choice

    def _choose(self, key: Key, allowed: Sequence[Config]) -> Choice:
        default = self._op.default and self._op.default(key, self._target)
        if default is None or default not in allowed:
            # This raises if the op has no configs, or if its default is not one of them.
            self._op.untuned(key, self._target)
            default = allowed[0]
        for record in self._records(key):
            # A record of only the slow strategies must not displace the default.
            if default.strategy in record.strategies:
                for timing in record.timings:
                    if timing.config in allowed:
                        self.used[record.gpu, record.key] = record
                        return Choice(timing.config, record.gpu, self._has_changed(record, timing.config))
        return Choice(default)

    def _has_changed(self, record: Record, config: Config) -> bool:
        """Whether a config's code differs from what a record measured. In doubt, it does."""
        name = record.gpu, record.key, config
        if name not in self._is_stale:
            if has_todays_source(self._op, record):
                self._is_stale[name] = False
            elif measured := record.fingerprints.get(str(config)):
                kernels = kernels_of(self._op, record.key, config, self._target)
                if unknown := [kernel for kernel in kernels if kernel not in self._fingerprints]:
                    self.doubts.update(unknown)
                else:
                    self._is_stale[name] = config_fingerprint(kernels, self._fingerprints) != measured
        return self._is_stale.get(name, True)

    def _check_not_rejected(self, key: Key, choice: Choice) -> None:
        nearest = next(self._records(key), None)
        if nearest and choice.config in nearest.rejected and not self._has_changed(nearest, choice.config):
            raise BuildError(
                f"{key.op} {key} would be served by {choice.config}, which `tune` rejected on {printable(nearest.gpu)}:"
                f" {nearest.rejected[choice.config]}\nmend the kernel, or run `kernelforge tune --force`"
            )

    def _records(self, key: Key) -> Iterator[Record]:
        """Those that could serve a key, best first. Along the first ranged dimension, one serves all sizes below it."""
        axis = self._axis
        for line in self._lines_near(key):
            start = bisect.bisect_left(line, key.dims[axis : axis + 1], key=lambda each: each.key.dims[axis : axis + 1])
            yield from line[start:]

    def _lines_near(self, key: Key) -> list[_Line]:
        """Along each other ranged dimension, a record serves the sizes above half its own, as a default bucket does."""
        name = key.dtype, key.options, key.dims[: self._axis], key.dims[self._axis + 1 :]
        if name not in self._near:
            lines, wanted = self._lines.get(self._op.signature.family(key), {}), self._sizes(key)
            near = [
                (self.models.index(gpu), math.prod(sizes), sizes, gpu)
                for gpu, sizes in lines
                if all(size == ours or size // 2 < ours < size for size, ours in zip(sizes, wanted, strict=True))
            ]
            self._near[name] = [lines[gpu, sizes] for _, _, sizes, gpu in sorted(near)]
        return self._near[name]

    def _sizes(self, key: Key) -> _Sizes:
        return tuple(key.dims[axis][1] for axis in self._other_axes)
