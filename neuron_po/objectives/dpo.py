"""DPO and its relatives: a pair or a ranking of answers."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from neuron_po.errors import Refused
from neuron_po.objectives.answers import Answers, Hyperparameters, Metrics, Pairs, better, gap, mean, per_token, worse
from neuron_po.objectives.base import FUNCTION, NotNegative, Objective, Option, Positive, Takes, beta_option
from neuron_po.objectives.pair_losses import PAIR_LOSSES, Pair

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

LOSSES = (*PAIR_LOSSES, "plackett_luce")
WITHOUT_REFERENCE = ("sft", "orpo", "simpo", "cpo")
WITH_REFERENCE = (*(name for name in LOSSES if name not in WITHOUT_REFERENCE), FUNCTION)
SORTING = ("aot", "aot_unpaired")
WITH_DIVERGENCE = ("sigmoid", "hinge", "ipo", "exo_pair", "robust", "discopop", "sigmoid_norm", "udpo", "plackett_luce")
OPTIONS = {
    "beta": beta_option(LOSSES),
    "label_smoothing": Option(
        Annotated[float, Field(ge=0, lt=0.5)],
        "The chance that a pair's label is wrong. Default: 0; for exo_pair, 0.001.",
        default=0.0,
        read_by=("sigmoid", "robust", "exo_pair", "udpo", "simpo", "cpo", *SORTING),
        off=0.0,
        default_by_loss={"exo_pair": 1e-3},
    ),
    "ld_alpha": Option(
        Annotated[float, Field(ge=0, le=1)],
        "The weight of the longer answer's tokens past the shorter one's length. Default: 1.",
        default=1.0,
        read_by=WITH_REFERENCE,
        off=1.0,
    ),
    "discopop_tau": Option(Positive, "DiscoPOP's temperature. Default: 0.05.", 0.05, read_by=("discopop",)),
    "simpo_gamma": Option(NotNegative, "SimPO's target margin. Default: 0.5.", 0.5, read_by=("simpo",)),
    "cpo_alpha": Option(
        NotNegative,
        "The weight of the SFT term. Default: 1 for cpo, 0 for simpo.",
        default=0.0,
        read_by=("cpo", "simpo"),
        off=0.0,
        default_by_loss={"cpo": 1.0},
    ),
    "f_divergence_type": Option(
        Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"],
        "reverse_kl (the default, and plain DPO), forward_kl, js_divergence or alpha_divergence.",
        default="reverse_kl",
        read_by=WITH_DIVERGENCE,
        off="reverse_kl",
    ),
    "f_alpha_divergence_coef": Option(
        float, "The alpha of alpha_divergence. Default: 0.5.", 0.5, read_by=WITH_DIVERGENCE, off=0.5
    ),
    "use_weighting": Option(
        bool,
        "WPO: weigh each pair by how likely the policy is to write it. Default: false.",
        default=False,
        read_by=[name for name in PAIR_LOSSES if name not in ("orpo", "simpo", "cpo")],
        off=False,
    ),
    "sft_per_answer": Option(
        bool,
        "Average the SFT term within each answer, then over answers. Default: false, one mean over the step.",
        default=False,
        read_by=("sft", "orpo", "cpo", "simpo"),
        off=False,
    ),
    "sync_ref_model": Option(
        bool,
        "TR-DPO: move the reference's adapter towards the policy's now and then. Default: false.",
        default=False,
        read_by=WITH_REFERENCE,
        off=False,
    ),
    "ref_model_sync_steps": Option(
        Annotated[int, Field(ge=1)], "Steps between those moves. Default: 512.", 512, read_by=WITH_REFERENCE, off=512
    ),
    "ref_model_mixup_alpha": Option(
        Annotated[float, Field(gt=0, le=1)],
        "The share of the way that each move goes. Default: 0.6.",
        default=0.6,
        read_by=WITH_REFERENCE,
        off=0.6,
    ),
}


class Dpo(Objective):
    description = "preference pairs"
    loss_names = LOSSES
    options = OPTIONS
    combines_losses = True
    remedy_for_falling_logps = "add an SFT term with loss.type=[sigmoid,sft]"
    remedy_for_length_bias = "use loss.type=sigmoid_norm or loss.ld_alpha=0.5"

    def data_taken(self, roles: Collection[str]) -> Takes:
        return Takes(answers=2)

    def check(self) -> None:
        super().check()
        changed = self.reported_options()
        if "exo_pair" in self.losses and self.option("label_smoothing") == 0:
            raise ValueError("loss.label_smoothing: exo_pair takes its logarithm, so it must be above 0")
        if "f_alpha_divergence_coef" in changed and self.option("f_divergence_type") != "alpha_divergence":
            raise ValueError("loss.f_alpha_divergence_coef: has no effect without f_divergence_type: alpha_divergence")
        if "f_divergence_type" in changed and (others := set(self.losses) - {*WITH_DIVERGENCE, "sft"}):
            raise ValueError(f"loss.f_divergence_type: is not defined for the {min(others)} loss; remove one of them")
        for name in ("ref_model_sync_steps", "ref_model_mixup_alpha"):
            if name in changed and not self.option("sync_ref_model"):
                raise ValueError(f"loss.{name}: has no effect without sync_ref_model: true")
        if self.answers > 2 and "ld_alpha" in changed:
            raise ValueError("loss.ld_alpha: is defined for pairs only; remove it, or set dataset.answers=2")
        if self.answers > 2 and self._uses(SORTING):
            raise ValueError("loss.type: the aot losses sort one pair for each example; set dataset.answers=2")
        if "use_weighting" in changed and self._uses(SORTING):
            raise ValueError("loss.use_weighting: the aot losses sort a step's pairs, so none has a weight; remove it")

    def _uses(self, losses: Collection[str]) -> bool:
        return any(loss in losses for loss in self.losses)

    @property
    def needs_reference(self) -> bool:
        return self._uses(WITH_REFERENCE)

    @property
    def couples_examples(self) -> bool:
        return self._uses((*SORTING, FUNCTION))

    @property
    def needs_collision(self) -> bool:
        return self.option("use_weighting")

    @property
    def tail_weight(self) -> float:
        return self.option("ld_alpha")

    @property
    def reference_sync(self) -> tuple[int, float] | None:
        if not self.option("sync_ref_model"):
            return None
        return self.option("ref_model_sync_steps"), self.option("ref_model_mixup_alpha")

    @property
    def divergence(self) -> str:
        # At alpha = 1 the formula is 0 / 0, and its limit is the reverse KL.
        at_limit = abs(self.option("f_alpha_divergence_coef") - 1) < 1e-6
        return "reverse_kl" if at_limit else self.option("f_divergence_type")

    def graph_choices(self) -> list[str]:
        return [self.divergence, *filter(self.option, ("use_weighting", "sft_per_answer"))]

    def prepare(self, labels: np.ndarray, weights: np.ndarray) -> list[str]:
        if self._uses(SORTING) and weights.min() != weights.max():
            raise Refused("loss.type: the aot losses sort a step's examples, so they cannot use examples' weights.")
        return []

    def hyperparameters(self, answers: Answers) -> dict[str, float]:
        weights = self.given.get("loss_weights") or [1.0] * len(self.losses)
        return super().hyperparameters(answers) | {f"weight {place}": weight for place, weight in enumerate(weights)}

    def imitated_tokens(self, answers: Answers) -> Tensor:
        return Pairs(answers.ranks).mean(better(answers.tokens))

    def example_losses(self, answers: Answers, hyper: Hyperparameters) -> Tensor:
        pair, pairs = Pair(answers, hyper, self.divergence, self.option("sft_per_answer")), Pairs(answers.ranks)
        terms = [hyper[f"weight {place}"] * self._loss(name, pair, pairs) for place, name in enumerate(self.losses)]
        return sum(terms[1:], terms[0])

    def _loss(self, name: str, pair: Pair, pairs: Pairs) -> Tensor:
        if name == "plackett_luce":
            return pairs.plackett_luce(pair.beta * pair.scores)
        losses = PAIR_LOSSES[name](pair)
        if self.needs_collision:
            # WPO, equation 2: the geometric mean over tokens of p(token) / sum of p^2.
            answers = pair.answers
            likelihood = ((answers.logp - answers.log_collision) / answers.tokens).detach().exp()
            losses = losses * better(likelihood) * worse(likelihood)
        return pairs.mean(losses)

    def rewards(self, answers: Answers, hyper: Hyperparameters) -> Tensor:
        averaged = not self.needs_reference and self._uses(("orpo", "simpo"))
        return hyper["beta"] * (answers.logp / answers.tokens if averaged else answers.log_ratio)

    def margins(self, answers: Answers, hyper: Hyperparameters) -> Tensor:
        return Pairs(answers.ranks).mean(gap(self.rewards(answers, hyper)))

    def accuracies(self, answers: Answers, hyper: Hyperparameters) -> Tensor:
        return Pairs(answers.ranks).mean(gap(self.rewards(answers, hyper)) > 0)

    def metrics(self, answers: Answers, hyper: Hyperparameters) -> Metrics:
        pairs, rewards = Pairs(answers.ranks), self.rewards(answers, hyper)
        result = {
            "rewards/accuracies": mean(self.accuracies(answers, hyper)),
            "rewards/margins": mean(self.margins(answers, hyper)),
            "entropy": per_token(answers.entropy, answers.tokens[answers.present]),
            "mean_token_accuracy": per_token(pairs.mean(better(answers.correct)), self.imitated_tokens(answers)),
        }
        for name, side in (("chosen", better), ("rejected", worse)):
            result[f"rewards/{name}"] = mean(pairs.mean(side(rewards)))
            result[f"logps/{name}"] = mean(pairs.mean(side(answers.score)))
            result[f"logits/{name}"] = per_token(pairs.mean(side(answers.logits)), pairs.mean(side(answers.tokens)))
        return result
