"""An epoch of weighted sources: how many examples each gives, and which."""

import math

import numpy as np

from neuron_po.data.examples import Examples
from neuron_po.errors import Refused

MAX_EPOCH = 50_000_000
# A small source is shuffled many times over at once, about so many examples at a time.
BLOCK = 4096


class Mixture:
    def __init__(self, examples: Examples) -> None:
        self.settings, store = examples.job.train, examples.stores[0]
        self.train, sources = examples.train, examples.sources[examples.train]
        self.members = np.split(examples.train, np.searchsorted(sources, np.arange(1, len(store.names))))
        sizes = np.array([len(members) for members in self.members])
        self.is_weighted = store.weights is not None
        self.quotas = sizes if store.weights is None else _quotas(sizes, store.weights, examples.job.dataset.epoch)
        """Each source's examples in an epoch."""
        if self.is_weighted and not self.quotas.all():
            name = store.names[int(self.quotas.argmin())]
            raise Refused(f"dataset.train: the weight of {name} gives it no example in an epoch. Raise it.")
        self.size = int(self.quotas.sum())

    def mean(self, values: np.ndarray) -> float:
        """Over an epoch, of a value for each example."""
        sources = zip(self.members, self.quotas, strict=True)
        return sum(values[members].mean() * quota for members, quota in sources if quota) / self.size

    def order(self, epoch: int) -> np.ndarray:
        order = self.train
        if self.is_weighted:
            order = np.concatenate([self._drawn(source, epoch) for source in range(len(self.members))])
            # Spread each source evenly, for a job that does not shuffle.
            places = np.concatenate([(np.arange(quota) + 0.5) / quota for quota in self.quotas])
            order = order[np.argsort(places, kind="stable")]
        # RandomState's stream is frozen across numpy versions, which resuming relies on.
        return np.random.RandomState([self.settings.seed, epoch]).permutation(order) if self.settings.shuffle else order

    def _drawn(self, source: int, epoch: int) -> np.ndarray:
        """A source goes on where the last epoch left it, and repeats an example only after it has given all."""
        members, quota = self.members[source], int(self.quotas[source])
        start = epoch * quota
        if not self.settings.shuffle:
            return members[np.arange(start, start + quota) % len(members)]
        shape = max(BLOCK // len(members), 1), len(members)
        first, offset = divmod(start, math.prod(shape))
        blocks = range(first, first + math.ceil((offset + quota) / math.prod(shape)))
        draws = (np.random.RandomState([self.settings.seed, source, block, 1]).random_sample(shape) for block in blocks)
        return members[np.concatenate([draw.argsort(kind="stable").ravel() for draw in draws])[offset:][:quota]]


def _quotas(sizes: np.ndarray, weights: list[float], epoch: str) -> np.ndarray:
    """The shares of an epoch, rounded by largest remainder."""
    shares = np.array(weights) / sum(weights)
    total = round(
        {"all": sizes.sum(), "first_exhausted": min(sizes / shares), "all_exhausted": max(sizes / shares)}[epoch]
    )
    if total > max(MAX_EPOCH, sizes.sum()):
        raise Refused(f"dataset.epoch: these weights make an epoch of {total:,} examples; the limit is {MAX_EPOCH:,}.")
    exact = np.round(shares * total, 6)
    quotas = exact.astype(np.int64)
    quotas[np.argsort(quotas - exact, kind="stable")[: total - quotas.sum()]] += 1
    return quotas
