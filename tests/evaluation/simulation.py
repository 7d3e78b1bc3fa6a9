"""Made-up scores in which the truth is known. The tests take a few trials, and tests/sweeps/verdicts.py many."""

from itertools import combinations

import numpy as np

from neuron_po.evaluation.figures import PolicyScores, RewardScores
from neuron_po.evaluation.pairs import AnswerTable
from neuron_po.evaluation.verdicts import BETTER, WORSE, Judged, Measured, against_start, between


def made_up_set(random, prompts, kind="pairs", uneven=False, shorter=0.5):
    """`shorter` is the share of prompts whose preferred answer is the shorter. Of votes, 90% are down."""
    copies = np.minimum(random.zipf(1.7, prompts), 30) if uneven else np.ones(prompts, int)
    copies[0] = 200 if uneven else 1
    prompt_of = np.repeat(np.arange(prompts), copies)
    lengths = np.sort(random.randint(2, 14, (prompts, 2)))
    lengths = np.where(random.random_sample((prompts, 1)) < shorter, lengths, lengths[:, ::-1])
    hashes = random.randint(0, 2**62, prompts).astype(np.uint64)[prompt_of]
    records = np.arange(len(prompt_of))
    if kind == "pairs":
        return AnswerTable(
            records.repeat(2), hashes.repeat(2), np.tile([0, 1], len(records)), lengths[prompt_of].ravel()
        )
    ranks = (random.random_sample(prompts) < {"votes": 0.9, "even votes": 0.5, "text": 0}[kind]).astype(int)
    return AnswerTable(records, hashes, ranks[prompt_of], lengths[prompt_of, ranks[prompt_of]])


def _noise(random, table):
    """[answers]. Records of one prompt go together."""
    prompts = np.unique(table.prompts, return_inverse=True)[1]
    return random.normal(size=(prompts.max() + 1, 2))[prompts, table.ranks] + random.normal(0, 0.1, len(prompts))


def policy(random, table, skill=0.0, drift=0.0, kind="preferences", name="run"):
    """Its best answers gain `skill` on their first token. `drift` lowers later tokens more, and raises the stop."""
    ends = np.cumsum(table.tokens)
    positions = np.arange(ends[-1]) - np.repeat(ends - table.tokens, table.tokens)
    gains = -drift * (1 + positions) * random.exponential(1, ends[-1])
    gains[ends - 1] += 5 * drift
    gains[positions == 0] += _noise(random, table) + skill * (table.ranks == 0)
    before = np.full(len(gains), -3.0)
    scores = PolicyScores(kind, table, [name, "base", "base"], {name: before + gains, "base": before}, "base")
    return Measured(np.unique(table.records), scores)


def reward_model(random, table, skill=0.0, drift=0.0, name=None):
    rewards = _noise(random, table) + skill * (table.ranks == 0) - drift * table.tokens
    return Measured(np.unique(table.records), RewardScores("preferences", table, rewards, table.ranks))


def judged(random, table, skill=0.0, name=None):
    """Under a reward of right or wrong, which mostly ties."""
    prompts, first = np.unique(table.prompts, return_index=True)
    before, after = (random.random_sample(len(prompts)) < 0.4 + gain for gain in (0, skill))
    return Measured(table.records[first], judged=Judged(table.records[first], prompts, 1.0 * before, 1.0 * after))


def verdicts(runs):
    """Against the start, and between each two."""
    own = [against_start(run, run.unseen, len(runs)).verdict for run in runs]
    pairs = list(combinations(range(len(runs)), 2))
    return own, [between(runs[a], runs[b], (own[a], own[b]), len(pairs)).verdict for a, b in pairs]


def _one(model, sets=None, **keywords):
    def trial(random, prompts):
        return verdicts([model(random, made_up_set(random, prompts, **sets or {}), **keywords)])[0]

    return trial


def _several(count, model=policy, sets=None, **keywords):
    def trial(random, prompts):
        table = made_up_set(random, prompts, **sets or {})
        own, compared = verdicts([model(random, table, name=str(place), **keywords) for place in range(count)])
        return compared if count == 2 else own + compared

    return trial


def _chosen_checkpoint(random, prompts):
    """The best of eight on half of the prompts, which its verdict then leaves out."""
    table = made_up_set(random, prompts)
    choosing = np.unique(table.records)[::2]
    best = max((policy(random, table) for _ in range(8)), key=lambda one: against_start(one, choosing).figure["value"])
    best.unseen = np.setdiff1d(best.unseen, choosing)
    return [against_start(best, table.records).verdict]


NO_DIFFERENCE = {
    "pairs": _one(policy),
    "uneven groups": _one(policy, {"uneven": True}),
    "90% of one label, all lowered": _one(policy, {"kind": "votes", "shorter": 0.97}, drift=0.3),
    "length": _one(policy, {"shorter": 0.97}, drift=0.3),
    "length, reward model": _one(reward_model, {"shorter": 0.85}, drift=0.5),
    "loss, uneven groups": _one(policy, {"kind": "text", "uneven": True}, kind="text"),
    "judge": _one(judged),
    "chosen checkpoint": _chosen_checkpoint,
    "two equally good runs": _several(2, skill=0.7),
    "any of nine runs' 45 verdicts": _several(9),
}
# Two answers' noise has a spread of sqrt(2), so this wins 65% of pairs.
FIFTEEN_POINTS = 0.55
TRUE_GAIN = {
    "pairs": _one(policy, skill=FIFTEEN_POINTS),
    "uneven groups": _one(policy, {"uneven": True}, skill=FIFTEEN_POINTS),
    "reward model": _one(reward_model, skill=FIFTEEN_POINTS),
    "even votes": _one(policy, {"kind": "even votes"}, skill=FIFTEEN_POINTS),
    "judge": _one(judged, skill=0.15),
}


def share_found(trial, prompts, trials, wanted=(BETTER, WORSE)):
    random = np.random.RandomState(prompts)
    return np.mean([any(verdict in wanted for verdict in trial(random, prompts)) for _ in range(trials)])
