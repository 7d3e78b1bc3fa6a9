"""The commands that use what a run trained."""

from pathlib import Path
from typing import Annotated

import typer

import neuron_po
from neuron_po import console
from neuron_po.cli.common import DataOverrides, Run, print_text
from neuron_po.files import is_stream
from neuron_po.job.keys import job_keys
from neuron_po.reports import tables

app = typer.Typer()


@app.command()
def score(
    job: Annotated[str, typer.Argument(help="A run's or a checkpoint's folder, or a job for the untrained model.")],
    output: Annotated[str, typer.Option(help="The JSON Lines file to write.")],
    overrides: DataOverrides = None,
    sort: Annotated[
        str | None, typer.Option(metavar="margin", help="Lowest margin first: the likeliest to be mislabelled.")
    ] = None,
) -> None:
    """Write each record's log-probabilities or rewards."""
    result = neuron_po.score(job, output=output, sort=sort, overrides=overrides or ())
    cut = f", {result['truncated']} cut" if result["truncated"] else ""
    counts = f"{result['rows']} records ({result['dropped']} dropped{cut})"
    # Standard output may be where the rows went.
    terminal = console.err if is_stream(Path(result["output"])) else console.out
    console.say(f"Wrote {counts} to {result['output']}", console=terminal)


@app.command()
def export(
    run: Run,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as packaging=merged_model.")
    ] = None,
    to: Annotated[
        str | None, typer.Option(help="A folder, s3://bucket/prefix or hf://owner/repo. Default: the run's folder.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Make the hf:// repository public.")] = False,
) -> None:
    """Write a run's adapter and merged model."""
    for place in neuron_po.export(run, overrides=overrides or (), to=to, public=public):
        print_text(f"Wrote {place}")


@app.command()
def sample(
    run: Run,
    prompts: Annotated[
        list[str] | None, typer.Argument(help="Default: the run's own. Overrides may stand among them.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 64,
) -> None:
    """Show answers before and after tuning, side by side."""
    overrides = [word for word in prompts or () if "=" in word and word.partition("=")[0] in job_keys()]
    asked = [word for word in prompts or () if word not in overrides]
    rows = neuron_po.sample(run, asked, overrides=overrides, max_new_tokens=max_new_tokens)
    tables.print_table(("Prompt", "Before", "After"), (list(row.values()) for row in rows), lines=True)
