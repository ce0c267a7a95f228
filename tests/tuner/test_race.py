import random

import pytest

from kernelforge.tuner.race import race


def run(speeds, *, noise=0.0, drift=0.0, holder=None, classes=None, seed=0):
    """The ranking, and the order in which they ran."""
    chance, order = random.Random(seed), []

    def sampler(name):
        def sample():
            order.append(name)
            return speeds[name] * (1 + chance.gauss(0, noise)) * (1 + drift * len(order))

        return sample

    return race({name: sampler(name) for name in speeds}, classes or [speeds], holder), order


def test_losers_leave_early_and_finalists_take_turns():
    times, order = run({"slow": 2, "b": 1.02, "a": 1, "slower": 3})
    assert list(times.items()) == [("a", 1), ("b", 1.02), ("slow", 2), ("slower", 3)]
    assert [order.count(name) for name in times] == [17, 17, 3, 3]
    finals = order[12:]
    assert all(sorted(finals[at : at + 2]) == ["a", "b"] for at in range(0, len(finals), 2))


def test_a_class_of_slow_configs_has_finals_of_its_own():
    _, order = run({"fast": 1, "a": 3, "b": 3.05, "c": 9}, classes=[("fast", "a", "b", "c"), ("a", "b", "c")])
    assert [order.count(name) for name in ("a", "b", "c")] == [17, 17, 3]


def test_a_clock_that_drifts_does_not_pick_the_winner():
    assert next(iter(run({"first": 1.01, "last": 1}, drift=0.003)[0])) == "last"


@pytest.mark.parametrize(
    ("gain", "noise", "changes"),
    [(0.004, 0, range(1)), (0.01, 0.001, range(100, 101)), (0, 0.03, range(6)), (0.1, 0.02, range(98, 101))],
)
def test_the_winner_changes_only_for_a_gain_above_the_noise(gain, noise, changes):
    winners = [next(iter(run({"old": 1, "new": 1 - gain}, noise=noise, holder="old", seed=s)[0])) for s in range(100)]
    assert winners.count("new") in changes


def test_winners_are_near_the_best_under_noise():
    for seed in range(100):
        speeds = dict(enumerate(random.Random(seed).uniform(1, 1.5) + at / 200 for at in range(20)))
        times, _ = run(speeds, noise=0.01, holder=seed % 20, seed=seed)
        assert speeds[next(iter(times))] <= 1.02 * min(speeds.values())


def test_finals_go_on_while_noise_could_hide_a_gain():
    """A chip at its power limit is this noisy."""
    for seed in range(100):
        times, order = run({"old": 1.025, "new": 1}, noise=0.02, holder="old", seed=seed)
        assert next(iter(times)) == "new" and order.count("old") <= 115
