"""What a run asks of the device, whatever the shape and the layout: a sample of the examples of each pass."""

import math
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from neuron_po.data.examples import Example
from neuron_po.data.pack.packing import WINDOW
from neuron_po.data.schedule import Schedule, Step
from neuron_po.job import Job

# Packing needs the tokens, so a run of more examples is scaled up from so many.
EXAMPLES_COUNTED = 2048
STEPS_COMPARED = 4
# Made-up examples are all alike, so few will do.
TOKENS_MADE_UP = 1 << 15


@dataclass(frozen=True)
class Sample:
    """Lists of examples that are each packed together. They stand for `total` examples."""

    groups: list[list[Example]]
    total: int

    @property
    def scale(self) -> float:
        return self.total / max(sum(map(len, self.groups)), 1)

    def answered(self, job: Job, tokens: int) -> "Sample":
        """From prompts to the examples that their sampled answers make, if each has so many tokens."""
        takes, answers = job.objective.takes, _answers([tokens] * job.sampling.n)
        parts = [answers]
        if takes.answers == 1:
            # Each answer gets a label of its own, or else only the best is trained.
            parts = [[answer] for answer in (answers if takes.value == "label" else answers[:1])]
        groups = [[Example(one.prompt, part) for one in group for part in parts] for group in self.groups]
        return Sample(groups, self.total * len(parts))

    def joined(self, other: "Sample | None" = None) -> "Sample":
        """As one list, for a pass that packs across steps."""
        samples = [self, other] if other else [self]
        scale, examples = max(sample.scale for sample in samples) or 1, []
        for sample in samples:
            # Each keeps its share of the whole.
            examples += list(chain.from_iterable(sample.groups))[: math.ceil(round(sample.total / scale, 6))]
        return Sample([examples], sum(sample.total for sample in samples))


@dataclass(frozen=True)
class Sweep:
    """Trials that share one load, one set of graphs and one reference pass."""

    trials: int
    runs_of_steps: float
    """All trials' steps together, in those of one run."""
    turns: int
    """After each, a trial is scored on half of the held-out examples."""

    def evaluations(self, at_intervals: int) -> float:
        """Each trial's start, its turns and its own intervals; then the winner's end, and the verdict on it."""
        return self.trials + self.turns / 2 + self.runs_of_steps * at_intervals + 3


@dataclass(frozen=True)
class Demand:
    steps: int
    steps_per_epoch: int
    train: Sample
    first_epoch: Sample
    held_out: Sample
    mismatched: Sample
    """For a baseline: each step's prompts with other examples' answers."""
    held_out_mismatched: Sample
    answer_tokens: int = 0
    """Of each answer, in a job that samples them. Its examples are then bare prompts."""
    sweep: Sweep | None = None

    @classmethod
    def of_data(cls, schedule: Schedule, most: int = EXAMPLES_COUNTED) -> "Demand":
        examples, count = schedule.examples, _steps_holding(schedule, most)
        steps = [schedule[number] for number in range(min(schedule.steps, count))]
        evaluation = schedule.evaluation()[:count]
        seen, held_out = (
            round(schedule.epoch(schedule.steps) * schedule.mixture.size * schedule.iterations),
            len(examples.eval),
        )

        def own(steps: list[Step], total: int) -> Sample:
            return Sample([[examples[number] for number in step.examples] for step in steps], total)

        def mismatched(steps: list[Step], total: int) -> Sample:
            pairs = [zip(step.examples, step.partners, strict=True) for step in steps if step.partners is not None]
            return Sample([[examples.mismatched(*pair) for pair in step] for step in pairs], total if pairs else 0)

        # The reference pass takes examples in the order of their rows.
        in_order = Step(np.sort(np.concatenate([step.examples for step in steps[: schedule.steps_per_epoch]])), None)
        return cls(
            schedule.steps,
            schedule.steps_per_epoch,
            train=own(steps, seen),
            first_epoch=own([in_order], min(seen, len(examples.train))),
            held_out=own(evaluation, held_out),
            mismatched=mismatched(steps, seen),
            held_out_mismatched=mismatched(evaluation, held_out),
            answer_tokens=examples.job.sampling.max_new_tokens if examples.prompts_only else 0,
        )

    @classmethod
    def for_comparing(cls, schedule: Schedule, examples: int) -> "Demand":
        """A smaller sample, which a search can pack in every shape."""
        return cls.of_data(schedule, max(examples, STEPS_COMPARED * schedule.settings.batch_size))

    def first_steps_only(self) -> "Demand":
        """A rough stand-in: half of the sampled steps, but at least two, and no other pass."""
        count, nothing = max(len(self.train.groups) // 2, 2), Sample([], 0)
        train = Sample(self.train.groups[:count], self.train.total)
        return Demand(self.steps, self.steps_per_epoch, train, nothing, nothing, nothing, nothing, self.answer_tokens)

    def with_steps_joined(self, times: int) -> "Demand":
        """As with a batch size so many times as large."""

        def joined(sample: Sample) -> Sample:
            starts = range(0, len(sample.groups), times)
            return Sample([list(chain(*sample.groups[start : start + times])) for start in starts], sample.total)

        steps, steps_per_epoch = math.ceil(self.steps / times), math.ceil(self.steps_per_epoch / times)
        train, mismatched = joined(self.train), joined(self.mismatched)
        return replace(self, steps=steps, steps_per_epoch=steps_per_epoch, train=train, mismatched=mismatched)

    @classmethod
    def of_sizes(cls, job: Job, train: int, held_out: int, prompt: int, answers: list[int]) -> "Demand":
        """Examples of one size, which share nothing with one another."""
        batch, iterations = job.train.batch_size, getattr(job.objective, "iterations", 1)
        if job.train.batch_tokens:
            batch = max(round(job.train.batch_tokens / (prompt + sum(answers))), 1)
        steps_per_epoch = math.ceil(train / batch) * iterations
        steps = job.train.max_steps or math.ceil(job.train.num_train_epochs * steps_per_epoch)
        seen = steps // steps_per_epoch * train * iterations + steps % steps_per_epoch * batch

        def made_up(total: int, together: int) -> Sample:
            examples = [
                Example(np.full(prompt, number), [] if job.reward else _answers(answers, number))
                for number in range(0, min(total, together) * len(answers), len(answers))
            ]
            return Sample([examples], total)

        step, baseline = min(batch, train, EXAMPLES_COUNTED), job.objective.needs_baseline and not job.reward
        window = min(WINDOW, math.ceil(TOKENS_MADE_UP / (prompt + sum(answers))))
        return cls(
            steps,
            steps_per_epoch,
            train=made_up(seen, step),
            first_epoch=made_up(min(seen, train), window),
            held_out=made_up(held_out, window),
            mismatched=made_up(seen * baseline, step),
            held_out_mismatched=made_up(held_out * baseline, step),
            answer_tokens=answers[0] if job.reward else 0,
        )


def _steps_holding(schedule: Schedule, examples: int) -> int:
    """A prompt counts for each answer that is sampled."""
    answers = schedule.examples.job.sampling.n if schedule.examples.prompts_only else 1
    return math.ceil(examples / answers / schedule.settings.batch_size)


def first_steps(schedule: Schedule) -> Sample:
    """They stand for one epoch."""
    examples, count = schedule.examples, _steps_holding(schedule, EXAMPLES_COUNTED)
    steps = [schedule[number] for number in range(min(schedule.steps_per_epoch, count))]
    epoch = Sample([[examples[number] for number in step.examples] for step in steps], schedule.mixture.size)
    return epoch.answered(examples.job, examples.job.sampling.max_new_tokens) if examples.prompts_only else epoch


def _answers(lengths: list[int], first_id: int = 0) -> list[np.ndarray]:
    """Made up, with no token in common."""
    return [np.full(length, first_id + number) for number, length in enumerate(lengths)]
