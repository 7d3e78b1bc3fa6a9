"""Which answers are set against which, and the accuracy over them that neither length nor a constant can win."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from neuron_po.evaluation.intervals import Tally

# A smaller gap is rounding, and a tie.
LEAST_GAP = 1e-4
MOST_RIVALS = 64
# The longer answer's tokens over the shorter one's.
LENGTH_RATIO_EDGES = (1.0, 1.25, 1.6, 2.5)


@dataclass
class AnswerTable:
    """A set's answers. Each field is [answers]."""

    records: np.ndarray
    prompts: np.ndarray
    """A hash of the prompt's text."""
    ranks: np.ndarray
    """0 for the best of a record's answers. A vote is 0 if it is desirable, and 1 if not."""
    tokens: np.ndarray

    def sums(self, token_values: np.ndarray, answers: Any = slice(None), first: np.ndarray | None = None) -> np.ndarray:
        """Over each of `answers`' tokens, or its `first` so many. `token_values` holds all answers end to end."""
        running = np.append(0, np.cumsum(token_values, dtype=float))
        starts = (np.cumsum(self.tokens) - self.tokens)[answers]
        return running[starts + (self.tokens[answers] if first is None else first)] - running[starts]


@dataclass
class AnswerPairs:
    """Each field is [pairs]."""

    table: AnswerTable
    preferred: np.ndarray
    other: np.ndarray
    prompts: np.ndarray
    """The independent unit that each belongs to."""
    weights: np.ndarray

    def gap(self, values: np.ndarray) -> np.ndarray:
        return values[self.preferred] - values[self.other]

    def tally(self, amounts: np.ndarray, counts: Any = 1.0, is_share: bool = True) -> Tally:
        return Tally.of(self.table.records[self.preferred], self.prompts, amounts, counts, self.weights, is_share)


def wins(gaps: np.ndarray, least: float = LEAST_GAP) -> np.ndarray:
    """1 for a win, 0 for a loss, and a half for a tie."""
    return (1 + np.sign(gaps) * (np.abs(gaps) > least)) / 2


def answer_pairs(table: AnswerTable, records: np.ndarray, across_prompts: bool = True) -> AnswerPairs:
    """Of `records`: the ordered pairs within a record or, for votes, within a prompt, or else `across_prompts`.

    There, each prompt of the rarer label gets its own share of the other label's prompts, and is one unit with them.
    So no prompt is used twice, and the labels weigh alike.
    """
    ranks, prompts = table.ranks.tolist(), table.prompts.tolist()
    found: list[tuple[int, int, int, float]] = []

    def pair_off(members: list[int], unit: int) -> bool:
        """`unit` is an answer, whose prompt names the unit."""
        pairs = _ordered_pairs(members, ranks)
        found.extend((preferred, other, unit, 1 / len(pairs)) for preferred, other in pairs)
        return bool(pairs)

    left = np.flatnonzero(np.isin(table.records, records)).tolist()
    for keys in (table.records.tolist(), prompts):
        left = [answer for members in _grouped(left, keys) if not pair_off(members, members[0]) for answer in members]
    if across_prompts:
        by_label = (_grouped([answer for answer in left if ranks[answer] == rank], prompts) for rank in (0, 1))
        rarer, commoner = sorted(by_label, key=len)
        for place, members in enumerate(commoner if rarer else ()):
            partner = rarer[place % len(rarer)]
            pair_off(partner + members, partner[0])
    preferred, other, units = (np.array([pair[field] for pair in found], int) for field in range(3))
    return AnswerPairs(table, preferred, other, table.prompts[units], np.array([pair[3] for pair in found]))


def _grouped(answers: Iterable[int], keys: list[int]) -> list[list[int]]:
    """In the keys' order: for hashes, that is random, and the same for every run."""
    groups = defaultdict(list)
    for answer in answers:
        groups[keys[answer]].append(answer)
    return [groups[key] for key in sorted(groups)]


def _ordered_pairs(members: list[int], ranks: list[int]) -> list[tuple[int, int]]:
    best = min(ranks[answer] for answer in members)
    # Only a prompt with very many votes meets this limit, which keeps the work linear.
    rivals = [answer for answer in members if ranks[answer] > best]
    return [
        (answer, rival)
        for place, answer in enumerate(members)
        for turn in range(min(len(rivals), MOST_RIVALS))
        if ranks[answer] < ranks[rival := rivals[(place + turn) % len(rivals)]]
    ]


def matched_accuracy(pairs: AnswerPairs, token_gains: np.ndarray) -> Tally:
    """How often the preferred answer gained more log-probability than the other, over the same number of tokens.

    Where their lengths differ, the shorter one's stop token is left out too: it says only that the answer is short.
    """
    table = pairs.table
    lengths = table.tokens[pairs.preferred], table.tokens[pairs.other]
    first = np.maximum(np.minimum(*lengths) - (lengths[0] != lengths[1]), 0)
    gaps = table.sums(token_gains, pairs.preferred, first) - table.sums(token_gains, pairs.other, first)
    return pairs.tally(wins(gaps))


def matched_reward_accuracy(pairs: AnswerPairs, rewards: np.ndarray) -> Tally:
    """A reward is not a sum over tokens, so here the pairs are weighted until length predicts nothing.

    Among pairs of like length ratio, those that prefer the longer answer weigh as much as those that prefer the
    shorter. Where all point one way they weigh nothing.
    """
    tokens = pairs.table.tokens
    ratios = np.maximum(tokens[pairs.preferred], 1) / np.maximum(tokens[pairs.other], 1)
    strata, is_longer = np.digitize(np.maximum(ratios, 1 / ratios), LENGTH_RATIO_EDGES, right=True), ratios > 1
    units = np.unique(pairs.prompts, return_inverse=True)[1]
    shares = pairs.weights / np.bincount(units, pairs.weights)[units]
    longer = np.bincount(strata, shares * is_longer)[strata] / np.bincount(strata, shares)[strata]
    # Overlap weights: the chance that a pair of this ratio points the other way.
    balance = np.where(strata == 0, 0.5, np.where(is_longer, 1 - longer, longer))
    return pairs.tally(balance * wins(pairs.gap(rewards)), balance)
