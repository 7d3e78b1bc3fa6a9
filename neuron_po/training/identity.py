"""Check a job against what its folder holds, and settle whether it begins a run, resumes one, or is refused."""

from dataclasses import dataclass, replace
from typing import Any

from neuron_po.data.schedule import Schedule
from neuron_po.distributed.ranks import Ranks
from neuron_po.errors import Refused
from neuron_po.job import Job
from neuron_po.learner.open import Model
from neuron_po.planning.checks import require_trainable, require_trained_rows
from neuron_po.runs import migrate
from neuron_po.runs.examples import Sources, TrainingData, for_training
from neuron_po.runs.extending import extends
from neuron_po.runs.folder import RunFolder
from neuron_po.runs.identity import changes_since, model_digests, refuse_changes, settings
from neuron_po.runs.record import Identity, RunRecord
from neuron_po.runs.s3.fetching import local_inputs
from neuron_po.runs.starting import Start


@dataclass
class Run:
    """A job that has passed its checks. Nothing in its folder has been touched yet."""

    given: Job
    """As the user wrote it, with the run's values for what it leaves out. The model's job has local files for URLs."""
    folder: RunFolder
    model: Model
    data: TrainingData
    schedule: Schedule
    record: RunRecord
    previous: RunRecord | None
    """Of the run that this one resumes."""


def check_run(start: Start, folder: RunFolder, ranks: Ranks, train_dataset: Any, eval_dataset: Any) -> Run:
    """On every rank."""
    previous = start.previous
    model = Model(local_inputs(start.job_to_open(folder), data=False), constants=previous.kept if previous else None)
    setup = model.setup
    # Nodes may disagree on the date, at midnight or by time zone.
    setup.renderer.date = setup.kept.date = ranks.share(setup.kept.date)
    data = for_training(Sources(setup, train_dataset, eval_dataset), start, folder, ranks)
    examples = data.examples
    require_trainable(setup, examples)
    require_trained_rows(setup, examples, model.weights)
    # A start adapter that does not fit is refused here, before the folder is written to.
    _ = model.adapter, model.reference and model.reference.adapter

    record = RunRecord(
        kept=setup.kept,
        identity=_identity(model, ranks),
        chats=bool(examples.chats),
        inputs=data.inputs,
        examples=examples.digest(),
        added_tokens=setup.renderer.added,
        left_out=start.left_out,
    )
    if ranks.share([record.identity, record.examples]) != [record.identity, record.examples]:
        raise Refused(f"Rank {ranks.rank} was given another job or other data than rank 0.")
    schedule = Schedule(examples)
    if previous := _resumed(start, record, data, schedule, folder, ranks):
        record.id = previous.id
        migrate.warn_if_rope_was_misread(previous.format_1, model.weights.source, model.weights.settings)
    return Run(start.job, folder, model, data, schedule, record, previous)


def _identity(policy: Model, ranks: Ranks) -> Identity:
    """All but the examples that decides the result. Files count by their contents, so they may move."""

    def digests(model: Model | None) -> Identity | None:
        return ranks.share(model_digests(model.model_spec, model.weights) if model and ranks.is_main else None)

    identity = settings(policy.setup.job) | (digests(policy) or {})
    if policy.job.adapter:
        # An adapter's own layout holds, but a job can add a LoRA on the embedding and the head to it.
        identity["lora.target_modules"] = [target.module for target in policy.model_spec.table_targets]
    return identity | {"precision": policy.setup.choice.precision, "reference": digests(policy.reference)}


def _resumed(
    start: Start, record: RunRecord, data: TrainingData, schedule: Schedule, folder: RunFolder, ranks: Ranks
) -> RunRecord | None:
    if (previous := start.previous) is None:
        return None
    changes = changes_since(previous, record.identity) | data.changes
    if not start.has_results:
        return None if changes or previous.examples != record.examples else previous
    is_longer = ranks.is_main and extends(start, set(changes), schedule.steps, schedule.steps_per_epoch, folder)
    if ranks.share(is_longer):
        return replace(previous, finished=False)
    refuse_changes(previous, changes, start.job.output_dir)
    return previous
