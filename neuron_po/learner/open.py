"""The one way to open a model: from a job, a run, a checkpoint or an adapter's folder."""

import copy
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from neuron_po.data.examples import Examples, load_examples
from neuron_po.data.prompts import Prompt, read_prompts
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.errors import Refused
from neuron_po.files import digest_files, read_json
from neuron_po.job import Job, JobLike, Overrides, load_job, overridden_keys
from neuron_po.learner.data import DataSource
from neuron_po.learner.locations import RunLike, is_run, location, run_path
from neuron_po.model.describe.model_spec import REWARD_HEAD, ModelSpec
from neuron_po.model.describe.peft_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from neuron_po.model.weights.adapted import FrozenWeights
from neuron_po.model.weights.adapter import new_reward_head, start_values, unflatten
from neuron_po.model.weights.weights import Weights
from neuron_po.planning.setup import RunConstants, Setup, describe_model, prepare
from neuron_po.runs import exports
from neuron_po.runs.folder import ADAPTER, RUN, run_folder_of
from neuron_po.runs.identity import model_digests
from neuron_po.runs.s3.fetching import local_inputs
from neuron_po.runs.stored import StoredRun, Trained, open_run

READING_KEYS = ("dataset", "shape", "packing", "context", "scored_tokens", "rollout")
"""What overrides may change of a run that meets other data."""


@dataclass
class Model:
    """A model with its tokenizer, its adapters and its rules for data. Each part is read when it is first used."""

    job: Job
    run: StoredRun | None = None
    place: str | None = None
    """The folder or URL that it was opened from; None for a job."""
    columns_are_given: bool = False
    """Whether an override set `dataset.columns`, which are then meant for whatever data it is given."""
    constants: RunConstants | None = None
    """Those of the run that it is, or resumes."""
    path: Path | None = None
    """For a run: `place` on this machine."""

    @cached_property
    def _own_renderer(self) -> Renderer | None:
        return self.run.renderer() if self.run else None

    def _local_job(self, weights: bool) -> Job:
        return local_inputs(self.job, weights=weights, data=False, template=self._own_renderer is None)

    @cached_property
    def _described(self) -> tuple[Renderer, ModelSpec]:
        if "setup" in vars(self):
            return self.setup.renderer, self.setup.model_spec
        today = self.constants.date if self.constants else date.today().isoformat()
        return describe_model(self._local_job(weights=False), today, self._own_renderer)

    @cached_property
    def renderer(self) -> Renderer:
        """To a run that trained on conversations, a plain string is a user's turn."""
        renderer = self._described[0]
        was_chat = self.run is not None and renderer.name and self.run.record.chats
        return replace(renderer, wraps_text=True) if was_chat else renderer

    @property
    def model_spec(self) -> ModelSpec:
        return self._described[1]

    @cached_property
    def setup(self) -> Setup:
        """Its backend, layout and batch format on this machine. Refused if it does not fit."""
        renderer, model_spec = vars(self).get("_described", (self._own_renderer, None))
        setup = prepare(self._local_job(weights=False), self.constants, renderer=renderer, model_spec=model_spec)
        if self.run:
            # New data is cut to this job's rows, which may be longer than the run's.
            setup.kept = RunConstants(setup.kept.date, setup.kept.precision, setup.format.example_tokens)
        return setup

    @cached_property
    def weights(self) -> Weights:
        self._local_job(weights=True)
        weights = Weights(self.model_spec.source)
        weights.require(self.model_spec.stored_shapes())
        return weights

    @cached_property
    def adapter(self) -> Tensor:
        """The one that was asked for: what a run trained, what a folder holds, or what a job starts from."""
        if self.run:
            return self.run.adapter(self.model_spec, self.weights)
        return start_values(self.model_spec, self.weights, self.job.train.seed)

    @cached_property
    def start(self) -> Tensor:
        """The adapter before training. For an adapter's folder, one that leaves the base model as it is."""
        if self.place is None:
            return self.adapter
        model_spec = copy.copy(self.model_spec)
        if self.run is None:
            if not FrozenWeights(model_spec, self.weights).are_the_checkpoints():
                raise Refused(
                    f"{self.place} replaces whole weights, so it cannot share a model with its base. To compare the "
                    "two, score each: this folder, and a job with no adapter."
                )
            model_spec.adapter = None
        return start_values(model_spec, self.weights, self.job.train.seed)

    @cached_property
    def before(self) -> "Model":
        """The model to load `start` on: itself, or the bare base of an adapter's folder that replaces whole weights."""
        if self.run or self.place is None or not self.model_spec.changes_frozen_weights:
            return self
        bare, model_spec = Model(self.job), copy.copy(self.model_spec)
        model_spec.adapter = None
        vars(bare).update(setup=self.setup, _described=(self.renderer, model_spec), weights=self.weights)
        return bare

    @cached_property
    def reference(self) -> "Model | None":
        """The model that the job's `reference` names."""
        if (model_spec := self.setup.reference) is None:
            return None
        reference = Model(self.job, constants=self.constants)
        vars(reference).update(setup=self.setup, _described=(self.renderer, model_spec), reference=None)
        if self.run and model_digests(model_spec, reference.weights) != self.run.record.identity["reference"]:
            raise Refused(f"reference: {model_spec.source} is not the one that {self.place} was trained against.")
        return reference

    def identity(self, trained: bool = True) -> list[Any]:
        """By contents: equal for two that score and write alike. With `trained` false, that of its start."""
        digests = self.run.record.identity if self.run else model_digests(self.model_spec, self.weights)
        is_bare = self.place and not self.run and not trained
        values = digest_files([self.run.trained.file]) if self.run and trained else self.model_spec.tokens
        return [digests["model"], None if is_bare else digests["adapter"], self.renderer.name, values]

    def job_reading(self, source: DataSource) -> Job:
        """The job with `source` as its data. Of a run's `dataset.columns`, those stay that the source has too."""
        columns = self.job.dataset.columns
        if not self.columns_are_given and not source.is_data_of(self.job):
            # A reward model's `score` column is what makes it a regression.
            columns = source.fitting_columns(self.job) | {role: columns[role] for role in columns.keys() & {"score"}}
        return source.as_data_of(self.job, columns)

    def read(
        self, source: DataSource, each_answer: bool = False, cache: bool = True, prompts_only: bool = False
    ) -> Examples:
        """All of a source's examples, in `train`, with the tokens that training would give them."""
        job, limits = self.job_reading(source), self.setup.limits
        return load_examples(
            job, self.renderer, limits, source.reader, each_answer=each_answer, cache=cache, prompts_only=prompts_only
        )

    def prompts(self, source: DataSource) -> Iterator[Prompt]:
        """A source's prompts, with the tokens that training would give them."""
        for prompt in read_prompts(self.job_reading(source), self.renderer, source.reader):
            if not prompt.ids:
                raise Refused(f"{source.key}: record {prompt.row} has no prompt, so there is nothing to answer.")
            yield prompt

    def require_trained_head(self) -> None:
        """A new reward head gives random numbers."""
        if self.run is None and self.model_spec.reward:
            head = unflatten(self.model_spec.trainable(), self.adapter)[REWARD_HEAD]
            if head.equal(new_reward_head(self.model_spec, self.job.train.seed)):
                raise Refused(f"{self} has no trained reward head. Train the job, and give the run's folder.")

    def arguments(self) -> dict[str, Any]:
        """JSON from which `reopened` makes it again, on another rank."""
        return {"path": self.path and str(self.path), "place": self.place, "columns_are_given": self.columns_are_given}

    @classmethod
    def reopened(cls, job: Job, path: str | None, place: str | None, columns_are_given: bool) -> "Model":
        if path is None:
            return cls(job, None, place, columns_are_given)
        run = _open_run(Path(path))
        run.job = job
        return cls(job, run, place, columns_are_given, run.record.kept, Path(path))

    def __str__(self) -> str:
        if self.run:
            return str(self.run)
        adapter = f"the adapter {self.job.adapter}" if self.job.adapter else "no adapter"
        return f"{self.job.model} with {adapter}"


def open_model(source: JobLike | RunLike, overrides: Overrides = (), honoured: Collection[str] = READING_KEYS) -> Model:
    """`honoured` are the keys and sections of a run's job that `overrides` may change."""
    columns_are_given = any(key.startswith("dataset.columns") for key in overridden_keys(overrides))
    if not is_run(source):
        return Model(load_job(source, overrides), columns_are_given=columns_are_given)
    place = location(source)  # type: ignore[arg-type]
    path = run_path(place)
    if (path / ADAPTER_CONFIG).is_file() and not (_run_holding(path) / RUN).is_file():
        return Model(_adapter_job(path, overrides), None, place, columns_are_given)
    run = _open_run(path, overrides, honoured)
    return Model(run.job, run, place, columns_are_given, run.record.kept, path)


def _run_holding(path: Path) -> Path:
    return path.parent if path.name == ADAPTER and not (path / RUN).exists() else run_folder_of(path)


def _open_run(path: Path, overrides: Overrides = (), honoured: Collection[str] = ()) -> StoredRun:
    """A run's adapter/ stands for the run at the step that it holds."""
    if path.name != ADAPTER or _run_holding(path) == path:
        return open_run(path, overrides, honoured)
    run = open_run(path.parent, overrides, honoured)
    name = f"{ADAPTER}/{ADAPTER_WEIGHTS}"
    if run.folder.is_altered(name) or not (path / ADAPTER_WEIGHTS).is_file():
        raise Refused(f"{path} is not as the run wrote it. Give the run's folder, or a copy of the adapter elsewhere.")
    if (progress := exports.progress_of(path)) and not progress.finished:
        run.trained = Trained(path / ADAPTER_WEIGHTS, progress)
    return run


def _adapter_job(folder: Path, overrides: Overrides) -> Job:
    """For an adapter of any trainer."""
    config = read_json(folder / ADAPTER_CONFIG)
    job = {"type": "reward" if config.get("task_type") == "SEQ_CLS" else "dpo", "adapter": str(folder)}
    if base := config.get("base_model_name_or_path"):
        job["model"] = base
    elif "model" not in overridden_keys(overrides):
        raise Refused(f"{folder / ADAPTER_CONFIG} names no base model. Add model=NAME.")
    return load_job(job, overrides)
