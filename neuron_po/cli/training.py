"""The commands that take a job."""

import os
from typing import Annotated

import typer

import neuron_po
from neuron_po import console
from neuron_po.cli.common import JobArgument, Json, Overrides, print_text, printed_json
from neuron_po.reports import plan_view, terminal

app = typer.Typer()


@app.command()
def plan(
    job: JobArgument,
    overrides: Overrides = None,
    as_json: Json = False,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="Print N examples as they will be trained.")] = 0,
) -> None:
    """Show what would be trained. Needs no weights and no device."""
    result = neuron_po.plan(job, overrides=overrides or (), show=show)
    if not printed_json(result, as_json):
        plan_view.print_plan(result)


@app.command()
def precompile(
    job: JobArgument,
    overrides: Overrides = None,
    as_json: Json = False,
    push: Annotated[bool, typer.Option("--push", help="Then push the graphs to cache_remote.")] = False,
) -> None:
    """Fill the compile cache. Needs no data and no weights."""
    with console.native_output_to(2):
        result = neuron_po.precompile(job, overrides=overrides or (), push=push)
    if not printed_json(result, as_json) and result["key"]:
        print_text(f"{result['key']}: {result['graphs']} graphs, {result['compiled']} newly compiled.")


@app.command()
def train(
    job: JobArgument,
    overrides: Overrides = None,
    require_cache: Annotated[bool, typer.Option("--require-cache", help="Refuse to compile anything.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start again from step 0.")] = False,
) -> None:
    """Train, or go on from the last checkpoint."""
    result = neuron_po.train(job, overrides=overrides or (), require_cache=require_cache, overwrite=overwrite)
    if os.environ.get("RANK", "0") == "0":
        terminal.summary(result.output_dir)
        if result.url:
            print_text(f"Those are this machine's copies. The run is in {result.url}")


@app.command()
def schema() -> None:
    """Print the job file's JSON Schema."""
    printed_json(neuron_po.job_schema(), True)
