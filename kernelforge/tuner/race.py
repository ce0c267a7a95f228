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

_HEATS, _FINALS, _FEWEST_FINALS = 3, 14, 6
_FINAL_SECONDS = 2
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


def _beats(challenger: Name, holder: Name, taken: Sequence[Mapping[Name, float]]) -> bool:
    """Whether the gain, round by round, is more than three standard errors of its median."""
    gains = [1 - times[challenger] / times[holder] for times in taken]
    gain = statistics.median(gains)
    # For normal noise, the median's standard error is 1.86 median absolute deviations over the root of the count.
    noise = 1.86 * statistics.median(abs(each - gain) for each in gains) / math.sqrt(len(gains))
    return gain > max(_LEAST_GAIN, 3 * noise)


def race(samples: Mapping[Name, Sample], classes: Iterable[Collection[Name]], holder: Name | None) -> dict[Name, float]:
    """Each one's microseconds, best first. Each class needs a winner of its own, and `holder` is the present one."""
    heats = list(itertools.islice(rounds(samples), _HEATS))
    times = _medians_of(heats, samples)
    finalists: dict[Name, Sample] = {}
    for members in ([name for name in samples if name in each] for each in classes):
        limit = _CLEAR_LOSS * min((times[name] for name in members), default=0)
        finalists |= {name: samples[name] for name in members if min(each[name] for each in heats) <= limit}

    finals, deadline = [], time.monotonic() + _FINAL_SECONDS
    for each in rounds(finalists):
        finals.append(each)
        is_enough = len(finalists) < 2 or time.monotonic() > deadline
        if len(finals) == _FINALS or (len(finals) >= _FEWEST_FINALS and is_enough):
            break
    times |= _medians_of(finals, finalists)
    ranked = sorted(samples, key=lambda name: (name not in finalists, times[name]))
    if holder is not None and holder in finalists:
        ahead = [name for name in ranked[: ranked.index(holder)] if _beats(name, holder, finals)]
        ranked = list(dict.fromkeys([*ahead, holder, *ranked]))
    return {name: times[name] for name in ranked}
