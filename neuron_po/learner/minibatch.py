"""The examples that one loss is taken over."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from neuron_po.data.examples import Example, Examples
from neuron_po.data.schedule import Schedule, Step
from neuron_po.learner.passes import Work


@dataclass
class Minibatch:
    examples: list[Example]
    records: np.ndarray
    """[examples]: the number of the record that each came from."""
    ranks: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    """These three are as in `Answers`."""
    mismatched: list[list[Example]] = field(default_factory=list)
    """For a loss with a baseline: for each step among the examples, its prompts with one another's answers."""
    reference: np.ndarray | None = None
    """[examples, answers, 1 + tokens]: each answer's score and its tokens' log-probabilities. None: not yet scored."""
    mismatched_reference: np.ndarray | None = None
    """The reference's score of each mismatched example."""
    rewards: np.ndarray | None = None
    truncated: np.ndarray | None = None
    old_token_logps: np.ndarray | None = None
    """For sampled answers, as in `Answers`. The last is set once a step has trained on them."""
    work: Work | None = None
    """Once it is packed."""

    @classmethod
    def of(cls, examples: Examples, steps: Sequence[Step]) -> "Minibatch":
        numbers = np.concatenate([step.examples for step in steps])
        pairs = [zip(step.examples, step.partners, strict=True) for step in steps if step.partners is not None]
        return cls(
            examples=[examples[number] for number in numbers],
            records=examples.rows[numbers],
            ranks=examples.ranks[numbers],
            labels=examples.values[numbers],
            weights=examples.weights[numbers],
            mismatched=[[examples.mismatched(*pair) for pair in step] for step in pairs],
        )

    @classmethod
    def of_all(cls, examples: Examples) -> "Minibatch":
        """As one step, in their own order."""
        one_step = examples.job.train.model_copy(
            update={"batch_size": len(examples.train), "batch_tokens": None, "shuffle": False}
        )
        examples.job = examples.job.model_copy(update={"train": one_step})
        return cls.of(examples, [Schedule(examples)[0]])


def resized(array: np.ndarray, sizes: Sequence[int], fill: float = 0) -> np.ndarray:
    """With the axes after the first cut or padded to `sizes`."""
    cut = array[(slice(None), *map(slice, sizes))]
    padding = [(0, size - present) for size, present in zip(sizes, cut.shape[1:], strict=True)]
    return np.pad(cut, [(0, 0), *padding], constant_values=fill)
