"""`generate`: several answers to each prompt, from a run or a job's model, here or through a server."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Any

from neuron_po import console
from neuron_po.backends.selection import fast_at_bfloat16, host_device
from neuron_po.data.prompts import Prompt, read_prompts
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.errors import Refused
from neuron_po.files import digest_files
from neuron_po.generation.endpoint import Endpoint, Question
from neuron_po.generation.resumable import resuming
from neuron_po.generation.sampling import Completion, Request, Sampler, Sampling, room_after
from neuron_po.job import Job
from neuron_po.learner.data import DataSource, asking_as_trained, reading_settings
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


def generate(
    writer: Policy,
    data_job: Job,
    given: DataSource,
    output: Path,
    count: int,
    sampling: Sampling,
    batch: int,
    endpoint: Endpoint | None,
    overwrite: bool,
) -> dict[str, Any]:
    """`data_job` says how `given` is read."""
    total = _check_prompts(writer, read_prompts(data_job, writer.renderer, given.reader))
    settings = {"model": writer.identity(), "n": count, "endpoint_model": endpoint and endpoint.model}
    settings |= asdict(sampling) | reading_settings(data_job)
    tally = Counter(rows=0, answers=0, cut_off=0, unanswered=0)

    def note(reasons: list[str]) -> None:
        tally.update(rows=1, answers=len(reasons), cut_off=reasons.count("length"), unanswered=int(not reasons))

    with resuming(output, settings, overwrite) as file:
        prompts = read_prompts(data_job, writer.renderer, given.reader)
        for line in file.written((prompt.output for prompt in prompts), (RESPONSES, FINISH_REASONS)):
            note(line[FINISH_REASONS])
        if resumed := tally["rows"]:
            console.say(f"{output} has {resumed} of {total} rows already.")
        with console.progress("Generating", total, resumed) as advance:
            answered = _answered(writer, prompts, count, sampling, batch, endpoint) if resumed < total else ()
            for prompt, answers in answered:
                reasons = [answer.finish_reason for answer in answers]
                file.add([prompt.output | {RESPONSES: [answer.text for answer in answers], FINISH_REASONS: reasons}])
                note(reasons)
                advance(1)
    if tally["unanswered"]:
        console.warn(
            f"{tally['unanswered']} prompt(s) are too long for the model, or were refused: they have no answer."
        )
    return {"output": str(output), "resumed": resumed, **tally}


def _check_prompts(writer: Policy, prompts: Iterable[Prompt]) -> int:
    """Meet a malformed row before hours of generation. Returns how many there are."""
    total = plain = 0
    for prompt in prompts:
        if not prompt.ids:
            raise Refused(f"--prompts: row {prompt.row} has no prompt, so there is nothing to answer.")
        total += 1
        plain += prompt.messages is None
    if not total:
        raise Refused("--prompts: there is no prompt in it.")
    if plain and writer.renderer.name and writer.run is None and not writer.renderer.wraps_text:
        console.warn(
            f"{plain} prompt(s) are continued as plain text, as this job would train on them. "
            "To ask them as a user's turns, add dataset.chat_template=model."
        )
    return total


def _answered(
    writer: Policy, prompts: Iterable[Prompt], count: int, sampling: Sampling, batch: int, endpoint: Endpoint | None
) -> Answered:
    if endpoint is None:
        console.say(f"Generating with {writer}, on the {host_device().replace('cuda', 'gpu').upper()}.")
        return write_here(writer.sampler(), prompts, count, sampling, batch)
    console.say(f"Generating with {endpoint.model} at {endpoint.url}.")
    if writer.run and endpoint.model == writer.job.model:
        console.warn(f"{endpoint.model} is the name of the untuned model. Serve the run's export, and name that.")
    questions = (_question(writer, prompt, count, sampling) for prompt in prompts)
    return endpoint.write(questions, skips=writer.job.dataset.on_error == "skip")


def _question(writer: Policy, prompt: Prompt, count: int, sampling: Sampling) -> Question:
    most_tokens = room_after(prompt.ids, writer.model_spec, sampling.max_new_tokens)
    (text_alone,) = writer.renderer.encode([prompt.text])
    adds_special_tokens = len(text_alone.ids) < len(prompt.ids)
    return Question(prompt, count, most_tokens, sampling, writer.renderer.stop_ids, adds_special_tokens)
