"""`generate`: several answers to each prompt."""

from typing import TYPE_CHECKING, Any

from neuron_po.commands.arguments import (
    FOR_TRAINING,
    checked_sampling,
    overrides_columns,
    read_rows,
    require_counts,
    rows_file,
    session,
)
from neuron_po.errors import Refused
from neuron_po.job import JobLike, Overrides, load_job
from neuron_po.learner.locations import PathLike, RunLike, is_run, run_path

if TYPE_CHECKING:
    pass

MOST_ANSWERS = 1000


def generate(
    run: RunLike | JobLike,
    prompts: Any,
    *,
    output: PathLike | None = None,
    n: int = 4,
    temperature: float = 1.0,
    top_p: float = 1.0,
    max_new_tokens: int = 256,
    seed: int = 0,
    batch_size: int = 32,
    endpoint: str | None = None,
    endpoint_model: str | None = None,
    concurrency: int = 16,
    retries: int = 8,
    overwrite: bool = False,
    overrides: Overrides = (),
) -> Any:
    """Draw `n` answers to each prompt, from a run, a checkpoint, or the model that a job starts from.

    `prompts` is a source, or data in memory. Returns the rows or, if they are written to `output`, a summary.
    """
    require_counts(n=n, batch_size=batch_size, concurrency=concurrency)
    require_counts(retries=retries, least=0)
    if n > MOST_ANSWERS:
        raise Refused(f"n: training reads up to {MOST_ANSWERS} answers in a row (got {n}).")
    if endpoint_model and not endpoint:
        raise Refused("--endpoint-model: names a model on a server, so it needs --endpoint.")
    with session("generate") as scratch:
        from neuron_po.generation import answers as generating
        from neuron_po.generation.endpoint import Endpoint
        from neuron_po.learner.data import DataSource
        from neuron_po.runs.stored import open_run

        sampling = checked_sampling(max_new_tokens, temperature, top_p, seed)
        if temperature == 0 and n > 1:
            raise Refused("temperature: at 0 all of a prompt's answers are the same. Raise it, or ask for one: -n 1.")
        stored = open_run(run_path(run), overrides, ["dataset"]) if is_run(run) else None  # type: ignore[arg-type]
        job = stored.job if stored else load_job(run, overrides)
        given = DataSource.of(prompts, f"--prompts, {FOR_TRAINING}", scratch)
        data_job = given.as_data_of(job, None if overrides_columns(overrides) else given.fitting_columns(job))
        target = rows_file(output, scratch, [job, data_job])
        writer = generating.Policy.of(job, stored)
        server = Endpoint(endpoint, endpoint_model, concurrency, retries) if endpoint else None
        summary = generating.generate(writer, data_job, given, target, n, sampling, batch_size, server, overwrite)
        return read_rows(target) if output is None else summary
