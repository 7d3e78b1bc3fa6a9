"""The `loss` section: which loss belongs to which objective, and which options each one reads."""

from typing import Annotated, Any, Literal

from pydantic import Field

from neuron_po.job.fields import AnyCase, NotNegative, OneOrMany, Positive, Section, Share

WITH_REFERENCE = (
    *("sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"),
    *("apo_zero", "apo_down", "discopop", "sigmoid_norm"),
)
WITHOUT_REFERENCE = ("orpo", "simpo", "cpo")
# The first of each is the default.
LOSSES = {
    "dpo": (*WITH_REFERENCE, "sft", *WITHOUT_REFERENCE),
    "kto": ("kto", "apo_zero_unpaired"),
    "reward": ("bradley_terry", "regression"),
    "sft": ("nll",),
}
# option: (the losses that read it, its default, the value that means "off" and so suits any loss)
OPTIONS: dict[str, tuple[tuple[str, ...], Any, Any]] = {
    "beta": ((*WITH_REFERENCE, *WITHOUT_REFERENCE, *LOSSES["kto"], "sft"), 0.1, None),
    "label_smoothing": (("sigmoid", "robust", "exo_pair", "simpo", "cpo"), 0.0, 0.0),
    "ld_alpha": (WITH_REFERENCE, 1.0, 1.0),
    "discopop_tau": (("discopop",), 0.05, None),
    "simpo_gamma": (("simpo",), 0.5, None),
    "cpo_alpha": (("cpo", "simpo"), 0.0, 0.0),
    "desirable_weight": (LOSSES["kto"], 1.0, 1.0),
    "undesirable_weight": (LOSSES["kto"], 1.0, 1.0),
    "center_rewards_coefficient": (("bradley_terry",), 0.0, 0.0),
}
DEFAULTS_BY_LOSS = {("label_smoothing", "exo_pair"): 1e-3, ("cpo_alpha", "cpo"): 1.0}


class Loss(Section):
    type: Annotated[list[Annotated[str, AnyCase]], OneOrMany, Field(min_length=1)] | None = None
    """A loss of the job's type or, for `dpo`, a list of them. Default: sigmoid, kto, bradley_terry or nll."""
    loss_weights: list[NotNegative] | None = None
    """One weight for each loss in `type`. Default: 1 each."""
    beta: Positive | None = None
    """How tightly the policy is held to the reference. Default: 0.1."""
    label_smoothing: Annotated[NotNegative, Field(lt=0.5)] | None = None
    """The chance that a pair's label is wrong. Default: 0; for exo_pair, 0.001."""
    ld_alpha: Share | None = None
    """The weight of the longer answer's tokens past the shorter one's length. Default: 1."""
    discopop_tau: Positive | None = None
    """DiscoPOP's temperature. Default: 0.05."""
    simpo_gamma: NotNegative | None = None
    """SimPO's target margin. Default: 0.5."""
    cpo_alpha: NotNegative | None = None
    """The weight of the SFT term. Default: 1 for cpo, 0 for simpo."""
    desirable_weight: Positive | None = None
    """KTO's weight for desirable answers. Default: 1."""
    undesirable_weight: Positive | Annotated[Literal["auto"], AnyCase] | None = None
    """KTO's weight for undesirable answers; `auto` balances the classes. Default: 1."""
    center_rewards_coefficient: NotNegative | None = None
    """A reward model's penalty on the squared sum of a pair's rewards. Default: 0."""

    def option(self, name: str, losses: list[str]) -> Any:
        if (value := getattr(self, name)) is not None:
            return value
        special = (DEFAULTS_BY_LOSS[name, loss] for loss in losses if (name, loss) in DEFAULTS_BY_LOSS)
        return next(special, OPTIONS[name][1])

    def check(self, objective: str, losses: list[str]) -> None:
        for loss in losses:
            if loss in ("aot", "aot_unpaired"):
                raise ValueError(f"loss.type: {loss} is not supported: it sorts a whole step, which packing splits")
            if loss not in LOSSES[objective]:
                raise ValueError(f"loss.type: {objective} has no loss {loss!r}; use {', '.join(LOSSES[objective])}")
        if len(losses) > 1 and objective != "dpo":
            raise ValueError(f"loss.type: {objective} takes one loss, not a list")
        if self.loss_weights is not None and (len(self.loss_weights) != len(losses) or not any(self.loss_weights)):
            raise ValueError(f"loss.loss_weights: needs {len(losses)} weight(s), one a loss, and not all zero")
        for name, (readers, _, off) in OPTIONS.items():
            if getattr(self, name) not in (None, off) and not set(readers) & set(losses):
                raise ValueError(f"loss.{name}: has no effect on the {' + '.join(losses)} loss; remove it")
        if "exo_pair" in losses and self.label_smoothing == 0:
            raise ValueError("loss.label_smoothing: exo_pair takes its logarithm, so it must be above 0")
