"""The `dataset` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, StrictBool, field_validator, model_validator

from neuron_po.job.fields import AnyCase, Count, Number, OneOrMany, Positive, Section, Text
from neuron_po.objectives.base import Takes

NAMED_TEMPLATES = ("chatml", "llama_3", "zephyr", "gemma", "phi_3", "alpaca")
TEMPLATE_WORDS = ("auto", "model", "none", *NAMED_TEMPLATES)
MAX_ANSWERS = 64
TIE = "tie"
# Arguments of transformers' apply_chat_template, which would steer it and never reach the template.
RESERVED_VARIABLES = {
    *("conversation", "messages", "chat_template", "add_generation_prompt", "continue_final_message", "tokenize"),
    *("padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
    *("tokenizer_kwargs", "conversations", "self"),
}
Role = Literal[
    "prompt",
    "system",
    "context",
    "history",
    "messages",
    "text",
    "tools",
    "chosen",
    "rejected",
    "response",
    "responses",
    "scores",
    "ranks",
    "winner",
    "finish_reason",
    "label",
    "score",
    "margin",
    "weight",
    "train",
    "skip",
    "rated_turn",
    "reasoning",
    "rejected_reasoning",
]
RANKING_ROLES = {"responses", "scores", "ranks", "winner"}
_ROLES_OF_SOME = {"chosen", "rejected", "response", "label", "score", "margin", "text", "rated_turn", *RANKING_ROLES}
LabelValues = Annotated[list[StrictBool | int | float | str], OneOrMany]
Repeat = Annotated[Literal["duplicates", "contradictions"], AnyCase]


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


class Source(Section):
    path: Text
    """A file, folder, glob or hub id."""
    name: Text | None = None
    """What `plan` and the held-out figures call it. For a hub data set with no `subset`, also its configuration."""
    subset: Text | None = None
    """A hub data set's configuration."""
    split: Text | None = None
    """The split of a hub data set, a saved one, or a folder of split files."""
    revision: Text | None = None
    """A hub data set's branch, tag or commit."""
    data_files: Annotated[list[Text], OneOrMany] | None = None
    """Which files of a hub data set to read."""
    max_rows: Count | None = None
    """Read only the first so many records."""
    columns: dict[Role, Text | None] | None = None
    """Added to `dataset.columns`, for this source."""
    labels: Labels | None = None
    """In place of `dataset.labels`, for this source."""
    system: Text | None = None
    """In place of `dataset.system`, for this source."""
    weight: Positive | None = None
    """Its share of the training examples, relative to the other weights. Give every source one, or none."""


Sources = Text | Source | Annotated[list[Text | Source], Field(min_length=1)]


def _sources(given: object) -> list[Source]:
    """Those that have settings of their own."""
    return [item for item in (given if isinstance(given, list) else [given]) if isinstance(item, Source)]


class Data(Section):
    train: Sources | None = None
    """A file, folder, glob, hub id, `{path, name, split, revision}`, or a list of these."""
    eval: Annotated[Positive, Field(lt=1)] | Sources | None = Field(None, union_mode="left_to_right")
    """The same, or a fraction of `train` to hold out, split by prompt."""
    split_by: Text | None = None
    """With a fraction in `eval`: a column, such as a user's id, whose groups each stay on one side."""
    exact_split: bool = False
    """Hold out exactly that fraction. A prompt may then change sides when the data grows."""
    epoch: Annotated[Literal["all", "first_exhausted", "all_exhausted"], AnyCase] = "all"
    """With weights, an epoch is as long as all sources together, or lasts until the first or the last is used up."""
    drop: Annotated[list[Repeat], OneOrMany] = Field(default_factory=list)
    """Leave out `duplicates`, `contradictions` or both."""
    columns: dict[Role, Text | None] = Field(default_factory=dict)
    """Role to column, or to a dotted path into one; null turns a role off. docs/data.md lists the roles."""
    ignore: Annotated[list[Text], OneOrMany] = Field(default_factory=list)
    """Columns, or dotted paths into them, to leave unused even where they look as if they mattered."""
    speakers: dict[Text, Text] = Field(default_factory=dict)
    """The role of each speaker that has another name, such as `{tutor: assistant}`."""
    allow_empty: bool = False
    """Train on an empty prompt, or an empty chosen answer, instead of refusing it."""
    literal: bool = False
    """Infer nothing: read only the usual names and `columns`, and keep strings and transcripts as text."""
    answers: Annotated[Count, Field(ge=2, le=MAX_ANSWERS)] | None = None
    """The most answers that a ranking keeps, up to 64: the best, the worst and an even spread. Default: all."""
    winners: dict[Text, Text] | None = None
    """What each value of the `winner` column means: an answer's column, or `tie`."""
    threshold: Annotated[float, Number] | None = None
    """For `kto` on scored answers: the lowest score that is desirable."""
    system: Text | None = None
    """The system prompt of records that have none."""
    labels: Labels | None = None
    """For labels that are not booleans, 0 or 1."""
    chat_template: Text = "auto"
    """auto, model, none, chatml, llama_3, zephyr, gemma, phi_3, alpaca, or a Jinja file."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Variables for the template, such as `enable_thinking`. A record's own win."""
    tokenizer: Annotated[Literal["published", "transformers"], AnyCase] = "published"
    """`published` is tokenizer.json as it is. `transformers` is what the installed AutoTokenizer makes of it."""
    special_tokens: dict[Literal["bos_token", "eos_token"], Text] = Field(default_factory=dict)
    """Tokens of the vocabulary to use in place of the tokenizer's own."""
    score_prompts: Annotated[Literal["never", "conversations", "always"], AnyCase] = "never"
    """For `sft`: also train on prompts and users' turns, in records that are one conversation, or in all."""
    max_length: Annotated[Count, Field(ge=2)] | None = None
    """The most tokens in a prompt and one answer. Default: no limit."""
    max_prompt_length: Count | None = None
    """The most tokens in a prompt."""
    max_completion_length: Count | None = None
    """The most tokens in an answer."""
    truncation_mode: Annotated[Literal["keep_end", "keep_start"], AnyCase] = "keep_end"
    """Which end of a long prompt stays."""
    overlong: Annotated[Literal["truncate", "cut_end", "drop", "refuse"], AnyCase] | None = None
    """For an example over a limit. `cut_end` cuts only answers, as TRL does. Default: truncate; `reward`: drop."""
    cut_to_row: bool | None = None
    """Whether `context`, or else a row of `shape`, is a length limit. Default: with `overlong` and no `max_length`."""
    on_error: Annotated[Literal["refuse", "skip"], AnyCase] = "refuse"
    """`skip` drops and counts malformed records."""
    num_proc: Count | None = None
    """Processes that tokenize. Default: one a core, up to 16."""

    @field_validator("winners", mode="before")
    @classmethod
    def _values_are_spelled_as_text(cls, winners: object) -> object:
        return {str(value): name for value, name in winners.items()} if isinstance(winners, dict) else winners

    @field_validator("chat_template_kwargs")
    @classmethod
    def _variables_reach_the_template(cls, variables: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if reserved := RESERVED_VARIABLES & variables.keys():
            raise ValueError(f"{min(reserved)} is not a template variable that can be set")
        return variables

    @property
    def roles(self) -> set[str]:
        """Those that `columns`, or a source's, gives a column."""
        mappings = [self.columns, *(source.columns or {} for source in _sources(self.train) + _sources(self.eval))]
        return {role for mapping in mappings for role, name in mapping.items() if name}

    def for_source(self, source: Source | None) -> Self:
        """The settings that one source is read with."""
        own = {key: value for key in ("labels", "system") if (value := getattr(source, key, None))}
        columns = self.columns | ((source and source.columns) or {})
        return self.model_copy(update=own | {"columns": columns, "train": None, "eval": self._fraction})

    @property
    def _fraction(self) -> float | None:
        return self.eval if isinstance(self.eval, float) else None

    @model_validator(mode="after")
    def _sources_fit_together(self) -> Self:
        weighted = [source for source in _sources(self.train) if source.weight]
        if weighted and isinstance(self.train, list) and len(weighted) < len(self.train):
            raise ValueError("give every source of `train` a weight, or none")
        if any(source.weight for source in _sources(self.eval)):
            raise ValueError("a source of `eval` is evaluated whole; remove its weight")
        if self.epoch != "all" and not weighted:
            raise ValueError("`epoch` is for sources that have weights; remove it")
        return self

    def check(self, takes: Takes, loss: str) -> None:
        """Raise ValueError, naming the key, for one that the objective would not read."""
        for source in _sources(self.train) + _sources(self.eval) or [Source(path="any")]:
            self.for_source(source)._check(takes, loss)

    def _check(self, takes: Takes, loss: str) -> None:
        ranks = takes.answers == 2 or takes.splits_pairs
        read = takes.roles | (RANKING_ROLES if ranks else set()) | ({"text"} if takes.every_turn else set())
        if takes.value == "score" or self.threshold is not None:
            read |= {"responses", "scores", "score"}
        if takes.value in ("label", "score"):
            read |= {"rated_turn"}
        if takes.every_turn:
            read |= {"responses", "scores", "ranks"}
        for key, is_idle, reason in (
            ("labels", self.labels and takes.value != "label", "only kto reads labels"),
            ("threshold", self.threshold is not None and takes.value != "label", "only kto makes labels of scores"),
            ("labels", self.labels and self.threshold is not None, "dataset.threshold makes the labels"),
            (
                "answers",
                self.answers not in (None, 2) and takes.answers == 1,
                f"the {loss} loss takes one answer at a time",
            ),
            ("score_prompts", self.score_prompts != "never" and not takes.every_turn, "only sft can score prompts"),
            ("winners", self.winners and not ranks, f"the {loss} loss compares no answers"),
            ("system", self.system and self.chat_template == "none", "there is no chat template to write it with"),
            ("chat_template_kwargs", self.chat_template_kwargs and self.chat_template == "none", "no template is used"),
        ):
            if is_idle:
                raise ValueError(f"dataset.{key}: {reason}; remove it")
        if unread := (self.roles & _ROLES_OF_SOME) - read:
            raise ValueError(f"dataset.columns.{min(unread)}: the {loss} loss reads no such column")
        if len(orders := sorted(self.roles & {"scores", "ranks", "winner", "rejected"})) > 1:
            raise ValueError(f"dataset.columns: {' and '.join(orders)} each say which answer is better; keep one")
