"""What a run trained, ready to use: on the host, or on the job's device."""

from dataclasses import dataclass, replace

from torch import Tensor

from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.distributed.ranks import Ranks
from neuron_po.job import Job
from neuron_po.learner.loading import Model
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.weights.weights import Weights
from neuron_po.planning.setup import Setup, describe_model, prepare
from neuron_po.runs.s3.fetching import local_inputs
from neuron_po.runs.stored import StoredRun


@dataclass
class Tuned:
    """For plain transformers code: merging and sampling."""

    job: Job
    renderer: Renderer
    model_spec: ModelSpec
    weights: Weights
    adapter: Tensor
    precision: str


def on_host(run: StoredRun) -> Tuned:
    renderer = run.renderer()
    job = _local_job(run.job.model_copy(update={"reference": None}), renderer, data=False)
    renderer, model_spec = describe_model(job, run.record.kept.date, renderer)
    weights = Weights(job.model)
    precision = run.record.kept.precision if job.precision == "auto" else job.precision
    return Tuned(job, renderer, model_spec, weights, run.adapter(model_spec, weights), precision)


def for_device(run: StoredRun, ranks: Ranks) -> tuple[Setup, Model, Model]:
    """The job's setup, the model as the run began, and the model as it was trained. Neither is loaded yet."""
    renderer = run.renderer()
    job = _local_job(run.job, renderer, data=True)
    setup = prepare(job, run.record.kept, renderer=renderer)
    # New data is cut to this job's rows, which may be longer than the run's.
    setup.kept = replace(setup.kept, row=setup.format.example_tokens)
    start = Model.open(setup, setup.model_spec, ranks)
    return setup, start, replace(start, start=run.adapter(setup.model_spec, start.weights))


def _local_job(job: Job, own_renderer: Renderer | None, data: bool) -> Job:
    return local_inputs(job, data=data, template=own_renderer is None)
