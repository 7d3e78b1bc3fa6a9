"""`plan`, on one screen."""

from typing import Any

from rich.text import Text

from neuron_po import console
from neuron_po.reports.terminal import counted, run_lines, steps_line

BAR_WIDTH, PLACES_LISTED = 30, 8
Lines = list[tuple[str, str]]


def _rows(numbers: list[int], total: int) -> str:
    return f"row{'s' * (total > 1)} {', '.join(map(str, numbers))}{', ...' * (total > len(numbers))}"


def print_plan(plan: dict[str, Any]) -> None:
    for name, text in (*run_lines(plan).items(), *_model_lines(plan), *_data_lines(plan), *_work_lines(plan)):
        console.say(f"{name:<10}{text}", console=console.out)
    for warning in plan["warnings"]:
        console.say(f"Warning: {warning}", "yellow", console.out)
    if plan["shown"]:
        console.say("\nScored tokens stand between [[ and ]].", console=console.out)
    for example in plan["shown"]:
        console.out.print(_example(example), soft_wrap=True)


def _model_lines(plan: dict[str, Any]) -> Lines:
    packing_mode = plan["treatment"]
    cost = "" if packing_mode["cost"] == "nothing" else f"; {packing_mode['cost']}"
    lines = [("Treatment", f"{packing_mode['name']} ({packing_mode['reason']}){cost}")]
    if plan["quantization"]:
        lines.append(("Weights", f"frozen in {plan['quantization']}"))
    return lines


def _data_lines(plan: dict[str, Any]) -> Lines:
    lines = [("Columns", f"{layout} ({count} rows)") for layout, count in list(plan["layouts"].items())[:3]]
    if unused := [f"{name} ({count} rows)" for name, count in plan["unused"].items()]:
        lines.append(("Unused", ", ".join(unused[:PLACES_LISTED]) + ", ..." * (len(unused) > PLACES_LISTED)))
    is_used = any("chat turns" in layout for layout in plan["layouts"])
    lines.append(("Template", f"{plan['template']}{'' if is_used else ', not used'}" if plan["template"] else "none"))
    lines.append(("Kept", f"{plan['examples']} examples from {plan['rows']} rows; {plan['eval_examples']} held out"))
    if (rankings := plan["rankings"]) and (rankings["pairs"] > plan["examples"] or rankings["answers_left_out"]):
        left_out = f"; {rankings['answers_left_out']} answers left out" * bool(rankings["answers_left_out"])
        lines.append(("Rankings", f"{rankings['answers']} answers give {rankings['pairs']} pairs{left_out}"))
    if plan["labels"]:
        lines.append(("Classes", counted(plan["labels"])))
    if plan["truncated"]:
        lines.append(("Cut", f"{plan['truncated']} too long ({_rows(plan['truncated_rows'], plan['truncated'])})"))
    lines += [
        ("Dropped", f"{count} {why} ({_rows(plan['dropped_rows'][why], count)})")
        for why, count in plan["dropped"].items()
    ]
    lines += [("", problem) for problem in plan["malformed"]]
    if plan["eval_dropped"] or plan["eval_truncated"]:
        lines.append(("Held out", f"{plan['eval_truncated']} cut; dropped: {counted(plan['eval_dropped']) or 'none'}"))
    width, counts = plan["lengths"]["bin_width"], plan["lengths"]["counts"]
    for place, count in enumerate(counts):
        bar = "#" * -(-count * BAR_WIDTH // max(counts))
        lines.append(("" if place else "Tokens", f"{place * width + 1:>5}-{(place + 1) * width:<5} {bar} {count}"))
    return lines


def _work_lines(plan: dict[str, Any]) -> Lines:
    memory = {name.replace("_", " "): console.size(size) for name, size in plan["memory"].items() if size}
    total, tokens, row = memory.pop("total"), plan["tokens"], plan["shape"][1]
    fill = f"{plan['fill']:.0%} of slots hold text, against {plan['padded_fill']:.0%} with one padded sequence a row"
    lines = {
        "Steps": steps_line(plan),
        "Context": plan["context"] > row and f"an example may take {plan['context']} tokens, in rows of {row}",
        "Sharing": "{written:,} tokens an epoch are laid down as {shared:,}, in {slots:,} slots".format(**tokens),
        "Fill": fill,
        "Memory": f"about {total} a rank: {', '.join(f'{name} {size}' for name, size in memory.items())}",
        "Graph": plan["instructions"] and f"about {plan['instructions']:,} instructions in the largest",
        "Cache": plan["cache"],
        "Faster": plan["advice"],
    }
    return [(name, text) for name, text in lines.items() if text]


def _example(example: dict[str, Any]) -> Text:
    weight = f", weight {example['weight']:g}" * (example["weight"] != 1)
    text, prompt, answers = (
        Text(f"\nRow {example['row']}{weight}\n", style="none"),
        example["prompt"],
        example["answers"],
    )

    def add(content: str, style: str = "") -> None:
        # Newlines are shown, so that a text cannot pass for another line of this output.
        text.append(console.printable(content).replace("\n", "\\n"), style)

    def mark_cut(count: int) -> None:
        add(f"<{count} tokens cut>" * (count > 0), "red")

    add(f"{'prompt':<12}", "bold")
    mark_cut(prompt["cut"] * (prompt["cut_from"] == "start"))
    add(prompt["text"], "dim")
    mark_cut(prompt["cut"] * (prompt["cut_from"] == "end"))
    for answer in answers:
        name = f"rank {answer['rank'] + 1}" if len(answers) > 2 else answer["name"]
        text.append(f"\n{name:<12}", "bold")
        for part in answer["parts"]:
            add(f"[[{part['text']}]]" if part["scored"] else part["text"], "green" if part["scored"] else "dim")
        mark_cut(answer["cut"])
    return text
