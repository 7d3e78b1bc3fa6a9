"""Sample groups of answers, score them with the reward, and make of them the examples that an objective takes."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from neuron_po.data.examples import Example, Examples
from neuron_po.data.schedule import partner_shift
from neuron_po.job import Job
from neuron_po.learner.learner import Learner
from neuron_po.learner.minibatch import Minibatch
from neuron_po.learner.sampling import FINISH_REASONS, RESPONSES, TOKEN_IDS, Completion, seed_of
from neuron_po.objectives.answers import Metrics
from neuron_po.rewards import Reward


@dataclass
class Group:
    """One prompt's answers."""

    number: int
    """Of the prompt, among the run's examples."""
    answers: list[Completion]
    rewards: list[float | None]
    line: dict[str, Any]
    """As rollouts/step-N.jsonl holds it."""

    @property
    def scored(self) -> list[int]:
        return [place for place, reward in enumerate(self.rewards) if reward is not None]


def roll_out(
    learner: Learner, reward: Reward, prompts: Examples, numbers: np.ndarray, seed: list[int], state: dict[str, Any]
) -> tuple[list[Group], Metrics]:
    """`state` is what a reward function sees as `trainer_state`."""
    rollout, listed = learner.job.sampling, numbers.tolist()
    ids = [prompts[number].prompt.tolist() for number in listed]
    seeds = [seed_of(*seed, prompt, answer) for prompt in range(len(ids)) for answer in range(rollout.n)]
    repeated = [prompt for prompt in ids for _ in range(rollout.n)]
    sampled = learner.complete(
        repeated,
        seeds,
        rollout,
        continues_text=[prompts.is_plain(number) for number in listed for _ in range(rollout.n)],
    )
    answers = [[one for one in sampled[at : at + rollout.n] if one.token_ids] for at in range(0, len(seeds), rollout.n)]
    records = [
        prompts.record(number)
        | {RESPONSES: [one.text for one in own], TOKEN_IDS: [one.token_ids for one in own]}
        | {FINISH_REASONS: [one.finish_reason for one in own]}
        for number, own in zip(listed, answers, strict=True)
    ]
    scores = reward(records, where=[f"record {row} (from 0)" for row in prompts.rows[numbers]], state=state)
    groups = [
        Group(number, own, values, extras | record | {"prompt_ids": prompt, "scores": values})
        for number, own, values, extras, record, prompt in zip(
            listed, answers, scores.values, scores.extras, records, ids, strict=True
        )
    ]
    return groups, _metrics(groups) | {name: (value, 1.0) for name, value in scores.metrics.items()}


def _metrics(groups: list[Group]) -> Metrics:
    answers = [answer for group in groups for answer in group.answers]
    by_group = [[reward for reward in group.rewards if reward is not None] for group in groups]
    rewards, tokens = [reward for own in by_group for reward in own], sum(len(one.token_ids) for one in answers)
    return {
        "reward": (sum(rewards), len(rewards)),
        "reward_std": (statistics.stdev(rewards) if rewards[1:] else 0.0, 1),
        "frac_reward_zero_std": (sum(len(set(own)) < 2 for own in by_group), len(groups)),
        "completions/mean_length": (tokens, len(answers)),
        "completions/clipped_ratio": (sum(one.finish_reason == "length" for one in answers), len(answers)),
        "entropy": (sum(one.entropy for one in answers), tokens),
    }


def _chosen_answers(group: Group, job: Job) -> Iterator[tuple[list[int], float]]:
    """For each example that a group gives: its answers' places, and its label. The rules are those of scored data."""
    takes, rewards = job.objective.takes, np.array(group.rewards, float)
    best_first = sorted(group.scored, key=lambda place: (-rewards[place], group.answers[place].finish_reason != "stop"))
    if takes.whole_groups:
        yield from [(list(range(len(rewards))), 0.0)] * bool(len(rewards))
    elif takes.value == "label":
        yield from (([place], float(rewards[place] >= job.dataset.threshold)) for place in group.scored)
    elif takes.answers == 1:
        yield from (([place], 0.0) for place in best_first[:1])
    elif len(set(rewards[best_first])) > 1:
        yield best_first, 0.0


def minibatch_of(groups: list[Group], prompts: Examples, job: Job) -> Minibatch | None:
    """None if no group gives an example."""
    chosen = [(group, places, label) for group in groups for places, label in _chosen_answers(group, job)]
    if not chosen:
        return None
    shape = len(chosen), max(len(places) for _, places, _ in chosen)
    examples, ranks, rewards, truncated = [], np.full(shape, -1), np.full(shape, np.nan), np.zeros(shape)
    for row, (group, places, _) in enumerate(chosen):
        answers, own = [group.answers[place] for place in places], np.array(group.rewards, float)[places]
        examples.append(Example(prompts[group.number].prompt, [np.array(one.token_ids) for one in answers]))
        ranks[row, : len(own)] = (own[None] > own[:, None]).sum(1)
        rewards[row, : len(own)] = own
        truncated[row, : len(own)] = [one.finish_reason == "length" for one in answers]
    numbers, labels = np.array([group.number for group, _, _ in chosen]), np.array([label for _, _, label in chosen])
    batch = Minibatch(examples, prompts.rows[numbers], ranks, labels, prompts.weights[numbers])
    batch.rewards, batch.truncated = rewards, truncated
    if job.objective.needs_baseline and len(set(numbers)) > 1:
        partners = np.roll(np.arange(len(numbers)), partner_shift(numbers))
        batch.mismatched = [
            [Example(one.prompt, examples[other].answers) for one, other in zip(examples, partners, strict=True)]
        ]
    return batch
