"""`estimate`, on one screen."""

import shlex
from typing import Any

from neuron_po import console
from neuron_po.reports.cost import bounding_engine


def _span(bounds: list[float]) -> str:
    return " to ".join(f"{float(f'{bound:.2g}'):,g}" for bound in bounds)


def _dollars(bounds: list[float]) -> str:
    return " to ".join(f"${bound:,.{2 if bounds[1] < 100 else 0}f}" for bound in bounds)


def _time(hours: list[float]) -> str:
    unit, factor = ("hours", 1) if hours[1] >= 2 else ("minutes", 60) if hours[1] >= 1 / 30 else ("seconds", 3600)
    return f"{_span([bound * factor for bound in hours])} {unit}"


def _option_lines(option: dict[str, Any]) -> list[str]:
    machine = f"{option['nodes']} x " * (option["nodes"] > 1) + option["instance"]
    price = option["dollars_an_hour"]
    cost = f", {_dollars(option['total_dollars'])} at ${price:.2f} an hour" * (price > 0)
    names = {"hours": "Training", "compile_hours": "compiling", "load_hours": "loading"}
    parts = ", ".join(f"{name} {_time(option[key])}" for key, name in names.items())
    bound = f", bound by {bounding_engine(engines)}" if (engines := option["seconds_by_engine"]) else ""
    return [
        f"{machine}: {_time(option['total_hours'])}{cost}",
        *[f"  {parts}"] * any(option["compile_hours"]),
        f"  {option['flops']:.3g} FLOPs{bound}; about {console.size(option['memory']['total'])} a process",
        f"  {shlex.join(option['overrides'])}",
    ]


def _basis(result: dict[str, Any]) -> str:
    rate, options = result["rate"], result["options"]
    low, high = rate["share_of_peak"]
    if rate["measured"]:
        share = f", {low:.1%} of the chip's rates" if low else ""
        basis = f"This is an estimate, at the rate of {rate['source']}{share}."
    else:
        basis = (
            f"This is an estimate: neuron-po has not been timed on Trainium. It assumes {low:.0%} to {high:.0%} of the "
            f"chip's rates, as in {rate['source']}. For a narrower range, time a short run and add --calibrate RUN."
        )
    if not any(options[0]["compile_hours"]):
        return basis
    compiling = "A job whose graphs are in the cache compiles nothing."
    return f"{basis} {compiling} Listed prices are of {result['prices_date']}; --price sets yours."


def print_estimate(result: dict[str, Any]) -> None:
    title = f"{result['model']}, {result['steps']:,} steps"
    if sweep := result["sweep"]:
        title += f" a run; {sweep['trials']} trials take as many steps as {sweep['runs_of_steps']:.3g} runs"
    blocks = [title]
    blocks += ["\n".join(_option_lines(option)) for option in result["options"]]
    blocks += [f"{one['instance']}: does not fit. {one['reason']}" for one in result["does_not_fit"]]
    blocks.append("\n".join([*result["notes"], *([_basis(result)] if result["options"] else [])]))
    console.say("\n\n".join(filter(None, blocks)), console=console.out)
