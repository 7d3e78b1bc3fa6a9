"""What a run says in the terminal: its header, log lines and summary."""

import shlex
from pathlib import Path
from typing import Any

from neuron_po import console
from neuron_po.reports.cost import cost_lines
from neuron_po.reports.findings import findings
from neuron_po.runs.view import RunView, eval_accuracy

_LOGGED = {
    "reward": "reward",
    "completions/mean_length": "length",
    "loss": "loss",
    "rewards/accuracies": "accuracy",
    "accuracy": "accuracy",
    "rewards/margins": "margin",
    "margin": "margin",
    "mean_token_accuracy": "token accuracy",
    "kl": "KL",
    "grad_norm": "gradient",
    "learning_rate": "rate",
}


def counted(reasons: dict[str, int]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in reasons.items())


def run_lines(about: dict[str, Any]) -> dict[str, str]:
    world, tensor, tokens = about["world_size"], about["tensor_parallel_size"], about["trained_tokens"]
    instance = f" on a {about['instance']}" if about["instance"] else ""
    return {
        "Job": f"{about['type']} ({' + '.join(about['losses'])}) on {about['model']}",
        "Backend": f"{about['backend']} in {about['precision']} ({about['backend_reason']})",
        "Layout": f"{world} rank(s){instance}: tensor parallel {tensor} x data parallel {world // tensor}",
        "Trainable": f"{about['trainable_parameters']:,} parameters"
        + f", with the rows of {' '.join(tokens)}" * bool(tokens),
    }


def steps_line(about: dict[str, Any]) -> str:
    rows, tokens = about["shape"]
    batches = f"; an epoch has {about['batches']} batches of [{rows},{tokens}]"
    return f"{about['steps']}, each of {about['batch_size']} examples" + batches * about["fixed_shapes"]


def header(about: dict[str, Any]) -> None:
    data = f"{about['examples']} examples ({about['truncated']} cut), {about['eval_examples']} held out"
    data += f"; {counted(about['labels'])}" if about["labels"] else ""
    data += f"; dropped: {counted(about['dropped'])}" if about["dropped"] else ""
    data += f"; dropped from eval: {counted(about['eval_dropped'])}" if about["eval_dropped"] else ""
    lines = run_lines(about) | {
        "Data": data,
        "Steps": steps_line(about) + f", {about['fill']:.0%} full" * about["fixed_shapes"],
        "Cache": about["cache"] + ". Compiling now, to fill it." * about["will_compile"],
    }
    for name, text in lines.items():
        console.say(f"{name:<10}{text}")


def log_line(entry: dict[str, Any], steps: int) -> None:
    prefix = "eval_" if any(name.startswith("eval_") for name in entry) else ""
    shown = {label: entry[prefix + name] for name, label in _LOGGED.items() if prefix + name in entry}
    if "margin" in shown:
        shown.pop("token accuracy", None)
    values = "  ".join(f"{label} {value:.4g}" for label, value in shown.items())
    console.say(f"{'eval' if prefix else 'step'} {entry['step']:>{len(str(steps))}}/{steps}  {values}")


def _held_out_reward_line(run: RunView) -> str:
    line = f"Held-out reward: {run.latest()['eval_reward']:.4g}, on {run.insights['data']['eval_examples']} prompts."
    return line + (f" Before training: {run.start['eval_reward']:.4g}." if "eval_reward" in run.start else "")


def _held_out_line(run: RunView) -> str:
    loss, accuracy = run.latest()["eval_loss"], run.held_out_accuracy()
    line = "Held-out " if accuracy is None else f"Held-out accuracy: {accuracy:.1%}, "
    line += f"loss {loss:.4f}, on {run.insights['data']['eval_examples']} examples."
    if not run.start:
        return line
    accuracy = eval_accuracy(run.start)
    before = "" if accuracy is None else f"{accuracy:.1%}, "
    return f"{line} Before training: {before}loss {run.start['eval_loss']:.4f}."


def _next_line(run: RunView, folder: Path) -> str:
    quoted = shlex.quote(str(folder))
    tries = f"sample {quoted}" if not run.job.objective.is_reward_model else f"score {quoted} --output scores.jsonl"
    steps = [f"try it with `neuron-po {tries}`", "measure it with `neuron-po evaluate`"]
    if run.job.packaging == "adapter":
        steps.append("merge it with `neuron-po export`")
    return f"Next: {', '.join(steps[:-1])}, or {steps[-1]}."


def summary(folder: Path) -> None:
    run = RunView.read(folder)
    latest = run.latest()
    for finding in findings(run):
        console.say(f"{finding.title}. {finding.evidence} {finding.remedy}", "yellow", console.out)
    early = " (stopped early)" * (latest["step"] < run.state["max_steps"])
    lines = [
        f"Trained {latest['step']} steps{early} in {latest['train_runtime']:.0f} s, "
        f"{latest['train_samples_per_second']:.2f} examples per second."
    ]
    if "eval_reward" in latest:
        lines.append(_held_out_reward_line(run))
    elif "eval_loss" in latest:
        lines.append(_held_out_line(run))
    lines += [f"{label}: {text}" for label, text in cost_lines(run).items()]
    places = {"Adapter": "adapter", "Merged model": "merged", "Report": "report.html"}
    lines += [f"{label}: {folder / name}" for label, name in places.items() if (folder / name).exists()]
    lines.append(_next_line(run, folder))
    console.say("\n".join(lines), console=console.out)
