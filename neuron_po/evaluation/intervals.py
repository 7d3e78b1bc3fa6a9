"""A figure with its interval. The unit is the prompt: its records share one weight, however many they are."""

from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np
from scipy.special import betainc, betaincinv, stdtrit

RISK = 0.05


class Interval(TypedDict):
    value: float
    low: float | None
    high: float | None
    """Both ends are None for a mean of one prompt, whose spread is unknown."""


@dataclass(frozen=True)
class Tally:
    """A figure as a ratio of two sums over prompts. A prompt adds the weighted mean of its items to each."""

    records: np.ndarray
    prompts: np.ndarray
    amounts: np.ndarray
    counts: np.ndarray
    weights: np.ndarray
    is_share: bool = False

    @classmethod
    def of(
        cls,
        records: np.ndarray,
        prompts: np.ndarray,
        amounts: np.ndarray,
        counts: Any = 1.0,
        weights: Any = 1.0,
        is_share: bool = False,
    ) -> "Tally":
        amounts, counts, weights = (
            np.broadcast_to(one, len(records)).astype(float) for one in (amounts, counts, weights)
        )
        return cls(records, prompts, amounts, counts, weights, is_share).where(counts > 0)

    def where(self, kept: np.ndarray) -> "Tally":
        arrays = ("records", "prompts", "amounts", "counts", "weights")
        return replace(self, **{name: getattr(self, name)[kept] for name in arrays})

    def only(self, records: np.ndarray) -> "Tally":
        return self.where(np.isin(self.records, records))

    def __len__(self) -> int:
        return len(self.records)

    @property
    def value(self) -> float:
        return float(self.deviations(0.0, np.unique(self.prompts)).sum())

    def deviations(self, centre: float, prompts: np.ndarray) -> np.ndarray:
        """Each of the sorted `prompts`' part of `value - centre`."""
        places = np.searchsorted(prompts, self.prompts)
        weights = self.weights / np.bincount(places, self.weights)[places]
        parts = weights * (self.amounts - centre * self.counts) / (weights @ self.counts)
        return np.bincount(places, parts, len(prompts))


def interval(tally: Tally, minus: Tally | None = None, risk: float = RISK) -> Interval:
    """Of a figure, or of its difference from another, paired by prompt. It misses the truth with chance `risk`."""
    prompts = _prompts(tally, minus)
    value, deviations = tally.value, tally.deviations(tally.value, prompts)
    if minus is not None:
        value, deviations = value - minus.value, deviations - minus.deviations(minus.value, prompts)
    # One value a prompt, whose plain mean varies as the ratio does.
    values = value + len(prompts) * deviations
    if tally.is_share:
        low, high = _beta_interval(values, 0.0 if minus is None else -1.0, risk)
        return Interval(value=value, low=min(low, value), high=max(high, value))
    fewest = min(len(np.unique(one.prompts)) for one in (tally, minus) if one is not None)
    if fewest < 2:
        return Interval(value=value, low=None, high=None)
    half = float(stdtrit(fewest - 1, 1 - risk / 2) * values.std(ddof=1) / len(values) ** 0.5)
    return Interval(value=value, low=value - half, high=value + half)


def deciding_interval(tally: Tally, minus: Tally | None, even: float, risk: float = RISK) -> Interval:
    """It leaves out `even` only if a sign test agrees, as few or lopsided prompts can fool an interval."""
    found, prompts = interval(tally, minus, risk), _prompts(tally, minus)
    if minus is None:
        deviations = tally.deviations(even, prompts)
    else:
        centre = (tally.value + minus.value) / 2
        deviations = tally.deviations(centre, prompts) - minus.deviations(centre, prompts)
    if found["low"] is None or found["high"] is None or _sign_test(deviations) <= risk:
        return found
    return Interval(value=found["value"], low=min(found["low"], even), high=max(found["high"], even))


def _prompts(tally: Tally, minus: Tally | None) -> np.ndarray:
    return np.unique(tally.prompts) if minus is None else np.union1d(tally.prompts, minus.prompts)


def _beta_interval(values: np.ndarray, least: float, risk: float) -> tuple[float, float]:
    """Of a mean between `least` and 1. Half a prompt is added at each end, so 0s and 1s get Jeffreys' interval."""
    scaled = np.append((values - least) / (1 - least), [0, 1])
    weights = np.append(np.ones(len(values)), [0.5, 0.5])
    mean = np.average(scaled, weights=weights)
    variance = np.average((scaled - mean) ** 2, weights=weights) / (weights.sum() + 1)
    size = max(mean * (1 - mean) / variance - 1, 1)
    low, high = least + (1 - least) * betaincinv(mean * size, (1 - mean) * size, [risk / 2, 1 - risk / 2])
    return float(low), float(high)


def _sign_test(deviations: np.ndarray) -> float:
    """The two-sided p-value. Gains and losses count in units of their typical size, so equal ones make it exact."""
    sizes = np.abs(deviations)
    if not sizes.any():
        return 1.0
    unit = (sizes @ sizes) / sizes.sum()
    fewer, more = sorted([sizes[deviations < 0].sum() / unit, sizes[deviations > 0].sum() / unit])
    return 2 * float(betainc(more, fewer + 1, 0.5))
