"""`generate`, and the options that other commands share with it."""

from pathlib import Path
from typing import Annotated, Any

import typer

import neuron_po
from neuron_po import console
from neuron_po.cli.common import DataOverrides
from neuron_po.files import is_stream

app = typer.Typer()

RowsFile = Annotated[str, typer.Option(help="The JSON Lines file to write. A stopped one is continued.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Start the output again.")]
MaxNewTokens = Annotated[int | None, typer.Option(help="The longest answer. Default: 256.")]
Seed = Annotated[int, typer.Option(help="What the answers are drawn from.")]
BatchSize = Annotated[int | None, typer.Option(help="Answers that are sampled at once. Default: 32.")]


@app.command()
def generate(
    run: Annotated[str, typer.Argument(help="A run's or a checkpoint's folder, or a job for the untrained model.")],
    prompts: Annotated[str, typer.Option(metavar="SOURCE", help="Anything that training reads, or bare prompts.")],
    output: RowsFile,
    overrides: DataOverrides = None,
    n: Annotated[int | None, typer.Option("-n", "--answers", help="Answers to each prompt. Default: 4.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. Default: 1.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Nucleus sampling. Default: 1, which is off.")] = None,
    max_new_tokens: MaxNewTokens = None,
    seed: Seed = 0,
    batch_size: BatchSize = None,
    logprobs: Annotated[bool, typer.Option("--logprobs", help="Add token_ids and logprobs.")] = False,
    endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="An OpenAI-compatible server, such as http://localhost:8000/v1.")
    ] = None,
    endpoint_model: Annotated[str | None, typer.Option(help="The model's name there. Default: its only one.")] = None,
    concurrency: Annotated[int, typer.Option(help="The most requests that the server has at once.")] = 16,
    retries: Annotated[int, typer.Option(help="How often a failed request is sent again.")] = 8,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for each request.")] = 120,
    overwrite: Overwrite = False,
) -> None:
    """Draw several answers to each prompt. The job's `rollout` keys take the place of the defaults."""
    result = neuron_po.generate(
        run,
        prompts,
        output=output,
        n=n,
        temperature=temperature,
        top_p=top_p,
        max_new_tokens=max_new_tokens,
        seed=seed,
        batch_size=batch_size,
        endpoint=endpoint,
        endpoint_model=endpoint_model,
        concurrency=concurrency,
        retries=retries,
        timeout=timeout,
        logprobs=logprobs,
        overwrite=overwrite,
        overrides=overrides or (),
    )
    say_written(result, f"{result['cut_off']} cut off at the token limit")


def say_written(result: dict[str, Any], remark: str) -> None:
    # Standard output may be where the rows went.
    terminal = console.err if is_stream(Path(result["output"])) else console.out
    counts = f"{result['rows']} records and {result['answers']} answers ({remark})"
    console.say(f"{result['output']} holds {counts}.", console=terminal)
