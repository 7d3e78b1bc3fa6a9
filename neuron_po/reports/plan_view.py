"""`plan`, on one screen."""

from typing import Any

from rich.text import Text

from neuron_po import console
from neuron_po.reports.terminal import counted, run_lines, steps_line

BAR_WIDTH = 30


def _rows(numbers: list[int], total: int) -> str:
    return f"row{'s' * (total > 1)} {', '.join(map(str, numbers))}{', ...' * (total > len(numbers))}"


def print_plan(plan: dict[str, Any]) -> None:
    lines = list(run_lines(plan).items())
    lines += [("Columns", f"{layout} ({count} rows)") for layout, count in list(plan["layouts"].items())[:3]]
    template = plan["template"] or "none"
    if plan["template"] and any("plain text" in layout for layout in plan["layouts"]):
        template += "; plain text is used as it is (dataset.chat_template=model wraps it in turns)"
    lines.append(("Template", template))
    lines.append(("Kept", f"{plan['examples']} examples from {plan['rows']} rows; {plan['eval_examples']} held out"))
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
    memory = {name.replace("_", " "): console.size(size) for name, size in plan["memory"].items()}
    lines += [
        ("Steps", steps_line(plan)),
        (
            "Fill",
            f"{plan['fill']:.0%} of slots hold text, against {plan['padded_fill']:.0%} with one padded sequence a row",
        ),
        (
            "Memory",
            f"about {memory.pop('total')} a rank: {', '.join(f'{name} {size}' for name, size in memory.items())}",
        ),
        ("Cache", plan["cache"]),
        *([("Faster", plan["advice"])] if plan["advice"] else []),
    ]
    for name, text in lines:
        console.say(f"{name:<10}{text}", console=console.out)
    for warning in plan["warnings"]:
        console.say(f"Warning: {warning}", "yellow", console.out)
    if plan["shown"]:
        console.say("\nScored tokens stand between [[ and ]].", console=console.out)
    for example in plan["shown"]:
        console.out.print(_example(example, plan["type"]), soft_wrap=True)


def _example(example: dict[str, Any], objective: str) -> Text:
    text, prompt = Text(f"\nRow {example['row']}\n", style="none"), example["prompt"]

    def add(content: str, style: str = "") -> None:
        # Newlines are shown, so that a text cannot pass for another line of this output.
        text.append(console.printable(content).replace("\n", "\\n"), style)

    def mark_cut(count: int) -> None:
        add(f"<{count} tokens cut>" * (count > 0), "red")

    add(f"{'prompt':<12}", "bold")
    mark_cut(prompt["cut"] * (prompt["cut_from"] == "start"))
    add(prompt["text"], "dim")
    mark_cut(prompt["cut"] * (prompt["cut_from"] == "end"))
    single = ("desirable" if example["value"] else "undesirable") if objective == "kto" else "answer"
    for name, answer in zip(
        ("chosen", "rejected") if example["answers"][1:] else (single,), example["answers"], strict=True
    ):
        text.append(f"\n{name:<12}", "bold")
        for part in answer["parts"]:
            add(f"[[{part['text']}]]" if part["scored"] else part["text"], "green" if part["scored"] else "dim")
        mark_cut(answer["cut"])
    return text
