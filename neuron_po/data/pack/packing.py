"""Which examples share a trie, and which tries go to which rank. An example costs the tokens that it adds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from neuron_po.data.examples import Example
from neuron_po.data.pack.format import ENTRIES_PER_TOKEN, BatchFormat
from neuron_po.data.pack.paths import Path, paths_of, places_in_trie, trie_size

# Examples packed together for each rank, where no step sets the number.
WINDOW = 512

# A relative saves, beyond the opening that all share, at least this share of the tokens that it adds.
RELATIVE_SHARE = 0.25
# Examples that are weighed against one another. A fixed number keeps the time in proportion to the tokens.
WEIGHED_TOGETHER = 128


@dataclass
class Bin:
    """The examples of one trie."""

    members: list[int] = field(default_factory=list)
    tokens: int = 0
    """At most; the trie may find more to share than the packer counted on."""
    entries: int = 0
    scored: int = 0


@dataclass
class Round:
    """What all ranks run at one time: a bin for each row of each data-parallel rank's batch."""

    bins: list[Bin]
    length: int = 1
    """The batches that its longest bin spans. Ranks with less run filler, and so stay in step."""
    is_long: bool = False
    """Whether it holds examples longer than a row, whose losses the host must take."""

    def rows_of(self, rank: int, ranks: int) -> list[list[int]]:
        return [one.members for one in self.bins[rank::ranks]]

    @property
    def members(self) -> list[int]:
        return [member for one in self.bins for member in one.members]


@dataclass(frozen=True)
class Limits:
    tokens: int
    examples: float = math.inf
    entries: float = math.inf
    preferred_tokens: float = math.inf
    """A bin is closed at this many beyond its opening, though a larger example still gets one."""
    scored: float = math.inf


@dataclass
class Item:
    """An example, as the packer counts it."""

    index: int
    opening: Path
    """Its first answer's path, which stands for it when relatives are sought."""
    tokens: int
    """What it takes in a trie of its own."""
    entries: int
    scored: int
    """Its entries, with a token that several answers share counted once. 0 where the format sets no limit."""


@dataclass(frozen=True)
class Packer:
    format: BatchFormat
    packing: bool = True
    data_ranks: int = 1
    preferred_tokens: float = math.inf

    def rounds(self, examples: Sequence[Example]) -> list[Round]:
        format = self.format
        items = [_item(index, example, format) for index, example in enumerate(examples)]
        is_long = [
            format.kind == "trees" and example.size + format.spare_tokens > format.tokens for example in examples
        ]
        short = [item for item in items if not is_long[item.index]]
        long = [item for item in items if is_long[item.index]]
        entries, scored = ENTRIES_PER_TOKEN * format.tokens, format.scored_tokens or math.inf
        limits = Limits(format.tokens, format.examples_per_row, entries, self.preferred_tokens, scored)
        return [Round(bins) for bins in self._dealt(self._bins(short, limits))] + self._long_rounds(long)

    def _bins(self, items: list[Item], limits: Limits) -> list[Bin]:
        if not self.packing or limits.examples == 1:
            return [Bin([item.index], item.tokens) for item in items]
        return pack(items, limits)

    def _dealt(self, bins: list[Bin]) -> list[list[Bin]]:
        """Bins of like size run together."""
        bins, width = sorted(bins, key=lambda one: -one.tokens), self.format.rows * self.data_ranks
        return [bins[start : start + width] for start in range(0, len(bins), width)]

    def _long_rounds(self, items: list[Item]) -> list[Round]:
        """Large bins share the most and small ones keep every rank busy, so try each power of two."""
        if not items:
            return []
        row, most = self.format.tokens, self.format.context_rows
        lengths = sorted({min(1 << power, most) for power in range(most.bit_length() + 1)})
        options = [
            [Round(bins, math.ceil(bins[0].tokens / row), is_long=True) for bins in self._dealt(packed)]
            for packed in (self._bins(items, Limits(length * row)) for length in lengths)
        ]
        return min(options, key=lambda rounds: sum(one.length for one in rounds))


def _item(index: int, example: Example, format: BatchFormat) -> Item:
    paths = paths_of(example, format)
    tokens = trie_size(paths) if format.kind == "trees" else sum(len(path.ids) for path in paths)
    scored = 0
    if format.scored_tokens:
        places = [laid[path.scored] for laid, path in zip(places_in_trie(paths), paths, strict=True)]
        scored = len(np.unique(np.concatenate(places)))
    return Item(index, paths[0], tokens, sum(len(path.scored) for path in paths), scored)


def pack(items: list[Item], limits: Limits) -> list[Bin]:
    """Sorting brings relatives together. Each window's emptiest bin is packed again with the next window."""
    items = sorted(items, key=lambda item: item.opening.sort_key)
    bins: list[Bin] = []
    carried: list[Item] = []
    for start in range(0, len(items), WEIGHED_TOGETHER):
        window = Window(carried + items[start : start + WEIGHED_TOGETHER], limits)
        # Neither way of filling always wins.
        packed = min(window.bins(exactly=False), window.bins(exactly=True), key=len)
        if start + WEIGHED_TOGETHER < len(items):
            packed.sort(key=lambda one: -one.tokens)
            again = set(packed.pop().members)
            carried = [item for item in window.items if item.index in again]
        bins += packed
    return bins


class Window:
    """Some items in sorted order, which are packed among themselves. A place is an index into them."""

    def __init__(self, items: list[Item], limits: Limits) -> None:
        self.items, self.limits = items, limits
        self.tokens = np.array([item.tokens for item in items])
        self.entries = np.array([item.entries for item in items])
        self.scored = np.array([item.scored for item in items])
        self.neighbours = np.array([one.opening.shared_with(other.opening) for one, other in pairwise(items)], int)
        """The tokens that each shares with the next."""
        self.common = self.neighbours.min() if len(items) > 1 else 0
        """The opening that all share."""

    def shared_with(self, place: int) -> np.ndarray:
        """In sorted order, two openings share the least that any neighbours between them do."""
        before = np.minimum.accumulate(self.neighbours[:place][::-1])[::-1]
        return np.concatenate([before, [0], np.minimum.accumulate(self.neighbours[place:])])

    def bins(self, exactly: bool) -> list[Bin]:
        """`exactly` fills a bin with the subset that fits it best, and otherwise the largest that fits goes next."""
        left, bins = np.ones(len(self.items), bool), []
        while left.any():
            bins.append(self._fill(left, exactly))
        return bins

    def _fill(self, left: np.ndarray, exactly: bool) -> Bin:
        """One bin around the largest example that is left. Clears its members in `left`."""
        limits, filled = self.limits, Bin()
        wanted = [int(np.argmax(np.where(left, self.tokens, -1)))]
        opening = self.shared_with(wanted[0])[left].max()
        capacity = int(min(limits.tokens, limits.preferred_tokens + opening))
        # For each item, its tokens that the bin holds already.
        shared = np.zeros_like(self.tokens)
        while wanted:
            place = wanted.pop()
            filled.members.append(self.items[place].index)
            filled.tokens += int(self.tokens[place] - shared[place])
            filled.entries += int(self.entries[place])
            filled.scored += int(self.scored[place])
            left[place] = False
            shared = np.maximum(shared, self.shared_with(place))
            added, room = self.tokens - shared, capacity - filled.tokens
            fits = left & (added <= room) & (self.entries <= limits.entries - filled.entries)
            fits &= self.scored <= limits.scored - filled.scored
            if len(filled.members) == limits.examples or not fits.any():
                break
            wanted = [place for place in wanted if fits[place]] or self._next(fits, shared, room, exactly)
        return filled

    def _next(self, fits: np.ndarray, shared: np.ndarray, room: int, exactly: bool) -> list[int]:
        """A close relative, which would cost much more anywhere else; failing that, what fills the bin best."""
        added, saved = self.tokens - shared, shared - self.common
        if len(relatives := np.flatnonzero(fits & (saved >= RELATIVE_SHARE * added))):
            return [int(relatives[saved[relatives].argmax()])]
        largest_first = sorted(np.flatnonzero(fits).tolist(), key=lambda place: -added[place])
        if not exactly:
            return largest_first[:1]
        return [largest_first[place] for place in fullest_subset(added[largest_first].tolist(), room)]


def fullest_subset(sizes: list[int], room: int) -> list[int]:
    """The places of the sizes whose sum comes closest to `room` from below."""
    # Bit n of sums[k]: some of the first k sizes add up to n.
    sums = [1]
    for size in sizes:
        if sums[-1] >> room:
            break
        sums.append((sums[-1] | sums[-1] << size) & ((2 << room) - 1))
    total, taken = sums[-1].bit_length() - 1, []
    for place in reversed(range(len(sums) - 1)):
        if not sums[place] >> total & 1:
            taken.append(place)
            total -= sizes[place]
    return taken
