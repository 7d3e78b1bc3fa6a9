"""What an objective declares: its options, the data it takes, the passes it needs, its loss and its metrics."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from neuron_po.objectives.answers import Answers, Hyperparameters, Metrics

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

FUNCTION = "function"
"""Stands for a loss's name where the user wrote the loss."""
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]


@dataclass(frozen=True)
class Option:
    """A key under `loss`."""

    kind: Any
    """Its type, for pydantic."""
    description: str
    default: Any
    read_by: Collection[str]
    """The losses that it has an effect on."""
    off: Any = None
    """The value that has no effect, and so suits any loss."""
    default_by_loss: Mapping[str, Any] = field(default_factory=dict)


def beta_option(losses: Collection[str]) -> Option:
    description = "How tightly the policy is held to the reference. Default: 0.1; for grpo 0, and for its rloo 0.05."
    return Option(NotNegative, description, default=0.1, read_by=(*losses, FUNCTION))


@dataclass(frozen=True)
class Takes:
    """The data that an objective reads."""

    answers: Literal[1, 2] = 1
    """2 stands for a pair or a ranking."""
    value: Literal["label", "score", "margin"] | None = None
    """The role of the column that becomes `Answers.labels`."""
    splits_pairs: bool = False
    """A pair is read as two examples, labelled 1 and 0."""
    every_turn: bool = False
    """All of a conversation's assistant turns are the answer, and a bare text is one too."""
    whole_groups: bool = False
    """An example is all of a prompt's sampled answers with their rewards, also where those are equal."""
    overlong: Literal["truncate", "drop"] = "truncate"

    @property
    def roles(self) -> set[str]:
        """The column roles that it reads, of those that only some objectives do."""
        roles = {"response"} if self.answers == 1 else set()
        if self.answers == 2 or self.splits_pairs:
            roles |= {"chosen", "rejected"}
        return roles | {self.value} if self.value else roles


class Objective:
    description: ClassVar[str]
    """Completes "Tuned on ..." in a model card."""
    loss_names: ClassVar[tuple[str, ...]]
    """The first is the default."""
    options: ClassVar[Mapping[str, Option]] = {}
    default_learning_rate: ClassVar[float] = 5e-5
    combines_losses: ClassVar[bool] = False
    is_reward_model: ClassVar[bool] = False
    """True for a model whose head gives one number, read at an answer's last token."""
    needs_reward: ClassVar[bool] = False
    """True if it trains only on the model's own answers."""
    scores_at_sampling_temperature: ClassVar[bool] = False
    remedy_for_falling_logps: ClassVar[str] = ""
    remedy_for_length_bias: ClassVar[str] = ""

    def __init__(
        self, given: Mapping[str, Any], roles: Collection[str] = (), answers: int = 2, max_new_tokens: int = 0
    ) -> None:
        """`given` is the job's `loss` section, `roles` those in `dataset.columns`, and `answers` `dataset.answers`."""
        self.given, self.max_new_tokens = given, max_new_tokens
        self.losses: list[str] = [FUNCTION] if given.get("function") else given.get("type") or [self.default(roles)]
        self.takes = self.data_taken(roles)
        self.answers = answers if self.takes.answers == 2 else 1
        """The most answers in one example."""

    def default(self, roles: Collection[str]) -> str:
        return self.loss_names[0]

    def data_taken(self, roles: Collection[str]) -> Takes:
        return Takes()

    def option(self, name: str) -> Any:
        """Its value, or None if it is another objective's."""
        if (option := self.options.get(name)) is None:
            return None
        if self.given.get(name) is not None:
            return self.given[name]
        special = (option.default_by_loss[loss] for loss in self.losses if loss in option.default_by_loss)
        return next(special, option.default)

    def reads(self, name: str) -> bool:
        return name in self.options and not set(self.options[name].read_by).isdisjoint(self.losses)

    def reported_options(self) -> dict[str, Any]:
        """The options that have an effect on this job."""
        values = {name: self.option(name) for name in self.options if self.reads(name)}
        return {name: value for name, value in values.items() if value != self.options[name].off}

    def check(self) -> None:
        """Raise ValueError, naming the key, for options that do not go together."""
        if self.reads("beta") and self.option("beta") == 0:
            raise ValueError("loss.beta: must be above 0")

    @property
    def needs_reference(self) -> bool:
        return not self.is_reward_model and self.losses == [FUNCTION]

    @property
    def needs_baseline(self) -> bool:
        """Whether each step first scores its prompts with one another's answers, for `Answers.baseline`."""
        return False

    @property
    def couples_examples(self) -> bool:
        """Such a loss needs a whole step at once, so it runs on the host."""
        return self.losses == [FUNCTION]

    @property
    def reads_tokens(self) -> bool:
        """Whether the loss reads `Answers.token_logps`, which only the host has."""
        return self.losses == [FUNCTION]

    @property
    def is_linear_on_policy(self) -> bool:
        """Whether, on answers that the policy has just written, the gradient is known before they are scored."""
        return False

    def has_gradient(self, answers: Answers) -> Tensor:
        """[examples], before any scores. An example that has none is not run through the model."""
        return answers.present.any(1)

    @property
    def iterations(self) -> int:
        """The steps that train on each batch in turn."""
        return 1

    @property
    def needs_collision(self) -> bool:
        return False

    @property
    def tail_weight(self) -> float:
        """The weight, in `Answers.score`, of an answer's tokens past the length of its example's shortest."""
        return 1.0

    @property
    def reference_sync(self) -> tuple[int, float] | None:
        """Every so many steps, the reference moves this share of the way to the policy."""
        return None

    def graph_choices(self) -> list[str]:
        """Whatever, besides the losses' names, changes the operations in `token_scores` or `example_losses`."""
        return []

    def prepare(self, labels: np.ndarray, weights: np.ndarray) -> list[str]:
        """See all training examples before the first step. Returns warnings."""
        return []

    def hyperparameters(self, answers: Answers) -> dict[str, float]:
        """The numbers that a step's loss reads. `answers` is the whole step's, before it has any scores."""
        numbers = {name: self.option(name) for name, option in self.options.items() if type(option.default) is float}
        # The step's loss is a mean over examples, so this factor turns a sum over tokens into the mean over tokens.
        tokens = float((answers.weights * self.imitated_tokens(answers)).sum())
        return numbers | {"examples_per_token": float(answers.weights.sum()) / (tokens or 1)}

    def imitated_tokens(self, answers: Answers) -> Tensor:
        """[examples]: the tokens that a likelihood term covers."""
        return answers.tokens[:, 0]

    def token_scores(self, logps: Tensor) -> Tensor:
        """What each token adds to `Answers.score`."""
        return logps

    def example_losses(self, answers: Answers, hyper: Hyperparameters) -> Tensor:
        """[examples]. Their weighted mean is the step's loss. The device and the host both run this."""
        raise NotImplementedError

    def metrics(self, answers: Answers, hyper: Hyperparameters) -> Metrics:
        return {}

    def rewards(self, answers: Answers, hyper: Hyperparameters) -> Tensor:
        """[examples, answers]: what the model thinks that each answer is worth."""
        return answers.score

    def margins(self, answers: Answers, hyper: Hyperparameters) -> Tensor:
        """[examples]: how right the model is about each; the report shows the lowest."""
        return answers.score[:, 0] / answers.tokens[:, 0]

    def accuracies(self, answers: Answers, hyper: Hyperparameters) -> Tensor | None:
        """[examples], from 0 to 1, where the objective has a right and a wrong."""
        return None

    def answer_names(self, label: float, count: int) -> list[str]:
        """What to call an example's answers."""
        if count <= 2:
            return ["answer"] if count == 1 else ["chosen", "rejected"]
        return [f"answer {number + 1}" for number in range(count)]
