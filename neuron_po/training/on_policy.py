"""Steps whose examples are sampled from the policy, not read."""

import numpy as np

from neuron_po.data.schedule import Schedule
from neuron_po.engine.loss import Outcome, OwnLoss
from neuron_po.learner.learner import Learner
from neuron_po.learner.minibatch import Minibatch
from neuron_po.objectives.answers import Metrics
from neuron_po.reports.rollouts import note_rollouts
from neuron_po.rewards import Reward
from neuron_po.runs.history import History
from neuron_po.training.outputs import Outputs
from neuron_po.training.reference import MovingReference
from neuron_po.training.rollouts import Group, minibatch_of, roll_out
from neuron_po.training.steps import Steps, Taken
from neuron_po.training.user_functions import trainer_state

# The second number of a seed.
_TRAINING, _EVALUATION = 0, 1


class OnPolicySteps(Steps):
    def __init__(
        self,
        schedule: Schedule,
        learner: Learner,
        reward: Reward,
        outputs: Outputs,
        moving: MovingReference | None = None,
        own_loss: OwnLoss | None = None,
    ) -> None:
        super().__init__(schedule, learner, None, moving, own_loss)
        self.reward, self.outputs = reward, outputs
        self._sampled: tuple[list[Group], Metrics, Minibatch | None] | None = None

    @property
    def can_save(self) -> bool:
        """Not between two steps on the same answers, which only the policy before the first could sample again."""
        return self.learner.state.step % self.schedule.iterations == 0

    def train(self, number: int) -> Taken:
        if self._sampled is None or number % self.schedule.iterations == 0:
            self._sampled = self._sample(self.schedule[number].examples, _TRAINING, number)
        groups, metrics, batch = self._sampled
        if batch and self.moving:
            batch.reference = None
        outcome, grad_norm = self.take(batch, number)
        outcome.metrics |= metrics
        tokens = sum(
            len(group.line["prompt_ids"]) + sum(len(one.token_ids) for one in group.answers) for group in groups
        )
        return Taken(outcome, grad_norm, len(groups), tokens)

    def evaluate(self) -> Outcome:
        """Every evaluation draws the same random numbers, so that a change in its reward is the policy's."""
        outcomes = []
        for place, step in enumerate(self.schedule.evaluation()):
            _, metrics, batch = self._sample(step.examples, _EVALUATION, place)
            outcomes.append(self.learner.evaluate(batch, self.own_loss) if batch else Outcome.empty())
            outcomes[-1].metrics |= metrics
        outcome = Outcome.joined(outcomes)
        outcome.metrics["loss"] = outcome.loss, 1.0
        return outcome

    def held_out_cost(self, outcome: Outcome) -> float:
        total, count = outcome.metrics["reward"]
        return -total / (count or 1)

    def note_evaluation(self, history: History, outcome: Outcome) -> None:
        """The logged steps' answers stand in the report in place of the worst held-out examples."""

    def note_logged(self, history: History) -> None:
        if self._sampled and self.learner.ranks.is_main:
            lines = [group.line for group in self._sampled[0]]
            self.outputs.keep_rollouts(history.step, lines)
            note_rollouts(history.insights, history.step, lines)

    def _sample(self, numbers: np.ndarray, purpose: int, place: int) -> tuple[list[Group], Metrics, Minibatch | None]:
        learner, schedule = self.learner, self.schedule
        state = trainer_state(schedule, learner.state.step)
        seed = [schedule.settings.seed, purpose, place]
        groups, metrics = roll_out(learner, self.reward, schedule.examples, numbers, seed, state)
        if batch := minibatch_of(groups, schedule.examples, learner.job):
            # By this batch alone, so that a resumed run weighs the classes as an unbroken one does.
            learner.objective.prepare(batch.labels, batch.weights)
        return groups, metrics, batch
