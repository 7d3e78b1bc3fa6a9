"""Reward models: Bradley-Terry on pairs, or regression on a score."""

from torch import Tensor

from neuron_po.objectives.base import Answers, Knobs, Metrics, Objective, log_sigmoid, mean


class Reward(Objective):
    def losses(self, answers: Answers, knobs: Knobs) -> Tensor:
        if self.job.answers == 1:
            error = answers.score[:, 0] - answers.value
            return error * error
        chosen, rejected = answers.score.unbind(1)
        centre = chosen + rejected
        return knobs["center_rewards_coefficient"] * centre * centre - log_sigmoid(chosen - rejected - answers.value)

    def margins(self, answers: Answers, knobs: Knobs) -> Tensor:
        if self.job.answers == 1:
            return super().margins(answers, knobs)
        return answers.score[:, 0] - answers.score[:, 1]

    def metrics(self, answers: Answers, knobs: Knobs) -> Metrics:
        rewards = answers.score
        result = {"min_reward": mean(rewards.min()), "mean_reward": mean(rewards), "max_reward": mean(rewards.max())}
        if self.job.answers == 2:
            margins = self.margins(answers, knobs)
            result |= {"accuracy": mean(margins > 0), "margin": mean(margins)}
        return result
