"""The typed job. docs/job.md and the JSON Schema are made from these classes."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, model_validator

from neuron_po.files import FORMAT_VERSION
from neuron_po.job.fields import (
    AnyCase,
    Count,
    Fraction,
    NotNegative,
    Number,
    OneOrMany,
    Positive,
    Section,
    Share,
    Text,
    Whole,
)
from neuron_po.job.loss import LOSSES, WITH_REFERENCE, Loss

NAMED_TEMPLATES = ("chatml", "llama_3", "zephyr", "gemma", "phi_3")
TEMPLATE_WORDS = ("auto", "model", "none", *NAMED_TEMPLATES)
SCHEDULES = Literal["cosine", "linear", "constant", "constant_with_warmup"]
MIN_ROW, MAX_BATCH_TOKENS = 16, 1 << 20

Auto = Annotated[Literal["auto"], AnyCase]
Role = Literal["prompt", "chosen", "rejected", "response", "label", "score", "margin", "messages"]
LabelValues = Annotated[list[StrictBool | int | float | str], OneOrMany]


class Source(Section):
    path: Text
    """A file, folder, glob or hub id."""
    name: Text | None = None
    """A hub data set's configuration."""
    split: Text | None = None
    """The split of a hub data set, a saved one, or a folder of split files."""
    revision: Text | None = None
    """A hub data set's branch, tag or commit."""


Sources = Text | Source | Annotated[list[Text | Source], Field(min_length=1)]


class Labels(Section):
    desirable: LabelValues
    """Label values that mean a good answer."""
    undesirable: LabelValues
    """Label values that mean a bad answer."""

    @model_validator(mode="after")
    def _classes_are_apart(self) -> Self:
        good, bad = ({str(value).strip().lower() for value in side} for side in (self.desirable, self.undesirable))
        if good & bad:
            raise ValueError(f"{', '.join(sorted(good & bad))} is in both classes")
        return self


class Data(Section):
    train: Sources | None = None
    """A file, folder, glob, hub id, `{path, name, split, revision}`, or a list of these."""
    eval: Annotated[Positive, Field(lt=1)] | Sources | None = Field(None, union_mode="left_to_right")
    """The same, or a fraction of `train` to hold out, split by prompt."""
    columns: dict[Role, Text] = Field(default_factory=dict)
    """Role to column. Roles: prompt, chosen, rejected, response, label, score, margin, messages."""
    labels: Labels | None = None
    """For labels that are not booleans, 0 or 1."""
    chat_template: Text = "auto"
    """auto, model, none, chatml, llama_3, zephyr, gemma, phi_3, or a Jinja file."""
    max_length: Annotated[Count, Field(ge=2)] | None = None
    """The most tokens in a prompt and one answer. Default: what the row holds."""
    max_prompt_length: Count | None = None
    """The most tokens in a prompt."""
    max_completion_length: Count | None = None
    """The most tokens in an answer."""
    truncation_mode: Annotated[Literal["keep_end", "keep_start"], AnyCase] = "keep_end"
    """Which end of a long prompt stays."""
    overlong: Annotated[Literal["truncate", "drop"], AnyCase] | None = None
    """What to do with an example that does not fit. Default: truncate; for `reward`, drop."""
    on_error: Annotated[Literal["refuse", "skip"], AnyCase] = "refuse"
    """`skip` drops and counts malformed rows."""
    num_proc: Count | None = None
    """Processes that tokenize. Default: one a core, up to 16."""


class Lora(Section):
    rank: Annotated[Count, Field(le=1024)] = 16
    """The adapter's rank."""
    alpha: Positive = 32
    """The update is scaled by alpha / rank."""
    dropout: Fraction = 0.0
    """Dropout on the adapter's input."""
    target_modules: Text | Annotated[list[Text], Field(min_length=1)] = "auto"
    """`auto` (every linear layer but the head), or layer names."""
    trainable_tokens: Auto | list[Text | Whole] = "auto"
    """Tokens, as text or ids, whose embedding rows train. `auto`: those of a named template."""


class Reference(Section):
    model: Text | None = None
    """The reference's model. Default: the job's."""
    adapter: Text | None = None
    """The reference's adapter. Default: none."""


class Train(Section):
    batch_size: Count = 32
    """Examples in an optimizer step, over all ranks."""
    num_train_epochs: Annotated[Positive, Field(le=10_000)] = 1
    """Passes over the data; may be a fraction."""
    max_steps: Annotated[Count, Field(le=10_000_000)] | None = None
    """Optimizer steps; wins over `num_train_epochs`."""
    learning_rate: Annotated[NotNegative, Field(le=1)] = 5e-5
    """The peak learning rate."""
    lr_scheduler_type: Annotated[SCHEDULES, AnyCase] = "cosine"
    """cosine, linear, constant or constant_with_warmup, as in transformers."""
    warmup_ratio: Share = 0.03
    """The share of steps that warm up."""
    warmup_steps: Whole | None = None
    """Steps that warm up, instead of `warmup_ratio`."""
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
    logging_steps: Count = 10
    """Steps between log entries."""
    eval_steps: Count | None = None
    """Steps between evaluations. Default: only at the end."""
    save_steps: Count | None = 500
    """Steps between checkpoints."""
    save_minutes: Positive | None = 15
    """Minutes between checkpoints."""
    save_total_limit: Count | None = 2
    """Checkpoints to keep; null keeps all."""
    load_best_model_at_end: bool = False
    """Export the adapter that had the lowest `eval_loss`."""
    early_stopping_patience: Count | None = None
    """Stop after this many evaluations without a lower `eval_loss`."""
    generate_during_eval: bool = False
    """Log sampled answers to held-out prompts at each evaluation."""
    report_to: Annotated[list[Annotated[Literal["tensorboard", "wandb", "mlflow", "none"], AnyCase]], OneOrMany] = (
        Field(default_factory=list)
    )
    """Trackers: tensorboard, wandb, mlflow."""

    @model_validator(mode="after")
    def _warmup_is_used(self) -> Self:
        ratio = self.warmup_ratio if "warmup_ratio" in self.model_fields_set else 0
        if self.lr_scheduler_type == "constant":
            if ratio or self.warmup_steps:
                key = "warmup_ratio" if ratio else "warmup_steps"
                raise ValueError(f"{key} has no effect on lr_scheduler_type constant; use constant_with_warmup")
            self.warmup_ratio = 0.0
        if self.warmup_steps is not None:
            if ratio:
                raise ValueError("give warmup_ratio or warmup_steps, not both")
            self.warmup_ratio = 0.0
        return self


class Job(Section):
    """A neuron-po job."""

    format_version: Count = FORMAT_VERSION
    """The version of this format; written into a run's job.yaml."""
    type: Annotated[Literal["dpo", "kto", "reward", "sft"], AnyCase]
    """dpo, kto, reward or sft."""
    model: Text
    """A hub id or a folder, with safetensors weights."""
    adapter: Text | None = None
    """A PEFT adapter to continue from. It is part of the reference, and its tokenizer and LoRA layout win."""
    reference: Reference | None = None
    """Score the reference with these instead, before the policy loads."""
    output_dir: Text = ""
    """Where the run is written. Default: runs/<type>."""
    dataset: Data = Field(default_factory=Data)
    shape: tuple[Count, Count] = (1, 1024)
    """Rows, and tokens in a row, of every device batch."""
    packing: bool = True
    """false puts one example in a row."""
    loss: Loss = Field(default_factory=Loss)
    lora: Lora = Field(default_factory=Lora)
    train: Train = Field(default_factory=Train)
    backend: Annotated[Literal["auto", "cpu", "cuda", "xla", "neuron"], AnyCase] = "auto"
    """auto, cpu, cuda, xla (trn1) or neuron (Trn2, Trn3)."""
    target: Annotated[Literal["auto", "trn1", "trn2"], AnyCase] = "auto"
    """The chip to plan and compile for: auto, trn1 or trn2."""
    precision: Annotated[Literal["auto", "bfloat16", "float32"], AnyCase] = "auto"
    """bfloat16 or float32; auto is bfloat16 where the device is fast at it."""
    compile: Auto | bool = "auto"
    """Use torch.compile. auto: only on `neuron`."""
    replay: bool = False
    """On `xla`, trace each program once and replay it. Not with dropout."""
    compiler_flags: list[Text] = Field(default_factory=list)
    """Further flags for neuronx-cc, such as `-O1`."""
    world_size: Auto | Annotated[Count, Field(le=65_536)] = "auto"
    """Ranks. auto: torchrun's, else every local accelerator (CPU: 1)."""
    tensor_parallel_size: Auto | Count = "auto"
    """Ranks that share one copy of the model; the others are data parallel."""
    cache_dir: Text | None = None
    """The compile cache. Default: NEURON_COMPILE_CACHE_URL, else compile_cache."""
    cache_remote: Text | None = None
    """A folder, s3://bucket/prefix or hf://owner/repo: pulled from on a miss, pushed to on request."""
    packaging: Annotated[Literal["adapter", "merged_model", "model_and_adapter"], AnyCase] = "adapter"
    """adapter, merged_model or model_and_adapter."""

    @property
    def losses(self) -> list[str]:
        if self.loss.type is None and self.type == "reward" and "score" in self.dataset.columns:
            return ["regression"]
        return self.loss.type or [LOSSES[self.type][0]]

    def loss_option(self, name: str) -> Any:
        return self.loss.option(name, self.losses)

    @property
    def answers(self) -> int:
        """Answers in one example."""
        return 2 if self.type == "dpo" or self.losses == ["bradley_terry"] else 1

    @property
    def needs_reference(self) -> bool:
        return self.type == "kto" or bool(set(self.losses) & set(WITH_REFERENCE))

    @property
    def needs_baseline(self) -> bool:
        return self.losses == ["kto"]

    @property
    def has_dropout(self) -> bool:
        return self.lora.dropout > 0 or not self.train.disable_dropout

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        self.output_dir = self.output_dir or f"runs/{self.type}"
        self.loss.check(self.type, self.losses)
        rows, tokens = self.shape
        if tokens < MIN_ROW or rows * tokens > MAX_BATCH_TOKENS:
            raise ValueError(f"shape: a row holds at least {MIN_ROW} tokens, and a batch at most {MAX_BATCH_TOKENS}")
        if self.reference and not self.needs_reference:
            raise ValueError(f"reference: the {' + '.join(self.losses)} loss uses no reference; remove it")
        if self.dataset.labels and self.type != "kto":
            raise ValueError("dataset.labels: only kto reads labels; remove it")
        if self.type == "reward" and self.train.generate_during_eval:
            raise ValueError("train.generate_during_eval: a reward model writes no text; remove it")
        if self.replay and self.has_dropout:
            raise ValueError("replay: would repeat one dropout mask; set lora.dropout=0, or replay=false")
        unused = set(self.dataset.columns) - self._roles()
        if unused:
            raise ValueError(f"dataset.columns.{min(unused)}: the {self.losses[0]} loss reads no such column")
        return self

    def _roles(self) -> set[str]:
        pair, single = {"chosen", "rejected"}, {"response"}
        by_loss = {"bradley_terry": pair | {"margin"}, "regression": single | {"score"}, "nll": single}
        roles = pair | single | {"label"} if self.type == "kto" else by_loss.get(self.losses[0], pair)
        return roles | {"prompt", "messages"}
