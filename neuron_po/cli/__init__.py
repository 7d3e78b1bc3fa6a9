"""The command line: each command calls the function of its name in `commands`, and prints the result."""

import io
import sys
import time
from typing import Annotated

import typer

from neuron_po import console
from neuron_po.cli import converting, evaluation, generate, machine, rank, trained, training
from neuron_po.cli.common import SETTINGS, print_text
from neuron_po.errors import explain
from neuron_po.learner.launch import claim_process
from neuron_po.version import __version__

# torchrun ends every rank once one exits, so the silent ones wait for the one that speaks.
LINGER_SECONDS = 4

app = typer.Typer(help="LoRA preference tuning on packed fixed shapes, for AWS Trainium.", **SETTINGS)
for group in (training, converting, trained, evaluation, generate, rank, machine):
    app.add_typer(group.app)


def _version(asked: bool) -> None:
    if asked:
        print_text(f"neuron-po {__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Holds the options that come before a command."""


def main() -> None:
    claim_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Users' text may hold characters that the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="neuron-po")
    except Exception as error:
        if (known := explain(error)) is None:
            raise
        console.say(str(known), "red")
        if not console.speaks():
            time.sleep(LINGER_SECONDS)
        sys.exit(known.exit_status)
