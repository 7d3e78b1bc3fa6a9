"""`generate`: several answers to each prompt."""

from dataclasses import asdict
from typing import Any

from neuron_po.commands.arguments import FOR_TRAINING, read_rows, require_counts, require_seed, rows_file, session
from neuron_po.errors import Refused
from neuron_po.job import JobLike, Overrides
from neuron_po.learner.launch import launch_on
from neuron_po.learner.locations import PathLike, RunLike


def generate(
    run: RunLike | JobLike,
    prompts: Any,
    *,
    output: PathLike | None = None,
    n: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    max_new_tokens: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    logprobs: bool = False,
    endpoint: str | None = None,
    endpoint_model: str | None = None,
    concurrency: int = 16,
    retries: int = 8,
    timeout: float = 120,
    overwrite: bool = False,
    overrides: Overrides = (),
) -> Any:
    """Draw `n` answers to each prompt, from a run, a checkpoint, or the model that a job starts from.

    `prompts` is a source, or data in memory. What is left out comes from the job's `rollout`, whose `slots` is
    `batch_size` here. Returns the records or, if they are written to `output`, a summary.
    """
    require_counts(concurrency=concurrency)
    require_counts(retries=retries, least=0)
    require_seed(seed)
    if endpoint_model and not endpoint:
        raise Refused("--endpoint-model: names a model on a server, so it needs --endpoint.")
    if logprobs and endpoint:
        raise Refused("--logprobs: a server's own cannot be checked against training's. Remove it, or --endpoint.")
    with session("generate") as scratch:
        from neuron_po.generation.endpoint import Endpoint
        from neuron_po.generation.generating import Request, generate_on_ranks, generate_through
        from neuron_po.learner.data import DataSource
        from neuron_po.learner.open import open_model
        from neuron_po.learner.sampling import as_prompt_records, require_writer, rollout_of

        model = open_model(run, overrides)
        require_writer(model.job)
        given = {"n": n, "temperature": temperature, "top_p": top_p, "max_new_tokens": max_new_tokens}
        rollout = rollout_of(model.job, given | {"slots": batch_size})
        source = DataSource.of(as_prompt_records(prompts), f"--prompts, {FOR_TRAINING}", scratch)
        target = rows_file(output, scratch, [model.job, source.as_data_of(model.job)])
        request = Request(asdict(source), rollout.model_dump(), seed, logprobs, str(target), overwrite)
        if endpoint:
            server = Endpoint(endpoint, endpoint_model, concurrency, retries, timeout)
            if model.place and not endpoint_model and server.model == model.job.model:
                raise Refused(
                    f"--endpoint: {server.url} serves {server.model}, the name of the untuned model. Serve the run's "
                    "export or, if this is it, confirm that with --endpoint-model."
                )
            summary = generate_through(server, model, request)
        else:
            summary = launch_on(model, generate_on_ranks, **asdict(request))
        return read_rows(target) if output is None else summary
