"""`plan`, on one screen."""

from typing import Any

from rich.text import Text

from neuron_po import console
from neuron_po.reports.cost import bounding_engine
from neuron_po.reports.terminal import counted, run_lines, steps_line

BAR_WIDTH, PLACES_LISTED = 30, 8
Lines = list[tuple[str, str]]


def _records(numbers: list[int], total: int) -> str:
    listed = numbers[:PLACES_LISTED]
    return f"record{'s' * (total > 1)} {', '.join(map(str, listed))}{', ...' * (total > len(listed))}"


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
    lines = [("Packing", f"{packing_mode['name']} ({packing_mode['reason']}){cost}")]
    if plan["quantization"]:
        lines.append(("Weights", f"frozen in {plan['quantization']}"))
    return lines


def _source_lines(sources: list[dict[str, Any]]) -> Lines:
    """The format that was chosen for each, and in a mixture its share."""
    lines = []
    for source in sources:
        if sources[1:]:
            lines.append(
                ("Source", f"{source['name']}: {source['examples']} examples, {source['share']:.1%} of an epoch")
            )
        lines += [("Format", f"{layout} ({count} records)") for layout, count in source["layouts"].items()]
    return lines


def _data_lines(plan: dict[str, Any]) -> Lines:
    lines = _source_lines(plan["sources"])
    if unused := [f"{name} ({count} records)" for name, count in plan["unused"].items()]:
        lines.append(("Unused", ", ".join(unused[:PLACES_LISTED]) + ", ..." * (len(unused) > PLACES_LISTED)))
    is_used = any("chat turns" in layout for layout in plan["layouts"])
    lines.append(("Template", f"{plan['template']}{'' if is_used else ', not used'}" if plan["template"] else "none"))
    lines.append(("Kept", f"{plan['examples']} examples from {plan['rows']} records; {plan['eval_examples']} held out"))
    if (rankings := plan["rankings"]) and (rankings["pairs"] > plan["examples"] or rankings["answers_left_out"]):
        left_out = f"; {rankings['answers_left_out']} answers left out" * bool(rankings["answers_left_out"])
        lines.append(("Rankings", f"{rankings['answers']} answers give {rankings['pairs']} pairs{left_out}"))
    if plan["labels"]:
        lines.append(("Classes", counted(plan["labels"])))
    if plan["truncated"]:
        lines.append(("Cut", f"{plan['truncated']} too long ({_records(plan['truncated_rows'], plan['truncated'])})"))
    lines += [
        ("Dropped", f"{count} {why} ({_records(plan['dropped_rows'][why], count)})")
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
    total = memory.pop("total")
    lines = {
        "Steps": f"{plan['steps']}, with {plan['batch_size']} examples in each",
        "Sharing": "shared prefixes make {shared:,} tokens of an epoch's {written:,}".format(**plan["tokens"]),
        "Memory": f"about {total} a process: {', '.join(f'{name} {size}' for name, size in memory.items())}",
    }
    return [(name, text) for name, text in (lines | _fixed_shape_lines(plan)).items() if text]


def _fixed_shape_lines(plan: dict[str, Any]) -> dict[str, Any]:
    if not plan["fixed_shapes"]:
        return {}
    row, engines = plan["shape"][1], plan["work"]["seconds_by_engine"]
    return {
        "Steps": steps_line(plan),
        "Context": plan["context"] > row and f"an example may take {plan['context']} tokens, in rows of {row}",
        "Fill": f"{plan['fill']:.0%} of the rows is text, and the rest padding",
        "Bound by": engines and f"{bounding_engine(engines)}, by the chip's documented rates",
        "Graph": plan["instructions"] and f"about {plan['instructions']:,} instructions in the largest",
        "Cache": plan["cache"],
        "Faster": plan["advice"],
    }


def _example(example: dict[str, Any]) -> Text:
    weight = f", weight {example['weight']:g}" * (example["weight"] != 1)
    text, prompt, answers = (
        Text(f"\nRecord {example['row']}{weight}\n", style="none"),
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
