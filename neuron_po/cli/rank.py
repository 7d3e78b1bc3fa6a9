"""`rank`."""

from typing import Annotated

import typer

import neuron_po
from neuron_po.cli.generate import Overwrite, RowsFile, say_written

app = typer.Typer()


@app.command()
def rank(
    reward: Annotated[str, typer.Argument(help="file.py:name, a reward run, a classifier, or a YAML list of them.")],
    source: Annotated[str, typer.Argument(help="Records of prompt and responses, as `generate` writes them.")],
    output: RowsFile,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as dataset.columns.responses=answers.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Add a reward's scores to each prompt's answers."""
    result = neuron_po.rank(reward, source, output=output, overwrite=overwrite, overrides=overrides or ())
    say_written(result, f"{result['unscored']} with no score, {result['skipped']} records skipped")
