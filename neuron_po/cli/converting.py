"""The command that takes another tool's config."""

from typing import Annotated

import typer

import neuron_po
from neuron_po.cli.common import Overrides, print_text

app = typer.Typer()


@app.command()
def convert(
    config: Annotated[str, typer.Argument(help="A config of TRL, Axolotl, LLaMA-Factory or Foundry.")],
    overrides: Overrides = None,
) -> None:
    """Print another tool's config as a job, with a comment on each key that was changed or left out."""
    print_text(neuron_po.convert(config, overrides=overrides or ()).rstrip())
