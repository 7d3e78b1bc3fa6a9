"""What `evaluate` found, in the terminal: one run's figures, or a line for each of several."""

import os
import textwrap

from rich.cells import cell_len, set_cell_size

from neuron_po import console
from neuron_po.reports.figure_text import FIGURES, Report, against_start, between, parts_of, present, size, spelled

FAILURES_NAMED = 3
WIDTH, GAP, LEAST_NAME_WIDTH = 80, "  ", 12
SHORT_LABELS = {
    "win_rate": "Win rate",
    "matched_accuracy": "Matched accuracy",
    "accuracy": "Accuracy",
    "loss_change": "Loss change",
    "squared_error_change": "Error change",
}
_REVERSED = {"better": "worse", "worse": "better"}
# Of these, the first that the runs have stands beside the deciding figure.
_SECOND_FIGURES = {"reward_after": "Reward", "best_of_n_accuracy": "Best of n", "loss_after": "Loss"}

Columns = dict[str, list[str]]


def say_wrapped(text: str, style: str | None = None) -> None:
    console.say(textwrap.fill(text, WIDTH, break_long_words=False, break_on_hyphens=False), style, console.out)


def table_lines(columns: Columns, optional: tuple[str, ...] = ()) -> list[str]:
    """At most WIDTH wide. `optional` columns give way first, from the last, and then the first column's starts."""
    cells = {
        title: [console.printable(" ".join(text.split())) for text in (title, *texts)]
        for title, texts in columns.items()
    }

    def excess() -> int:
        return sum(max(map(cell_len, column)) + len(GAP) for column in cells.values()) - len(GAP) - WIDTH

    for title in reversed(optional):
        if excess() > 0:
            cells.pop(title, None)
    names = next(iter(cells.values()))
    room = max(max(map(cell_len, names)) - excess(), LEAST_NAME_WIDTH)
    names[:] = [name if len(name) <= room else "..." + name[3 - room :] for name in names]
    padded = [[set_cell_size(text, max(map(cell_len, column))) for text in column] for column in cells.values()]
    return [GAP.join(line).rstrip() for line in zip(*padded, strict=True)]


def print_table(columns: Columns, optional: tuple[str, ...] = ()) -> None:
    header, *lines = table_lines(columns, optional)
    console.say(header, "bold", console.out)
    console.say("\n".join(lines), console=console.out)


def briefly(name: str | None, found: Report) -> str:
    if name not in found:
        return "-"
    value, low, high = (found[name][key] for key in ("value", "low", "high"))
    if FIGURES[name].is_share:
        return f"{value:.1%} ({100 * low:.0f}-{100 * high:.0f})"
    return f"{value:+z.3f}" + ("" if low is None else f" +/-{max(high - value, value - low):.3f}")


def _short(verdict: str | None) -> str:
    return (verdict or "none").removesuffix(" to tell")


def _verdict_columns(reports: list[Report]) -> Columns:
    columns = {"Vs. start": [_short(found["verdict"]) for found in reports]}
    for name in dict.fromkeys(found["decided_by"] for found in reports if found["decided_by"]):
        columns[SHORT_LABELS[name]] = [briefly(name, found) for found in reports]
    return columns | {"Prompts": [str(found.get("judged", found["prompts"])) for found in reports]}


def _print_one(result: Report, name: str) -> None:
    (run,) = result["runs"]
    found = run["sets"][name]
    say_wrapped(f"{name}: {size(found)}")
    if names := present([found]):
        labels, values = [FIGURES[one].label for one in names], [spelled(one, found[one]) for one in names]
        print_table({"Figure": labels, "Value (95% interval)": values})
    if parts := parts_of(result, found):
        print_table({"Part": list(parts)} | _verdict_columns(list(parts.values())))
    say_wrapped(against_start(run, found))


def leaderboard(result: Report, name: str) -> Columns:
    """The best run first."""
    by_name = {run["name"]: run["sets"][name] for run in result["runs"]}
    names = result["ranking"][name]
    reports, rival = [by_name[one] for one in names], result["against"] or names[0]
    versus = {rival: "-"}
    for one in result["comparisons"]:
        if one["set"] == name and one["other"] == rival:
            versus[one["run"]] = _short(one["verdict"])
        elif one["set"] == name and one["run"] == rival:
            versus[one["other"]] = _short(_REVERSED.get(one["verdict"], one["verdict"]))
    columns = {"Run": names} | _verdict_columns(reports)
    if retained := {run["name"]: run["retain"].values() for run in result["runs"] if run["retain"]}:
        rises = [max(found["loss_change"]["value"] for found in retained[one]) for one in names]
        columns["Retained loss"] = [f"{rise:+z.3f}" for rise in rises]
    elif second := next((figure for figure in _SECOND_FIGURES if figure in reports[0]), None):
        values = [f"{found[second]['value']:.3f}" if second in found else "-" for found in reports]
        columns[_SECOND_FIGURES[second]] = values
    return columns | {"Vs. baseline" if result["against"] else "Vs. first": [versus[one] for one in names]}


def _print_several(result: Report, name: str) -> None:
    columns = leaderboard(result, name)
    names, prefix = columns["Run"], ""
    if max(map(len, names)) > WIDTH // 2:
        prefix = "".join(os.path.commonprefix(names).rpartition("/")[:2])
    say_wrapped(f"{name}, best first" + f", in {prefix}" * bool(prefix))
    print_table(
        columns | {"Run": [one.removeprefix(prefix) for one in names]},
        ("Prompts", "Retained loss", *_SECOND_FIGURES.values()),
    )
    compared = [one for one in result["comparisons"] if one["set"] == name]
    if len(compared) == 1:
        say_wrapped(
            between(compared[0] | {"reasons": [one for one in compared[0]["reasons"] if not _is_damage(result, one)]})
        )
    runs_with: dict[str, list[str]] = {}
    for run in result["runs"]:
        # The first reason is enough here. The page and the JSON have all.
        for reason in run["sets"][name]["reasons"][:1]:
            runs_with.setdefault(reason, []).append(run["name"])
    for reason, runs in runs_with.items():
        say_wrapped(f"{', '.join(runs)}: {reason}", "yellow")


def _is_damage(result: Report, reason: str) -> bool:
    return any(reason in run["damage"] for run in result["runs"])


def print_result(result: Report) -> None:
    runs = result["runs"]
    for name in runs[0]["sets"]:
        (_print_several if runs[1:] else _print_one)(result, name)
    for name, found in runs[0]["retain"].items() if len(runs) == 1 else ():
        say_wrapped(f"Loss per token on {name}, change: {spelled('loss_change', found['loss_change'])}.")
    if gate := result["gate"]:
        failures = gate["failures"]
        more = [f"So do {len(failures) - FAILURES_NAMED} more."] * (len(failures) > FAILURES_NAMED)
        say_wrapped(" ".join([*failures[:FAILURES_NAMED], *more]) or "The gate is passed.")
