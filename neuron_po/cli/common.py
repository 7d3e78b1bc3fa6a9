"""The arguments that several commands take, and how they print."""

import json
from typing import Annotated, Any

import typer

from neuron_po import console

SETTINGS: dict[str, Any] = {
    "no_args_is_help": True,
    "add_completion": False,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,
}

JobArgument = Annotated[str, typer.Argument(help="A YAML or JSON file, or a packaged example such as demo.")]
Run = Annotated[str, typer.Argument(help="A run's folder or s3:// URL, or a checkpoint's.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.learning_rate=5e-5.")
]
DataOverrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as dataset.on_error=skip.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
CacheDir = Annotated[str | None, typer.Option(help="Default: NEURON_COMPILE_CACHE_URL, else compile_cache.")]


def print_text(text: str) -> None:
    console.say(text, console=console.out)


def printed_json(result: dict[str, Any], as_json: bool) -> bool:
    if as_json and console.speaks():
        print(json.dumps(result, indent=2))
    return as_json
