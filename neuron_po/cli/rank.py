"""`rank`."""

from typing import Annotated

import typer

import neuron_po
from neuron_po.cli.common import Overrides
from neuron_po.cli.generate import Overwrite, RowsFile, say_written

app = typer.Typer()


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
    say_written(result, f"{result['unscored']} with no score, {result['skipped']} rows skipped")
