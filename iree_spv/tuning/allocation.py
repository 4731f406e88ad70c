"""How the budget is shared out: by the seconds of the program that each search may save."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from iree_spv.flow.dispatch import Dispatch
from iree_spv.tuning.search import Search
from iree_spv.tuning.variants import Choice

_LEAST_HEADROOM = 0.25  # Even of the program's most efficient kernel.
_GUESS = 3.0  # How much likelier a candidate is to win if it has won before.
_OPERATIONS_PER_ELEMENT = 20  # To guess the time of a dispatch that has not run.


def expected_gains(
    searches: Mapping[str, Search], launches: Counter[str], choices: Sequence[Choice]
) -> dict[Search, float]:
    """The seconds that each unfinished search may still save. `launches` counts signatures."""
    known = {key: it.seconds * it.ratio for key, it in searches.items() if it.seconds}
    work = {key: _work(it.dispatch) for key, it in searches.items()}
    rate = sum(known.values()) / sum(work[key] for key in known) if known else 1.0
    seconds = {key: known.get(key, rate * work[key]) for key in work}
    gains = dict(seconds) | _possible_gains({searches[key].dispatch: known[key] for key in known})
    found = {key: n * gains[key] for key, n in launches.items()}
    for choice in choices:
        totals = {
            variant: sum(n * seconds[key] for key, n in own.items())
            for variant, own in choice.launches.items()
        }
        whole = totals[choice.current]
        for variant, own in choice.launches.items():
            # Time every Winograd variant once before tuning any, so that slow ones can be dropped.
            odds, missing = whole / (totals[variant] or 1), len(own.keys() - known.keys())
            for key, n in own.items():
                tuning = n * gains[key] * min(odds, 1) ** 3
                gain = tuning if key in known else whole * odds**0.1 / (1 + missing / 3)
                found[key] = max(found.get(key, 0), gain)
    return {searches[key]: gain for key, gain in found.items() if not searches[key].is_over}


def allocate(gains: Mapping[Search, float], count: int, trial_seconds: float) -> Counter[Search]:
    """The candidates of one round, so that each search's time follows its expected gain."""
    counts: Counter[Search] = Counter()
    guesses = {search: len(search.candidates.guesses()) for search in gains}

    def claim(search: Search) -> float:
        trials = counts[search] + (1 if search.is_open else 2)  # Opening costs about one.
        luck = _GUESS if counts[search] < guesses[search] else 1
        return luck * gains[search] / (search.spent + trials * trial_seconds)

    for _ in range(count):
        counts[max(gains, key=claim)] += 1
    return counts


def _possible_gains(seconds: Mapping[Dispatch, float]) -> dict[str, float]:
    """A roofline whose two peaks are the best rates of arithmetic and of traffic in the program."""
    per_operation = min((time / max(it.flops, 1) for it, time in seconds.items()), default=0)
    per_byte = min((time / _bytes(it) for it, time in seconds.items()), default=0)
    floors = {it: max(it.flops * per_operation, _bytes(it) * per_byte) for it in seconds}
    return {it.signature: time - (1 - _LEAST_HEADROOM) * floors[it] for it, time in seconds.items()}


def _bytes(dispatch: Dispatch) -> int:
    """A slot may be a whole concat, of which the dispatch touches an element per point at most."""
    points = dispatch.parallel_size * dispatch.reduction_size
    return 1 + sum(min(it.size, points) * it.storage.dtype.itemsize for it in dispatch.slots)


def _work(dispatch: Dispatch) -> int:
    return 1 + dispatch.flops + _OPERATIONS_PER_ELEMENT * sum(it.size for it in dispatch.slots)
