"""The typed job. docs/job.md and the JSON Schema are made from these classes."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from neuron_po.job.data import Data
from neuron_po.job.fields import AnyCase, Auto, Count, Fraction, OneOrMany, Positive, Section, Text, Whole
from neuron_po.job.loss import OPTIONS, Loss, check_loss
from neuron_po.job.on_policy import Rewards, Rollout
from neuron_po.job.train import Train
from neuron_po.objectives import OBJECTIVES, Objective

JOB_FORMAT = 2
ADAPTER_LAYOUT = ("rank", "alpha", "target_modules", "expert_rank")
"""The keys of `lora` that a start adapter settles."""
MIN_ROW, MAX_BATCH_TOKENS, MAX_CONTEXT_ROWS = 16, 1 << 20, 1024

Target = Literal["auto", "trn1", "trn2", "trn1.2xlarge", "trn1.32xlarge", "trn2.3xlarge", "trn2.48xlarge"]


class Lora(Section):
    rank: Annotated[Count, Field(le=1024)] = 16
    """The adapter's rank."""
    alpha: Positive = 32
    """The update is scaled by alpha / rank."""
    dropout: Fraction = 0.0
    """Dropout on the adapter's input."""
    target_modules: Text | Annotated[list[Text], Field(min_length=1)] = "auto"
    """`auto` (every linear layer but the head, and routed experts), or layer names, also `embed_tokens`, `lm_head`."""
    expert_rank: Auto | Annotated[Whole, Field(le=1024)] = "auto"
    """The rank on routed experts; 0 leaves them frozen. `auto`: `rank` over the experts a token takes, at least 1."""
    trainable_tokens: Auto | list[Text | Whole] = "auto"
    """Tokens, as text or ids, whose embedding rows train. `auto`: those of a named template."""


class Reference(Section):
    model: Text | None = None
    """The reference's model. Default: the job's."""
    adapter: Text | None = None
    """The reference's adapter. Default: none."""


def _registered(name: str) -> str:
    if name not in OBJECTIVES:
        for kind, objective in OBJECTIVES.items():
            if name in objective.loss_names:
                raise ValueError(f"{name} is a loss: write type: {kind}, with loss.type: {name}")
        *others, last = map(repr, OBJECTIVES)
        raise ValueError(f"should be {', '.join(others)} or {last}")
    return name


class Job(Section):
    """A neuron-po job."""

    format_version: Annotated[int, Field(ge=1, strict=True)] = JOB_FORMAT
    """A job of version 1 keeps that version's defaults."""
    type: Annotated[str, AnyCase, AfterValidator(_registered), Field(json_schema_extra={"enum": [*OBJECTIVES]})]
    """dpo, kto, sft, grpo, or reward for a reward model."""
    model: Text
    """A hub id or a folder, with safetensors weights."""
    adapter: Text | None = None
    """A PEFT adapter to continue from. It is part of the reference, and brings its tokenizer and LoRA layout."""
    ignore_files: Annotated[list[Text], OneOrMany] = Field(default_factory=list)
    """Files and tensors of the model or the adapter that may go unused, as shell patterns."""
    reference: Reference | None = None
    """Score the reference with these instead, before the policy loads."""
    output_dir: Text = ""
    """Where the run is written. Default: `runs/TYPE`."""
    dataset: Data = Field(default_factory=Data)
    reward: Rewards | None = None
    """Train on the model's own answers, scored by this: a source, or a list of them. See docs/rewards.md."""
    rollout: Rollout | None = None
    shape: tuple[Count, Count] = (1, 1024)
    """A device batch's rows, and each row's tokens. A row packs several examples."""
    context: Annotated[Count, Field(le=MAX_BATCH_TOKENS)] | None = None
    """Where graphs are compiled: the most tokens in a prompt and all its answers, in whole rows. Default: one row."""
    scored_tokens: Count | None = None
    """Where graphs are compiled: the most answer tokens in a row, since only they need logits. `plan` advises it."""
    packing: bool = True
    """false puts one example in a row."""
    loss: Loss = Field(default_factory=Loss)
    lora: Lora = Field(default_factory=Lora)
    train: Train = Field(default_factory=Train)
    backend: Annotated[Literal["auto", "cpu", "cuda", "xla", "neuron"], AnyCase] = "auto"
    """auto, cpu, cuda, xla (trn1) or neuron (Trn2, Trn3)."""
    target: Annotated[Target, AnyCase] = "auto"
    """The chip or the instance to plan and compile for, such as trn1 or trn1.32xlarge."""
    precision: Annotated[Literal["auto", "bfloat16", "float32"], AnyCase] = "auto"
    """bfloat16 or float32; auto is bfloat16 where the device is fast at it."""
    quantization: Annotated[Literal["nf4", "int8"], AnyCase] | None = None
    """`nf4` or `int8`, for the frozen weights. A bitsandbytes checkpoint stays as saved."""
    compile: Auto | bool = "auto"
    """Use torch.compile. auto: only on `neuron`."""
    replay: Auto | bool = "auto"
    """On `xla`, trace each program once and replay it. auto: unless there is dropout."""
    compiler_flags: list[Text] = Field(default_factory=list)
    """Further flags for neuronx-cc, such as `-O1`."""
    world_size: Auto | Annotated[Count, Field(le=65_536)] = "auto"
    """Processes. auto: torchrun's, else every local accelerator (CPU: 1)."""
    tensor_parallel_size: Auto | Count = "auto"
    """Processes that share one copy of the model; the others are data parallel."""
    cache_dir: Text | None = None
    """The compile cache. Default: NEURON_COMPILE_CACHE_URL, else compile_cache."""
    cache_remote: Text | None = None
    """A folder, s3://bucket/prefix or hf://owner/repo: pulled from on a miss, pushed to on request."""
    packaging: Annotated[Literal["adapter", "merged_model", "model_and_adapter"], AnyCase] = "adapter"
    """adapter, merged_model or model_and_adapter."""
    merged_dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], AnyCase] = "auto"
    """The dtype of a merged export. auto: the base checkpoint's."""

    @field_validator("lora", mode="before")
    @classmethod
    def _lora_cannot_be_off(cls, value: Any) -> Any:
        if not isinstance(value, dict | Lora):
            raise ValueError("every run trains a LoRA, and full fine-tuning is not supported; give keys, or remove it")
        return value

    @property
    def objective(self) -> Objective:
        """A new one at each call."""
        answers = self.sampling.n if self.reward else self.dataset.answers or 2
        return OBJECTIVES[self.type](vars(self.loss), self.dataset.roles, answers, self.sampling.max_new_tokens)

    @property
    def sampling(self) -> Rollout:
        """`rollout`, or its defaults. `rollout` itself is None in a job that has neither it nor `reward`."""
        return self.rollout or Rollout()

    @property
    def losses(self) -> list[str]:
        return self.objective.losses

    def loss_option(self, name: str) -> Any:
        value = self.objective.option(name)
        return OPTIONS[name].default if value is None else value

    @property
    def answers(self) -> int:
        """The most answers in one example."""
        return self.objective.answers

    @property
    def needs_reference(self) -> bool:
        return self.objective.needs_reference

    @property
    def has_dropout(self) -> bool:
        return self.lora.dropout > 0 or not self.train.disable_dropout

    @property
    def replays(self) -> bool:
        return bool(self.replay) and not self.has_dropout

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        self._fill("output_dir", f"runs/{self.type}")
        if self.reward and self.rollout is None:
            self.__dict__["rollout"] = Rollout()
        objective = self.objective
        self.train._fill("learning_rate", objective.default_learning_rate)
        self.train.check_floor()
        self._check_sampling(objective)
        check_loss(self.loss, objective, self.type)
        rows, tokens = self.shape
        if tokens < MIN_ROW or rows * tokens > MAX_BATCH_TOKENS:
            raise ValueError(f"shape: a row holds at least {MIN_ROW} tokens, and a batch at most {MAX_BATCH_TOKENS}")
        if self.context and (self.context % tokens or self.context > MAX_CONTEXT_ROWS * tokens):
            raise ValueError(f"context: must be 1 to {MAX_CONTEXT_ROWS} times the {tokens} tokens of a row in `shape`")
        if self.scored_tokens and (self.scored_tokens > tokens or (self.context or tokens) > tokens):
            raise ValueError("scored_tokens: must be at most a row of `shape`, with no longer `context`; or null")
        if self.reference and not objective.needs_reference:
            raise ValueError(f"reference: the {' + '.join(self.losses)} loss uses no reference; remove it")
        if self.reference and objective.reference_sync:
            raise ValueError("loss.sync_ref_model: moves the policy's own start adapter, so remove `reference`")
        if objective.is_reward_model and self.train.generate_during_eval:
            raise ValueError("train.generate_during_eval: a reward model writes no text; remove it")
        if self.replay is True and self.has_dropout:
            raise ValueError("replay: would repeat one dropout mask; set lora.dropout=0, or replay=false")
        self.dataset.check(objective.takes, self.losses[0])
        return self

    def _check_sampling(self, objective: Objective) -> None:
        if objective.is_reward_model and self.rollout:
            raise ValueError(f"{'reward' if self.reward else 'rollout'}: a reward model writes no text; remove it")
        if not self.reward:
            if objective.needs_reward:
                raise ValueError(f"reward: is required, since {self.type} trains on the model's own scored answers")
            return
        if self.dataset.answers not in (None, self.sampling.n):
            raise ValueError("dataset.answers: with `reward`, rollout.n says how many there are; remove it")
        if self.dataset.max_completion_length:
            raise ValueError("dataset.max_completion_length: with `reward`, the limit is rollout.max_new_tokens")
        if self.sampling.n < 2 and objective.takes.value != "label":
            raise ValueError("rollout.n: a reward compares a prompt's answers, so sample at least 2")
        if self.sampling.temperature == 0:
            raise ValueError("rollout.temperature: at 0 all of a prompt's answers are the same; raise it")
        if objective.takes.value == "label" and self.dataset.threshold is None:
            raise ValueError("dataset.threshold: is required with `reward`: the lowest reward that is desirable")
        if not any(entry.weight for entry in self.reward):
            raise ValueError("reward: every weight is 0")
