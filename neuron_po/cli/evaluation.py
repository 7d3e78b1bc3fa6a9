"""The commands that tell whether a run made the model better."""

from pathlib import Path
from typing import Annotated

import typer

import neuron_po
from neuron_po.cli.common import JobArgument, Json, Overrides, print_text, printed_json
from neuron_po.commands.evaluate import JUDGE_PROMPTS, RETAIN_TOLERANCE, set_name
from neuron_po.errors import Refused
from neuron_po.job import Job
from neuron_po.reports import leaderboard, sweep_view

app = typer.Typer()

GATE_FAILED = 3

Judge = Annotated[
    str | None,
    typer.Option(metavar="REWARD", help="Score the runs' own answers: file.py:name, a reward run or a classifier."),
]
Retain = Annotated[
    list[str] | None, typer.Option(metavar="NAME=SOURCE", help="Text whose loss must not rise; repeat it for more.")
]
RetainTolerance = Annotated[float, typer.Option(help="The rise in loss per token that is allowed there.")]
JudgePrompts = Annotated[int, typer.Option(help="The most prompts of a set that are answered.")]


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(help="One run's folder, or several to overlay.")],
    output: Annotated[str | None, typer.Option(help="Default: the run's report.html, or comparison.html.")] = None,
) -> None:
    """Write report.html."""
    print_text(f"Wrote {neuron_po.report(*runs, output=output)}")


@app.command()
def evaluate(
    runs: Annotated[
        list[str], typer.Argument(help="Runs, checkpoints or adapters, and overrides such as backend=cpu.")
    ],
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SOURCE", help="A set; repeat it for more. Default: the first run's held-out data."),
    ] = None,
    against: Annotated[str | None, typer.Option(metavar="RUN", help="Compare each run with this one alone.")] = None,
    retain: Retain = None,
    retain_tolerance: RetainTolerance = RETAIN_TOLERANCE,
    fail_unless: Annotated[
        str | None, typer.Option(metavar="better|not-worse", help="Otherwise exit with status 3.")
    ] = None,
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="Also split each set by this column.")] = None,
    judge: Judge = None,
    judge_prompts: JudgePrompts = JUDGE_PROMPTS,
    temperature: Annotated[float, typer.Option(help="Of the judged answers. 0 is greedy.")] = 0.0,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="The longest judged answer. Default: the run's, or 256.")
    ] = None,
    seed: Annotated[int, typer.Option(help="What the judged answers are drawn from.")] = 0,
    batch_size: Annotated[int | None, typer.Option(help="Answers that are sampled at once. Default: 32.")] = None,
    output: Annotated[str, typer.Option(help="The page to write.")] = "evaluation.html",
    as_json: Json = False,
) -> None:
    """Tell whether runs made the model better, and which one to ship."""
    words = [word for word in runs if "=" in word and not Path(word).is_dir() and "://" not in word.partition("=")[0]]
    overrides = [word for word in words if word.partition("=")[0].partition(".")[0] in Job.model_fields]
    # `--data a=one.jsonl b=two.jsonl` leaves the second among the runs.
    strays = [word for word in words if word not in overrides]
    if strays and retain:
        raise Refused(f"{strays[0]} is no override. Put --data or --retain before each set.")
    if not (folders := [word for word in runs if word not in words]):
        raise Refused("Name a run's folder, a checkpoint's or an adapter's.")
    result = neuron_po.evaluate(
        *folders,
        data=_sets([*data, *strays], "--data") if data else None,
        against=against,
        retain=_sets(retain or [], "--retain"),
        retain_tolerance=retain_tolerance,
        fail_unless=fail_unless,
        by=by,
        judge=judge,
        judge_prompts=judge_prompts,
        temperature=temperature,
        max_new_tokens=max_new_tokens,
        seed=seed,
        batch_size=batch_size,
        output=output,
        overrides=overrides if data else words,
    )
    if not printed_json(result, as_json):
        leaderboard.print_result(result)
        print_text(f"Page: {output}")
    if result["gate"] and not result["gate"]["passed"]:
        raise typer.Exit(GATE_FAILED)


@app.command()
def sweep(
    job: JobArgument,
    vary: Annotated[
        list[str],
        typer.Option(metavar="KEY=A,B,C", help="Such as train.learning_rate=5e-5,2e-4. Repeat it for a grid."),
    ],
    overrides: Overrides = None,
    halving: Annotated[bool, typer.Option(help="Stop the worse trials early.")] = True,
    judge: Judge = None,
    judge_prompts: JudgePrompts = JUDGE_PROMPTS,
    retain: Retain = None,
    retain_tolerance: RetainTolerance = RETAIN_TOLERANCE,
    require_cache: Annotated[bool, typer.Option("--require-cache", help="Refuse to compile anything.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start every trial again.")] = False,
    as_json: Json = False,
) -> None:
    """Train a job under several settings on one loaded model, and name the best."""
    result = neuron_po.sweep(
        job,
        vary=vary,
        halving=halving,
        judge=judge,
        judge_prompts=judge_prompts,
        retain=_sets(retain or [], "--retain"),
        retain_tolerance=retain_tolerance,
        overrides=overrides or (),
        require_cache=require_cache,
        overwrite=overwrite,
    )
    if not printed_json(result, as_json):
        sweep_view.print_result(result)
    if result["best"] is None:
        raise typer.Exit(GATE_FAILED)


def _sets(words: list[str], flag: str) -> dict[str, str]:
    sets: dict[str, str] = {}
    for word in words:
        name, _, source = word.partition("=")
        if not source or Path(word).exists():
            name, source = set_name(word), word
        if name in sets:
            raise Refused(f"{flag}: two sets are called {name}. Name them: {flag} NAME=SOURCE.")
        sets[name] = source
    return sets
