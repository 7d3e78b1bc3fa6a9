"""The `loss` section: the keys that all objectives share, and every objective's own options."""

from typing import Annotated, Any

from pydantic import Field, create_model

from neuron_po.job.fields import AnyCase, NotNegative, Number, OneOrMany, Section, Text
from neuron_po.job.on_policy import FUNCTION_IN_FILE
from neuron_po.objectives import OBJECTIVES, Objective

FROM_PYTHON = "python"
"""`loss.function` of a run whose loss was passed to `train`."""
OPTIONS = {name: option for objective in OBJECTIVES.values() for name, option in objective.options.items()}


class SharedKeys(Section):
    type: Annotated[list[Annotated[str, AnyCase]], OneOrMany, Field(min_length=1)] | None = None
    """A loss of the job's type or, for `dpo`, a list of them. Default: sigmoid, kto, bradley_terry or nll."""
    loss_weights: list[NotNegative] | None = None
    """One weight for each loss in `type`. Default: 1 each."""
    function: Text | None = None
    """A loss of your own, as `file.py:name`, in place of `type`."""
    router_aux_loss_coef: NotNegative | None = None
    """The weight of a mixture of experts' load-balancing loss. Default: the model's own."""


def _field(name: str) -> Any:
    option = OPTIONS[name]
    kind: Any = option.kind if option.kind is bool else Annotated[option.kind, AnyCase, Number]
    return kind | None, Field(None, description=option.description)


Loss: Any = create_model("Loss", __base__=SharedKeys, __module__=__name__, **{name: _field(name) for name in OPTIONS})


def check_loss(loss: SharedKeys, objective: Objective, name: str) -> None:
    """Every key that was given must have an effect. `name` is the job's type."""
    losses = objective.losses
    if loss.function and loss.function != FROM_PYTHON and not FUNCTION_IN_FILE.fullmatch(loss.function):
        raise ValueError("loss.function: write it as file.py:name")
    if loss.function and (loss.type or loss.loss_weights):
        raise ValueError(
            f"loss.{'type' if loss.type else 'loss_weights'}: a loss of your own takes its place; remove it"
        )
    for given in loss.type or ():
        if given not in objective.loss_names:
            raise ValueError(f"loss.type: {name} has no loss {given!r}; use {', '.join(objective.loss_names)}")
    if len(losses) > 1 and not objective.combines_losses:
        raise ValueError(f"loss.type: {name} takes one loss, not a list")
    if loss.loss_weights is not None and (len(loss.loss_weights) != len(losses) or not any(loss.loss_weights)):
        raise ValueError(f"loss.loss_weights: needs {len(losses)} weight(s), one a loss, and not all zero")
    for key, option in OPTIONS.items():
        if getattr(loss, key) not in (None, option.off) and not objective.reads(key):
            raise ValueError(f"loss.{key}: has no effect on the {' + '.join(losses)} loss; remove it")
    objective.check()
