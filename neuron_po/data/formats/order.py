"""Whether a list of answers with no scores or ranks may be taken as best first."""

from collections.abc import Iterator
from typing import Any

from neuron_po.data.formats.columns import Columns
from neuron_po.data.formats.notes import DECIDES, name_words
from neuron_po.data.formats.values import as_number, decoded
from neuron_po.data.sources.raw import BadRecord, column_key, is_blank
from neuron_po.errors import Refused

# A list under these names is best first by custom. Generations and candidates come in no order.
_IN_ORDER = ("responses", "response", "output", "outputs")
_NAMES_A_WINNER = {*DECIDES, "best", "chosen", "selected", "accepted", "choice", "preference", "verdict", "label"}
_JUDGES = {
    *_NAMES_A_WINNER,
    *("worst", "rejected", "correct", "labels", "rank", "ranks", "ranking", "order", "vote", "votes", "grade"),
    *("score", "scores", "rating", "ratings", "reward", "rewards"),
}
DEPTH_SEARCHED = 4


def require_certain_order(columns: Columns, name: str, count: int) -> None:
    """Ask where the list's name, or anything else in the row, suggests another order."""
    if "responses" in columns.mapping or count < 2:
        return
    in_order = f"  dataset.columns: {{responses: {name}}}    the list itself is in order, best first"
    if columns.find("finish_reason"):
        raise Refused(
            f"{columns.row.where}: the answers in {name!r} were generated, and have no scores. "
            f"Score them with `neuron-po rank`, or set\n{in_order}"
        )
    mapped = set(columns.mapping.values())
    paths = [path for path in _paths(columns.values) if path not in mapped and not is_blank(columns.get(path))]
    numeric = [path for path in paths if path != name and _are_numbers(columns.get(path), count)]
    judges = [path for path in paths if not _JUDGES.isdisjoint(name_words(path))]
    if name in _IN_ORDER and not numeric and not judges:
        return
    by = numeric[0] if numeric else "NAME"
    choices = [
        f"  dataset.columns: {{scores: {by}}}    a number for each answer; higher is better",
        f"  dataset.columns: {{ranks: {by}}}    a number for each answer; lower is better",
    ]
    if winner := next((path for path in judges if _could_name_a_winner(path, columns.get(path))), None):
        meanings = ", ".join(f"VALUE: {name}.{place}" for place in range(count))
        choices.append(f"  dataset.columns: {{winner: {winner}}} and dataset.winners: {{{meanings}}}")
    doubt = f", and {judges[0]!r} may" if judges and not numeric else ""
    raise Refused(
        f"{columns.row.where}: nothing says for certain which of the answers in {name!r} is better{doubt}. "
        "Choose one:\n" + "\n".join([*choices, in_order])
    )


def _paths(value: Any, prefix: str = "") -> Iterator[str]:
    """The dotted path of every key. A list has those of its first object."""
    value = value[0] if isinstance(value, list) and value else value
    if isinstance(value, dict) and prefix.count(".") < DEPTH_SEARCHED:
        for key, item in value.items():
            path = prefix + column_key(key)
            yield path
            yield from _paths(decoded(item), f"{path}.")


def _could_name_a_winner(path: str, value: Any) -> bool:
    return not _NAMES_A_WINNER.isdisjoint(name_words(path)) and not isinstance(decoded(value), list | dict)


def _are_numbers(value: Any, count: int) -> bool:
    items = decoded(value)
    return isinstance(items, list) and len(items) == count and all(map(_is_number, items))


def _is_number(item: Any) -> bool:
    """Or a flag, or a number that is missing."""
    try:
        as_number(item)
    except BadRecord:
        return is_blank(item) or isinstance(item, bool)
    return True
