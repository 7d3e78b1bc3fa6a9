"""The commands that tell whether a run made the model better."""

from pathlib import Path
from typing import Annotated

import typer

import neuron_po
from neuron_po.cli.common import Json, print_text, printed_json
from neuron_po.commands.evaluate import set_name
from neuron_po.errors import Refused
from neuron_po.job import Job
from neuron_po.reports import evaluation

app = typer.Typer()

MaxNewTokens = Annotated[int, typer.Option(help="The longest judged answer.")]
Seed = Annotated[int, typer.Option(help="What the judged answers are drawn from.")]
BatchSize = Annotated[int, typer.Option(help="Answers that are written at once.")]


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
