"""The commands that tell whether a run made the model better, and make the data of another round."""

from pathlib import Path
from typing import Annotated, Any

import typer

import neuron_po
from neuron_po import console
from neuron_po.cli.common import Json, Overrides, print_text, printed_json
from neuron_po.commands.evaluate import set_name
from neuron_po.errors import Refused
from neuron_po.files import is_stream
from neuron_po.job import Job
from neuron_po.reports import evaluation

app = typer.Typer()

RowsFile = Annotated[str, typer.Option(help="The JSON Lines file to write. A stopped one is continued.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Start the output again.")]
MaxNewTokens = Annotated[int, typer.Option(help="The longest answer.")]
Seed = Annotated[int, typer.Option(help="What the answers are drawn from.")]
BatchSize = Annotated[int, typer.Option(help="Answers that are written at once, on this machine.")]


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(help="One run's folder, or several to overlay.")],
    output: Annotated[str | None, typer.Option(help="Default: the run's report.html, or comparison.html.")] = None,
) -> None:
    """Write report.html."""
    print_text(f"Wrote {neuron_po.report(*runs, output=output)}")


@app.command()
def evaluate(
    runs: Annotated[list[str], typer.Argument(help="Runs or checkpoints. Overrides may stand among them.")],
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SOURCE", help="A set; repeat it for more. Default: the first run's held-out data."),
    ] = None,
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="Also split each set by this column.")] = None,
    judge: Annotated[
        str | None, typer.Option(metavar="REWARD_RUN", help="Score each run's own answers with this reward model.")
    ] = None,
    judge_prompts: Annotated[int, typer.Option(help="The most prompts of a set that are answered.")] = 200,
    temperature: Annotated[float, typer.Option(help="Of the judged answers. 0 is greedy.")] = 0.0,
    max_new_tokens: MaxNewTokens = 256,
    seed: Seed = 0,
    batch_size: BatchSize = 32,
    output: Annotated[str, typer.Option(help="The page to write.")] = "evaluation.html",
    as_json: Json = False,
) -> None:
    """Tell whether runs made the model better, with 95% intervals."""
    words = [word for word in runs if "=" in word and not Path(word).is_dir() and "://" not in word.partition("=")[0]]
    overrides = [word for word in words if word.partition("=")[0].partition(".")[0] in Job.model_fields]
    # `--data a=one.jsonl b=two.jsonl` leaves the second among the runs.
    sets = _sets([*(data or ()), *(word for word in words if data and word not in overrides)])
    overrides = overrides if data else words
    if not (folders := [word for word in runs if word not in words]):
        raise Refused("Name a run's folder, or a checkpoint's.")
    result = neuron_po.evaluate(
        *folders,
        data=sets,
        by=by,
        judge=judge,
        judge_prompts=judge_prompts,
        temperature=temperature,
        max_new_tokens=max_new_tokens,
        seed=seed,
        batch_size=batch_size,
        output=output,
        overrides=overrides,
    )
    if not printed_json(result, as_json):
        evaluation.print_result(result)
        print_text(f"Page: {result['page']}")


def _sets(words: list[str]) -> dict[str, str]:
    sets: dict[str, str] = {}
    for word in words:
        name, _, source = word.partition("=")
        if not source or Path(word).exists():
            name, source = set_name(word), word
        if name in sets:
            raise Refused(f"--data: two sets are called {name}. Name them: --data NAME=SOURCE.")
        sets[name] = source
    return sets


@app.command()
def generate(
    run: Annotated[str, typer.Argument(help="A run's or a checkpoint's folder, or a job for the untrained model.")],
    prompts: Annotated[str, typer.Option(metavar="SOURCE", help="Anything that training reads, or bare prompts.")],
    output: RowsFile,
    overrides: Overrides = None,
    n: Annotated[int, typer.Option("-n", "--answers", help="Answers to each prompt.")] = 4,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 1.0,
    top_p: Annotated[float, typer.Option(help="Draw from the likeliest tokens that hold this much.")] = 1.0,
    max_new_tokens: MaxNewTokens = 256,
    seed: Seed = 0,
    batch_size: BatchSize = 32,
    endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="An OpenAI-compatible server, such as http://localhost:8000/v1.")
    ] = None,
    endpoint_model: Annotated[str | None, typer.Option(help="The model's name there. Default: its only one.")] = None,
    concurrency: Annotated[int, typer.Option(help="The most requests that the server has at once.")] = 16,
    retries: Annotated[int, typer.Option(help="How often a failed request is sent again.")] = 8,
    overwrite: Overwrite = False,
) -> None:
    """Draw several answers to each prompt."""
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
        overwrite=overwrite,
        overrides=overrides or (),
    )
    _say_written(result, f"{result['cut_off']} cut off at the token limit")


@app.command()
def rank(
    reward_run: Annotated[str, typer.Argument(help="A reward model's run or checkpoint.")],
    source: Annotated[str, typer.Argument(help="Rows of prompt and responses, as `generate` writes them.")],
    output: RowsFile,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
) -> None:
    """Add a reward model's scores to each prompt's answers."""
    result = neuron_po.rank(reward_run, source, output=output, overwrite=overwrite, overrides=overrides or ())
    _say_written(result, f"{result['unscored']} with no score, {result['skipped']} rows skipped")


def _say_written(result: dict[str, Any], remark: str) -> None:
    # Standard output may be where the rows went.
    terminal = console.err if is_stream(Path(result["output"])) else console.out
    counts = f"{result['rows']} rows and {result['answers']} answers ({remark})"
    console.say(f"{result['output']} holds {counts}.", console=terminal)
