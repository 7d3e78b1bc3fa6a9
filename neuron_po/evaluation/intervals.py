"""95% intervals, by resampling prompts: Rubin's Bayesian bootstrap, which gives each prompt a random weight.

Rows with one prompt tend to be right or wrong together, so they share a weight.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypedDict

import numpy as np

SEED, DRAWS = 0, 4000
# Beyond this, prompts are pooled at random. Pools are as independent as prompts, and the work stops growing.
MOST_POOLS = 1000
Z = 1.959964


class Interval(TypedDict):
    value: float
    low: float | None
    high: float | None
    """Both ends are None for a mean of one prompt, whose spread is unknown."""


@dataclass(frozen=True)
class Tally:
    """A figure as sum(amounts) / sum(counts), over items that each belong to a row of the data."""

    rows: np.ndarray
    amounts: np.ndarray
    counts: np.ndarray
    is_share: bool = False

    @classmethod
    def mean(cls, rows: np.ndarray, values: np.ndarray, weights: Any = 1.0, is_share: bool = False) -> "Tally":
        counts = np.broadcast_to(np.asarray(weights, float), len(rows))
        return cls(rows, values * counts, counts, is_share)

    def where(self, kept: np.ndarray) -> "Tally":
        return replace(self, rows=self.rows[kept], amounts=self.amounts[kept], counts=self.counts[kept])

    def grad_rows(self, rows: np.ndarray) -> "Tally":
        return self.where(np.isin(self.rows, rows))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def value(self) -> float:
        return float(self.amounts.sum() / self.counts.sum())


def interval(tally: Tally, prompt_of: np.ndarray, minus: Tally | None = None) -> Interval:
    """Of a figure, or of its difference from another under the same weights. `prompt_of` is indexed by row."""
    tallies = [tally] if minus is None else [tally, minus]
    prompts = np.unique(prompt_of[np.concatenate([one.rows for one in tallies])])
    value, draws = tally.value, _resampled(tally, prompt_of, prompts, added=(0, 1))
    if minus is not None:
        value, draws = value - minus.value, draws - _resampled(minus, prompt_of, prompts, added=(1, 0))
    low, high = np.quantile(draws, [0.025, 0.975]).tolist()
    if not tally.is_share:
        fewest = min(len(np.unique(prompt_of[one.rows])) for one in tallies)
        if fewest < 2:
            return Interval(value=value, low=None, high=None)
        low, high = (value + (end - value) * _widening(fewest) for end in (low, high))
    return Interval(value=value, low=min(low, value), high=max(high, value))


def _resampled(tally: Tally, prompt_of: np.ndarray, prompts: np.ndarray, added: tuple[int, int]) -> np.ndarray:
    """[DRAWS]. A share gets two more half prompts, of the values `added`, as in Jeffreys' interval.

    Without them, ten right answers out of ten would read as 100% for certain.
    """
    places = np.searchsorted(prompts, prompt_of[tally.rows])
    pools = min(len(prompts), MOST_POOLS)
    weights, halves = _weights(pools)
    amounts, counts = (weights @ np.bincount(places % pools, part, pools) for part in (tally.amounts, tally.counts))
    if not tally.is_share:
        return amounts / counts
    prompt_size = tally.counts.sum() / len(np.unique(places))
    return (amounts + prompt_size * halves @ added) / (counts + prompt_size * halves.sum(1))


@lru_cache(2)
def _weights(pools: int) -> tuple[np.ndarray, np.ndarray]:
    # RandomState's stream is frozen across numpy versions.
    random = np.random.RandomState(SEED)
    return random.standard_exponential((DRAWS, pools)), random.standard_gamma(0.5, (DRAWS, 2))


def _widening(prompts: int) -> float:
    """Resampling a few prompts understates their spread. This widens it to Student's, t(n - 1) * s / sqrt(n)."""
    freedom = prompts - 1
    # The series is far too small for the first two.
    series = Z + (Z**3 + Z) / (4 * freedom) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * freedom**2)
    student = {1: 12.706, 2: 4.303}.get(freedom, series)
    return student / Z * ((prompts + 1) / freedom) ** 0.5
