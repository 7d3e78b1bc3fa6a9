"""The `train` section."""

import math
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from neuron_po.errors import Refused
from neuron_po.job.fields import (
    AnyCase,
    Auto,
    Count,
    Fraction,
    NotNegative,
    Number,
    OneOrMany,
    Positive,
    Section,
    Share,
    Whole,
)

SCHEDULES = Literal["cosine", "cosine_with_min_lr", "linear", "constant", "constant_with_warmup"]
ENTRIES_IN_A_CURVE = 20
AUTO_WARMUP_RATIO, AUTO_WARMUP_FROM_STEPS, AXOLOTL_WARMUP_STEPS = 0.03, 100, 100
ShareOfRun = Annotated[Positive, Field(lt=1)]
Interval = Count | ShareOfRun | Annotated[Literal["epoch"], AnyCase]


class Intervals(NamedTuple):
    """Steps between log entries, evaluations and checkpoints. None means only at the end."""

    logging: int
    eval: int | None
    save: int | None


class SchedulerOptions(Section):
    min_lr: NotNegative | None = None
    """The learning rate that `cosine_with_min_lr` ends at."""
    min_lr_rate: Share | None = None
    """The same, as a share of `learning_rate`."""


class Train(Section):
    batch_size: Count = 32
    """Examples in an optimizer step, over all devices. With `reward`, prompts."""
    batch_tokens: Count | None = None
    """In place of `batch_size`: a step has as many examples as hold this many tokens, on average."""
    num_train_epochs: Annotated[Positive, Field(le=10_000)] = 1
    """Passes over the data; may be a fraction."""
    max_steps: Annotated[Count, Field(le=10_000_000)] | None = None
    """Optimizer steps; wins over `num_train_epochs`."""
    learning_rate: Annotated[NotNegative, Field(le=1)] = 5e-5
    """The peak learning rate. For `sft` the default is 3e-4."""
    lr_scheduler_type: Annotated[SCHEDULES, AnyCase] = "cosine"
    """cosine, cosine_with_min_lr, linear, constant or constant_with_warmup, as in transformers."""
    lr_scheduler_kwargs: SchedulerOptions = Field(default_factory=SchedulerOptions)
    warmup_ratio: Share | Auto = "auto"
    """The share of steps that warm up. `auto`: 0.03, and none in a run of under 100 steps."""
    warmup_steps: Whole | ShareOfRun | None = None
    """Steps that warm up, instead of `warmup_ratio`. Below 1, a share of the run."""
    warmup_rule: Annotated[Literal["transformers", "axolotl"], AnyCase] = "transformers"
    """`axolotl` rounds `warmup_ratio` down, and its `auto` is 0.03, up to 100 steps."""
    weight_decay: NotNegative = 0.0
    """AdamW's weight decay."""
    adam_beta1: Fraction = 0.9
    """AdamW's first decay rate."""
    adam_beta2: Fraction = 0.999
    """AdamW's second decay rate."""
    adam_epsilon: Positive = 1e-8
    """AdamW's epsilon."""
    max_grad_norm: NotNegative | None = 1.0
    """The gradient is clipped to this norm; 0 or null turns clipping off."""
    gradient_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""
    disable_dropout: bool = True
    """Turn the model's own dropout off. `lora.dropout` is not affected."""
    shuffle: bool = True
    """Draw a new order for each epoch."""
    seed: Annotated[int, Field(ge=0, lt=2**32), Number] = 0
    """Seeds the order, new weights and dropout."""
    logging_steps: Interval | None = None
    """Steps between log entries; or a share of the run, below 1; or `epoch`. Default: 10, or fewer in a short run."""
    eval_steps: Interval | None = None
    """The same, between evaluations. Default: only at the end."""
    save_steps: Interval | None = 500
    """The same, between checkpoints."""
    save_minutes: Positive | None = 15
    """Minutes between checkpoints."""
    save_total_limit: Count | None = 2
    """Checkpoints to keep; null keeps all."""
    load_best_model_at_end: bool = False
    """Export the adapter that had the lowest `eval_loss`. Needs `eval_steps`."""
    early_stopping_patience: Count | None = None
    """Stop after this many evaluations without a lower `eval_loss`. Needs `eval_steps`."""
    generate_during_eval: bool = False
    """Log sampled answers to held-out prompts at each evaluation."""
    report_to: Annotated[list[Annotated[Literal["tensorboard", "wandb", "mlflow", "none"], AnyCase]], OneOrMany] = (
        Field(default_factory=list)
    )
    """Trackers: tensorboard, wandb, mlflow."""

    def intervals(self, steps: int, steps_per_epoch: int) -> Intervals:
        """The `*_steps` keys in whole steps, for a run of `steps`."""

        def in_steps(interval: Interval | None) -> int | None:
            if interval is None:
                return None
            return steps_per_epoch if interval == "epoch" else _whole_steps(interval, steps)

        logging = in_steps(self.logging_steps) or min(10, max(1, steps // ENTRIES_IN_A_CURVE))
        return Intervals(logging, in_steps(self.eval_steps), in_steps(self.save_steps))

    def warmup(self, steps: int) -> int:
        """How many of a run's `steps` warm up."""
        if self.warmup_steps is not None:
            return _whole_steps(self.warmup_steps, steps)
        if self.lr_scheduler_type == "constant":
            return 0
        is_auto = self.warmup_ratio == "auto"
        exact = steps * (AUTO_WARMUP_RATIO if is_auto else float(self.warmup_ratio))
        if self.warmup_rule == "axolotl":
            count = min(int(exact), AXOLOTL_WARMUP_STEPS) if is_auto else int(exact)
            return 2 if count == 1 else count
        return 0 if is_auto and steps < AUTO_WARMUP_FROM_STEPS else math.ceil(exact)

    def require_learning(self, steps: int) -> None:
        """Refuse a run of `steps` in which no step has a learning rate above 0."""
        if self.learning_rate == 0:
            raise Refused("train.learning_rate: at 0 nothing trains. Raise it.")
        if steps == 1 and self.warmup(steps):
            key = "warmup_steps" if self.warmup_steps else "warmup_ratio"
            raise Refused(
                f"train.{key}: the run's only step would warm up at a learning rate of 0, so nothing trains. "
                f"Set train.{key}=0, or lower train.batch_size."
            )

    @property
    def scheduler_options(self) -> dict[str, float]:
        """For transformers' `get_scheduler`. The floor is a share, so it holds whatever the optimizer's own rate."""
        options = self.lr_scheduler_kwargs
        if options.min_lr is not None:
            return {"min_lr_rate": options.min_lr and options.min_lr / self.learning_rate}
        return options.model_dump(exclude_none=True)

    @property
    def idle_keys(self) -> list[str]:
        """Keys that choose among evaluations, in a run that has only its last one."""
        choosing = ("load_best_model_at_end", "early_stopping_patience")
        return [key for key in choosing if getattr(self, key) and self.eval_steps is None]

    def check_floor(self) -> None:
        """Raise ValueError for a lowest rate that does not suit the schedule. The job first settles the peak rate."""
        floors = self.lr_scheduler_kwargs.model_dump(exclude_none=True)
        if self.lr_scheduler_type == "cosine_with_min_lr" and len(floors) != 1:
            raise ValueError("train.lr_scheduler_kwargs: cosine_with_min_lr needs one of min_lr and min_lr_rate")
        if self.lr_scheduler_type != "cosine_with_min_lr" and floors:
            raise ValueError(
                f"train.lr_scheduler_kwargs: has no effect on {self.lr_scheduler_type}; use cosine_with_min_lr"
            )
        if floors.get("min_lr", 0) > self.learning_rate:
            raise ValueError("train.lr_scheduler_kwargs.min_lr: is above train.learning_rate")

    @model_validator(mode="after")
    def _step_has_one_size(self) -> Self:
        # A resolved job holds every key, so the default counts as not given.
        if self.batch_tokens and self.batch_size != type(self).model_fields["batch_size"].default:
            raise ValueError("give batch_size or batch_tokens, not both")
        return self

    @model_validator(mode="after")
    def _warmup_is_used(self) -> Self:
        ratio = 0 if self.warmup_ratio == "auto" else self.warmup_ratio
        if self.lr_scheduler_type == "constant" and (ratio or self.warmup_steps):
            key = "warmup_ratio" if ratio else "warmup_steps"
            raise ValueError(f"{key} has no effect on lr_scheduler_type constant; use constant_with_warmup")
        if ratio and self.warmup_steps is not None:
            raise ValueError("give warmup_ratio or warmup_steps, not both")
        return self


def _whole_steps(value: float, steps: int) -> int:
    """As in transformers, a value below 1 is a share of the run, rounded up."""
    return math.ceil(steps * value) if value < 1 else int(value)
