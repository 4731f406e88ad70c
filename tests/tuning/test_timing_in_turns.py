"""Comparisons under made-up noise: drift, jitter, and an edge for whoever goes first."""

import itertools
import math
import random

import pytest

from iree_spv.tuning.comparison import compare, compare_programs


def outcomes(ratio, jitter, count=400, race=compare):
    for seed in range(count):
        rng, clock = random.Random(seed), itertools.count(seed * 7)

        def timer(seconds, rng=rng, clock=clock):
            tick = next(clock)
            drift = 1.25 + 0.25 * math.sin(tick / 9)
            return seconds * drift * rng.lognormvariate(0, jitter) * (1.03 if tick % 2 else 1)

        yield race(lambda: timer(ratio), lambda: timer(1))


def share_clear(ratio, jitter):
    return sum(outcome.is_clear for outcome in outcomes(ratio, jitter)) / 400


@pytest.mark.parametrize("jitter", [0, 0.05, 0.2])
def test_noise_seldom_makes_a_winner(jitter):
    assert share_clear(1.0, jitter) <= 0.01
    assert share_clear(1.15, jitter) <= 0.005


def test_a_real_gain_is_found_through_drift():
    assert share_clear(0.85, 0.05) >= 0.98
    assert share_clear(0.6, 0.2) >= 0.95


@pytest.mark.parametrize("ratio", [1.0, 0.8])
def test_comparing_programs_brackets_the_true_ratio(ratio):
    def race(*timers):
        turns = itertools.count(5)
        return compare_programs(*timers, lambda: next(turns) < 30)

    found = list(outcomes(ratio, 0.1, race=race))
    assert sum(it.bounds[0] <= ratio <= it.bounds[1] for it in found) >= 0.97 * len(found)
    assert sum(it.is_clear for it in found) == pytest.approx(len(found) * (ratio < 1), abs=6)


def test_comparing_programs_without_time_still_takes_five_turns():
    assert compare_programs(lambda: 1, lambda: 2, lambda: False).turns == 5


WARMING = {  # The share of the whole drift, by the number of samples so far.
    "slowly": lambda tick: min(tick / 80, 1),
    "within a few turns": lambda tick: tick % 10 / 9,
    "at once": lambda tick: tick > 6,
    "cooling": lambda tick: 1 - tick % 20 / 19,
}


@pytest.mark.parametrize("jitter", [0, 0.05])
@pytest.mark.parametrize("warming", WARMING)
def test_a_drift_of_30_percent_neither_makes_nor_hides_a_winner(warming, jitter):
    def wins(ratio, seed):
        rng, clock = random.Random(seed), itertools.count(seed % 7)

        def timer(seconds):
            drift = 1 + 0.3 * WARMING[warming](next(clock))
            return seconds * drift * rng.lognormvariate(0, jitter)

        return compare(lambda: timer(ratio), lambda: timer(1)).is_clear

    assert sum(wins(1.0, seed) for seed in range(100)) <= 2
    assert sum(wins(0.8, seed) for seed in range(100)) >= 95


def test_a_gain_within_the_margin_is_no_win():
    assert not compare(lambda: 0.99, lambda: 1).is_clear


def test_a_hopeless_candidate_runs_once():
    runs = []
    outcome = compare(lambda: runs.append(1) or 10.0, lambda: 2.0)
    assert (len(runs), outcome.ratio, outcome.seconds, outcome.is_clear) == (1, 5, 2, False)
