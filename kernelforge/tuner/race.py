"""Ranking configs by their times. Clear losers leave early, and the rest run side by side."""

import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

Name = TypeVar("Name")
#: Returns the microseconds of one call.
Sample = Callable[[], float]

_HEATS, _FEWEST_FINALS, _FINAL_SECONDS = 3, 6, 2
#: The rounds after which finals may end. Looking after every round would let luck end them.
_LOOKS = 14, 28, 56, 112
#: Finals go on while a config may be faster than the would-be winner by this share.
_DOUBT = 0.01
#: A config is dropped when even its best time is this many times the leader's median.
_CLEAR_LOSS = 1.08
#: No smaller gain replaces a winner, however steady the times.
_LEAST_GAIN = 0.005


def rounds(samples: Mapping[Name, Sample]) -> Iterator[dict[Name, float]]:
    """Each order is followed by its reverse, then by a new one: a chip at its power limit favours some neighbours."""
    order, chance = list(samples), random.Random(0)
    while True:
        yield {name: samples[name]() for name in order}
        order.reverse()
        yield {name: samples[name]() for name in order}
        chance.shuffle(order)


def _medians_of(taken: Sequence[Mapping[Name, float]], names: Iterable[Name]) -> dict[Name, float]:
    return {name: statistics.median(times[name] for times in taken) for name in names}


def medians(samples: Mapping[Name, Sample], count: int) -> dict[Name, float]:
    return _medians_of(list(itertools.islice(rounds(samples), count)), samples)


def _gain(challenger: Name, holder: Name, taken: Sequence[Mapping[Name, float]]) -> tuple[float, float]:
    """The median of the gains, round by round, and its standard error."""
    gains = [1 - times[challenger] / times[holder] for times in taken]
    gain = statistics.median(gains)
    # For normal noise, the median's standard error is 1.86 median absolute deviations over the root of the count.
    return gain, 1.86 * statistics.median(abs(each - gain) for each in gains) / math.sqrt(len(gains))


def _ranked(finals: Sequence[Mapping[Name, float]], holder: Name | None) -> list[Name]:
    """By their medians, but only a gain above the noise puts one ahead of the holder."""
    times = _medians_of(finals, finals[0])
    ranked = sorted(times, key=times.__getitem__)
    if holder is None or holder not in times:
        return ranked
    gains = {name: _gain(name, holder, finals) for name in ranked[: ranked.index(holder)]}
    ahead = [name for name, (gain, noise) in gains.items() if gain > max(_LEAST_GAIN, 3 * noise)]
    return list(dict.fromkeys([*ahead, holder, *ranked]))


def _in_doubt(finals: Sequence[Mapping[Name, float]], ranked: Sequence[Name]) -> bool:
    return any(gain + 3 * noise > _DOUBT for gain, noise in (_gain(name, ranked[0], finals) for name in ranked[1:]))


def race(samples: Mapping[Name, Sample], classes: Sequence[Collection[Name]], holder: Name | None) -> dict[Name, float]:
    """Each one's microseconds, best first. Each class needs a winner of its own, and `holder` is the present one."""
    heats = list(itertools.islice(rounds(samples), _HEATS))
    times = _medians_of(heats, samples)
    finalists: dict[Name, Sample] = {}
    for members in ([name for name in samples if name in each] for each in classes):
        limit = _CLEAR_LOSS * min((times[name] for name in members), default=0)
        finalists |= {name: samples[name] for name in members if min(each[name] for each in heats) <= limit}

    finals, deadline = [], time.monotonic() + _FINAL_SECONDS
    for each in itertools.islice(rounds(finalists), _LOOKS[-1]):
        finals.append(each)
        if len(finals) >= _FEWEST_FINALS and (len(finalists) < 2 or time.monotonic() > deadline):
            break
        if len(finals) in _LOOKS:
            ranked = _ranked(finals, holder)
            if not any(_in_doubt(finals, [name for name in ranked if name in members]) for members in classes):
                break
    times |= _medians_of(finals, finalists)
    return {name: times[name] for name in (*_ranked(finals, holder), *sorted(samples, key=times.__getitem__))}
