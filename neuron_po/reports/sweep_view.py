"""What `sweep` found, in the terminal and as a page."""

import json
import shlex

from neuron_po import console
from neuron_po.reports.figure_text import Report, against_start
from neuron_po.reports.leaderboard import SHORT_LABELS, Columns, briefly, print_table, say_wrapped
from neuron_po.runs.view import RunView


def _cell(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)


def _best_first(result: Report) -> list[Report]:
    return sorted(result["trials"], key=lambda trial: result["ranking"].index(trial["name"]))


def leaderboard(result: Report) -> Columns:
    trials, figure = _best_first(result), result["decided_by"]
    columns = {"Trial": [trial["name"] for trial in trials]}
    for key in trials[0]["settings"]:
        columns[key.partition(".")[2]] = [_cell(trial["settings"][key]) for trial in trials]
    columns["Steps"] = [f"{trial['steps']}/{trial['planned_steps']}" for trial in trials]
    if figure:
        columns[SHORT_LABELS[figure]] = [
            briefly(figure, {figure: trial["figure"]} if trial["figure"] else {}) for trial in trials
        ]
    notes = ["damaged" if trial["damage"] else "" if trial["finished"] else "stopped" for trial in trials]
    return columns | {"Note": ["best", *notes[1:]] if result["best"] else notes}


def sentences(result: Report) -> list[str]:
    trials = _best_first(result)
    taken, planned = (sum(trial[key] for trial in trials) for key in ("steps", "planned_steps"))
    found = [f"The trials took {taken} of their {planned} steps, and were ranked on {result['chosen_on']} prompts."]
    if not result["best"]:
        return [
            *found,
            "Every trial is damaged, so none wins. Try lower learning rates.",
            f"{trials[0]['name']}: {trials[0]['damage'][0]}",
        ]
    verdict = result["evaluation"]
    claim = against_start({"name": trials[0]["name"], "is_reward_model": result["is_reward_model"]}, verdict)
    found.append(f"On {verdict.get('judged', verdict['prompts'])} other prompts: {claim}")
    if verdict["trained_on"] is None:
        found.append("It is unknown which prompts its start was trained on. The verdict holds only if these are new.")
    if result["at_edge"]:
        found.append(
            f"The best lies at the edge of the range in {' and '.join(result['at_edge'])}: try values beyond it."
        )
    return found


def print_result(result: Report) -> None:
    columns = leaderboard(result)
    print_table(columns, optional=tuple(list(columns)[1:-3]))
    for sentence in sentences(result):
        say_wrapped(sentence)
    best = [f"Best: {result['best']}", f"Its overrides: {shlex.join(result['overrides'])}"] if result["best"] else []
    console.say("\n".join([*best, f"Page: {result['page']}"]), console=console.out)


def render(result: Report, views: list[RunView]) -> str:
    # plotly is slow to import, and `page` needs it.
    from neuron_po.reports import page

    damage = [f"{trial['name']}: {harm}" for trial in result["trials"] for harm in trial["damage"]]
    overview = {"leaderboard": leaderboard(result), "sentences": sentences(result), "damage": damage}
    return page.render(views, sweep=overview | {"best": result["best"] and result["ranking"][0]})
