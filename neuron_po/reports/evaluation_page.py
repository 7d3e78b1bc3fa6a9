"""What `evaluate` found, as a page."""

from neuron_po.reports.figure_text import FIGURES, Report, against_start, between, parts_of, present, size, spelled
from neuron_po.reports.leaderboard import leaderboard
from neuron_po.reports.page import COLOURS, templates
from neuron_po.reports.rollouts import prompt_text

ANSWERS_SHOWN = 50
# An axis would stretch mere rounding across its whole width.
NO_SPREAD = 1e-9


def _drawn(name: str, columns: list[Report]) -> Report:
    """One figure's intervals on a common axis, as percentages of its width."""
    figure, found = FIGURES[name], [one.get(name) for one in columns]
    points = [point for one in filter(None, found) for point in (one["low"], one["value"], one["high"])]
    points = [point for point in (*points, figure.even) if point is not None]
    left, right = (0, 1) if figure.is_share and figure.even != 0 else (min(points), max(points))

    def place(value: float) -> float:
        return round(100 * (value - left) / (right - left), 2) if right - left > NO_SPREAD else 50

    def bar(one: Report) -> Report:
        places = {key: place(one["value"] if one[key] is None else one[key]) for key in ("low", "value", "high")}
        return places | {"text": spelled(name, one)}

    even = None if figure.even is None else place(figure.even)
    return {"label": figure.label, "even": even, "bars": [one and bar(one) for one in found]}


def _calibration(found: Report) -> list[Report]:
    """Where the model is well calibrated, each interval covers the line of its confidence."""
    return [
        _drawn("accuracy", [one])
        | {"label": f"{one['from']:.0%} to {one['to']:.0%} sure, {one['pairs']} pairs", "even": 100 * one["confidence"]}
        for one in found.get("calibration", ())
    ]


def _title(label: str, reward: float | None, finish_reason: str) -> str:
    title = f"{label}: no reward" if reward is None else f"{label}: reward {reward:.2f}"
    return title + ", cut off" * (finish_reason == "length")


def _answers(result: Report, name: str) -> list[Report]:
    """An answer that several runs' starts share is shown once."""
    cards = []
    for one in result["answers"].get(name, [])[:ANSWERS_SHOWN]:
        shown: dict[str, Report] = {}
        for run, answers in zip(result["runs"], one["runs"], strict=True):
            if all(answers["before"]["text"] != other["text"] for other in shown.values()):
                shown[f"Before {run['name']}"] = answers["before"]
            shown[run["name"]] = answers["after"]
        names = [_title(label, answer["reward"], answer["finish_reason"]) for label, answer in shown.items()]
        texts = [answer["text"] for answer in shown.values()]
        cards.append({"row": one["row"], "prompt": prompt_text(one["prompt"]), "names": names, "texts": texts})
    return cards


def _panel(columns: list[Report]) -> Report:
    return {
        "sizes": list(map(size, columns)),
        "verdicts": [found.get("verdict") for found in columns],
        "figures": [_drawn(name, columns) for name in present(columns)],
    }


def _set(result: Report, name: str) -> Report:
    runs = result["runs"]
    columns = [run["sets"][name] for run in runs]
    parts = [parts_of(result, found) for found in columns]
    return {
        "name": name,
        "leaderboard": leaderboard(result, name) if runs[1:] else None,
        "verdicts": [against_start(run, found) for run, found in zip(runs, columns, strict=True)],
        "comparisons": [between(one) for one in result["comparisons"] if one["set"] == name],
        "panel": _panel(columns),
        "parts": {title: _panel([of_run[title] for of_run in parts]) for title in parts[0]},
        "calibration": list(map(_calibration, columns)),
        "answers": _answers(result, name),
    }


def render(result: Report) -> str:
    runs = result["runs"]
    return templates.get_template("evaluation.html.jinja").render(
        result=result,
        sets=[_set(result, name) for name in runs[0]["sets"]],
        retained={name: _panel([run["retain"][name] for run in runs]) for name in runs[0]["retain"]},
        colours=COLOURS,
    )
