"""Tables for the cache and `sample`."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from neuron_po import console


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]], whole: int = 0, lines: bool = False) -> None:
    """The first `whole` columns are never folded."""
    table = Table(box=box.SIMPLE_HEAD if not lines else box.HORIZONTALS, show_lines=lines, pad_edge=False)
    for place, name in enumerate(columns):
        table.add_column(name, overflow="fold", no_wrap=place < whole)
    for row in rows:
        table.add_row(*(Text(console.printable("" if cell is None else str(cell))) for cell in row))
    console.out.print(table)


def print_records(records: list[dict[str, Any]]) -> None:
    def row(one: dict[str, Any]) -> list[Any]:
        job = [one["objective"], one["shape"] and str(one["shape"]).replace(" ", ""), one["precision"]]
        job.append(one["tensor_parallel_size"] and f"TP {one['tensor_parallel_size']}")
        held = one["graphs"] and f"{one['graphs']} graphs, {console.size(one['bytes'])}"
        return [one["key"], one["state"], f"{one['model']}\n{' '.join(filter(None, job))}\n{one['compiler']}", held]

    print_table(("Key", "State", "Model, job and compiler", "Holds"), map(row, records), whole=2, lines=True)
