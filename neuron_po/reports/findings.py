"""What a run's numbers mean, in plain words, each with its remedy."""

from dataclasses import dataclass
from statistics import fmean

from neuron_po.reports.rollouts import length_reward_correlation
from neuron_po.runs.view import ACCURACIES, RunView, eval_accuracy

FALLEN_SHARE = 0.25
LEAST_GAIN, CLEAR_RISE = 0.01, 0.1
CHANCE, LEAST_ACCURACY_GAIN = 0.5, 0.1
# AdamW moves a weight by about the learning rate in a step. Less than this in a whole run is lost in rounding.
LEAST_TRAVEL = 1e-7
# A step's loss is taken before its update, and the first update often warms up at a rate of zero.
FEWEST_TELLING_STEPS = 4
LENGTH_CORRELATION, LEAST_HELD_OUT = 0.85, 10
STUCK_REWARD = -1.0
EQUAL_GROUPS, CUT_OFF_SHARE, COLLAPSED_ENTROPY = 0.9, 0.5, 0.2


@dataclass(frozen=True)
class Finding:
    title: str
    evidence: str
    remedy: str
    is_damage: bool = False
    """Whether it keeps `evaluate` from calling the run better."""


def findings(run: RunView) -> list[Finding]:
    if run.job.reward:
        # Each step has new answers, so its loss need not fall.
        found = [_rewards_are_equal(run), _cut_off(run), _entropy_collapsed(run), _reward_follows_length(run)]
    else:
        loss = _held_out_loss_rose(run) or _nothing_learned(run)
        found = [_both_falling(run), loss, _follows_length(run), _baseline_stuck(run)]
    return [finding for finding in found if finding]


def _late(values: list[float]) -> float:
    return fmean(values[-max(len(values) // 4, 1) :])


def _early_loss(losses: list[float]) -> float:
    """The first entry may be a lucky batch, and the first quarter may hold all of the fall."""
    return max(losses[0], _late(losses[::-1]))


def _fell(before: float, after: float, share: float) -> bool:
    return before - after > share * abs(before)


def _both_falling(run: RunView) -> Finding | None:
    objective = run.job.objective
    chosen, rejected = run.values("rewards/chosen"), run.values("rewards/rejected")
    if not objective.needs_reference or not objective.reads("beta") or not chosen or not rejected:
        return None
    fall = -_late(chosen) / objective.option("beta")
    before = -_late(run.values("logps/chosen")) - fall
    if fall <= FALLEN_SHARE * before or _late(rejected) >= 0:
        return None
    return Finding(
        "Both log-probabilities are falling",
        f"Chosen answers fell from {-before:.1f} under the reference to {-before - fall:.1f}, and rejected ones fell "
        "too. The model now prefers other text to both.",
        f"Lower train.learning_rate{_or(objective.remedy_for_falling_logps)}, or raise loss.beta.",
        is_damage=True,
    )


def _or(remedy: str) -> str:
    return f", or {remedy}" if remedy else ""


def _nothing_learned(run: RunView) -> Finding | None:
    evidence = _weights_stood_still(run) or (_flat_held_out(run) if _has_both_ends(run) else _flat_training(run))
    if evidence is None:
        return None
    return Finding(
        "Nothing was learned",
        evidence,
        "Try another train.learning_rate (LoRA usually wants 1e-5 to 5e-4) or more steps, and check the labels "
        "with `neuron-po plan --show 3`.",
    )


def _has_both_ends(run: RunView) -> bool:
    return bool(run.start) and "eval_loss" in run.latest()


def _weights_stood_still(run: RunView) -> str | None:
    steps, rate = run.state["global_step"], run.job.train.learning_rate
    if run.state["max_steps"] == 1 and run.values("learning_rate") == [0]:
        return "The only step had a learning rate of 0, so the weights did not move."
    if run.state["max_steps"] * rate < LEAST_TRAVEL:
        return f"In {steps} steps at a learning rate of {rate:g}, the weights {'barely' if rate else 'never'} moved."
    return None


def _flat_held_out(run: RunView) -> str | None:
    """The same examples before and after, so no batch's luck is in it."""
    before, after = run.start["eval_loss"], run.latest()["eval_loss"]
    accuracy, to_beat = run.held_out_accuracy(), max(eval_accuracy(run.start) or 0, CHANCE)
    if _fell(before, after, LEAST_GAIN) or (accuracy or 0) >= to_beat + LEAST_ACCURACY_GAIN:
        return None
    with_accuracy = "" if accuracy is None else f", at an accuracy of {accuracy:.0%}"
    return f"On held-out examples the loss went from {before:.4f} to {after:.4f}{with_accuracy}."


def _flat_training(run: RunView) -> str | None:
    losses, accuracies = run.values("loss"), run.values(*ACCURACIES)
    if len(losses) < 2 or run.state["global_step"] < FEWEST_TELLING_STEPS:
        return None
    accuracy = run.held_out_accuracy() or (_late(accuracies) if accuracies else 0)
    if _fell(_early_loss(losses), _late(losses), LEAST_GAIN) or accuracy >= CHANCE + LEAST_ACCURACY_GAIN:
        return None
    return f"The training loss went from {_early_loss(losses):.4f} to {_late(losses):.4f}."


def _held_out_loss_rose(run: RunView) -> Finding | None:
    losses, (steps, held_out_losses) = run.values("loss"), run.series("eval_loss")
    if len(held_out_losses) < 2:
        return None
    best, last = min(held_out_losses), held_out_losses[-1]
    if not _fell(-best, -last, CLEAR_RISE):
        return None
    step = steps[held_out_losses.index(best)]
    rise = f"The held-out loss rose from {best:.3f} {f'at step {step}' if step else 'before training'} to {last:.3f}"
    if len(losses) < 2 or not _fell(_early_loss(losses), _late(losses), CLEAR_RISE):
        remedy = "Lower train.learning_rate, and check that the held-out labels mean what the training labels do."
        return Finding("The model got worse on held-out examples", f"{rise}.", remedy)
    remedy = "Train for fewer steps or on more data"
    if run.best_step:
        remedy += f". The adapter that is exported is that of step {run.best_step}."
    else:
        remedy += ", or set train.eval_steps and train.load_best_model_at_end=true."
    fall = f"the training loss fell from {_early_loss(losses):.3f} to {_late(losses):.3f}"
    return Finding("The model is overfitting", f"{rise}, while {fall}.", remedy)


def _follows_length(run: RunView) -> Finding | None:
    correlation = run.insights.get("length_correlation") or 0
    if abs(correlation) < LENGTH_CORRELATION or run.insights["data"]["eval_examples"] < LEAST_HELD_OUT:
        return None
    return Finding(
        "The margin only follows length",
        f"On held-out pairs the margin and the difference in length correlate at {correlation:.2f}: the model prefers "
        f"whichever answer is {'longer' if correlation > 0 else 'shorter'}.",
        f"Add pairs in which length points the other way{_or(run.job.objective.remedy_for_length_bias)}.",
    )


def _baseline_stuck(run: RunView) -> Finding | None:
    # A loss of the user's own may log a `kl` too.
    clamped, raw = run.values("kl"), run.values("kl_unclamped")
    if not run.job.objective.needs_baseline or len(clamped) < 2 or any(clamped[len(clamped) // 2 :]):
        return None
    if _late(raw) * run.job.objective.option("beta") > STUCK_REWARD:
        return None
    return Finding(
        "KTO's baseline is stuck at zero",
        f"The KL estimate is {_late(raw):.1f} before it is clamped to zero: even unrelated answers keep losing "
        "probability, and the loss does not resist that.",
        "Lower train.learning_rate or loss.undesirable_weight. A baseline that is only a little below zero is normal.",
    )


def _rewards_are_equal(run: RunView) -> Finding | None:
    shares = run.values("frac_reward_zero_std")
    # Only late in a run, it is what success looks like.
    if not shares or fmean(shares) < EQUAL_GROUPS:
        return None
    return Finding(
        "The answers to a prompt all get the same reward",
        f"That holds for {fmean(shares):.0%} of prompts, at a mean reward of {fmean(run.values('reward')):.3g}. The "
        "model learns only from answers that differ.",
        "Give partial credit, use prompts that the model sometimes gets right and sometimes wrong, or raise "
        "rollout.n or rollout.temperature.",
    )


def _cut_off(run: RunView) -> Finding | None:
    shares = run.values("completions/clipped_ratio")
    if not shares or _late(shares) <= CUT_OFF_SHARE:
        return None
    return Finding(
        "Most answers are cut off",
        f"Late in the run, {_late(shares):.0%} reach the limit of {run.job.sampling.max_new_tokens} tokens, so the "
        "reward sees unfinished text.",
        "Raise rollout.max_new_tokens, set rollout.stop, or ask for short answers in the prompt.",
    )


def _entropy_collapsed(run: RunView) -> Finding | None:
    entropies = run.values("entropy")
    if len(entropies) < 2 or _late(entropies) >= COLLAPSED_ENTROPY * _late(entropies[::-1]):
        return None
    return Finding(
        "The entropy collapsed",
        f"It fell from {_late(entropies[::-1]):.2f} to {_late(entropies):.2f} per token, so the model hardly tries "
        "other answers any more.",
        "Unless the reward is as high as you need, lower train.learning_rate"
        + _or("raise loss.beta" if run.job.objective.reads("beta") else "raise rollout.temperature")
        + ".",
    )


def _reward_follows_length(run: RunView) -> Finding | None:
    correlation = length_reward_correlation(run.insights, LEAST_HELD_OUT)
    if abs(correlation) < LENGTH_CORRELATION:
        return None
    return Finding(
        "The reward only follows length",
        f"Among the answers to a prompt, reward and length correlate at {correlation:.2f}: the model is taught to "
        f"write {'more' if correlation > 0 else 'less'}.",
        "Unless you want that, add a reward that checks the content, or one that offsets length.",
    )
