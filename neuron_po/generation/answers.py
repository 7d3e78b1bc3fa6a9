"""`generate`: several answers to each prompt, from a run or a job's model, here or through a server."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date
from itertools import islice
from typing import Any

from neuron_po.backends.selection import fast_at_bfloat16, host_device
from neuron_po.data.prompts import Prompt
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.errors import Refused
from neuron_po.files import digest_files
from neuron_po.generation.sampling import Completion, Request, Sampler, Sampling, room_after
from neuron_po.job import Job
from neuron_po.learner.data import asking_as_trained
from neuron_po.learner.trained import on_host
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.weights.adapter import start_values
from neuron_po.model.weights.weights import Weights
from neuron_po.planning.setup import describe_model
from neuron_po.runs.s3.fetching import local_inputs
from neuron_po.runs.stored import StoredRun

RESPONSES, FINISH_REASONS = "responses", "finish_reasons"

Answered = Iterator[tuple[Prompt, list[Completion]]]


@dataclass
class Policy:
    """A run, or the model that a job starts from. Weights are read only for `sampler`."""

    job: Job
    run: StoredRun | None
    renderer: Renderer
    model_spec: ModelSpec

    @classmethod
    def of(cls, job: Job, run: StoredRun | None) -> "Policy":
        if job.objective.is_reward_model:
            raise Refused("A reward model writes no text. Give it to `neuron-po rank`, or to `evaluate --judge`.")
        own_renderer = run.renderer() if run else None
        local = local_inputs(_alone(job), weights=False, data=False, template=own_renderer is None)
        renderer, model_spec = describe_model(
            local, run.record.kept.date if run else date.today().isoformat(), own_renderer
        )
        return cls(job, run, asking_as_trained(renderer, run) if run else renderer, model_spec)

    def sampler(self, trained: bool = True) -> Sampler:
        if self.run:
            tuned = on_host(self.run)
            flat = tuned.adapter if trained else start_values(tuned.model_spec, tuned.weights, self.job.train.seed)
            return Sampler(tuned.model_spec, tuned.renderer, tuned.weights, flat, tuned.precision)
        weights = Weights(local_inputs(_alone(self.job), data=False).model)
        weights.require(self.model_spec.stored_shapes())
        fastest = "bfloat16" if fast_at_bfloat16(host_device()) else "float32"
        precision = fastest if self.job.precision == "auto" else self.job.precision
        flat = start_values(self.model_spec, weights, self.job.train.seed)
        return Sampler(self.model_spec, self.renderer, weights, flat, precision)

    def identity(self, trained: bool = True) -> list[Any]:
        """Equal for two that write alike."""
        if self.run is None:
            return [self.job.model, self.job.adapter, self.job.quantization, self.renderer.name]
        start = [self.run.record.identity[key] for key in ("model", "adapter")]
        values = digest_files([self.run.trained.file]) if trained else self.model_spec.tokens
        return [*start, self.renderer.name, values]

    def __str__(self) -> str:
        return str(self.run or f"{self.job.model} with {self.job.adapter or 'no adapter'}, before training")


def _alone(job: Job) -> Job:
    return job.model_copy(update={"reference": None})


def write_here(sampler: Sampler, prompts: Iterable[Prompt], count: int, sampling: Sampling, batch: int) -> Answered:
    """`batch` is the most answers that are written at once."""
    remaining = iter(prompts)
    while window := list(islice(remaining, max(batch // count, 1))):
        requests = [
            Request(prompt.ids, sampling.seed_of(prompt.row, place), continues_text=prompt.messages is None)
            for prompt in window
            for place in range(count)
        ]
        parts = (requests[start : start + batch] for start in range(0, len(requests), batch))
        written = iter([one for part in parts for one in sampler.write(part, sampling)])
        for prompt in window:
            answers = list(islice(written, count))
            yield prompt, answers if room_after(prompt.ids, sampler.model_spec, 1) else []
