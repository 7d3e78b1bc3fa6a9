"""What a run's numbers mean, in plain words, each with its remedy."""

from dataclasses import dataclass
from statistics import fmean

from neuron_po.reports.runs import RunView

FALLEN_SHARE = 0.25
LEAST_GAIN = 0.01
OVERFIT_RATIO = 1.1
LENGTH_CORRELATION, LEAST_HELD_OUT = 0.85, 10
STUCK_REWARD = -1.0


@dataclass(frozen=True)
class Finding:
    title: str
    evidence: str
    remedy: str


def findings(run: RunView) -> list[Finding]:
    checks = _both_falling, _nothing_learned, _overfitting, _follows_length, _baseline_stuck
    return [finding for check in checks if (finding := check(run))]


def _late(values: list[float]) -> float:
    return fmean(values[-max(len(values) // 4, 1) :])


def _both_falling(run: RunView) -> Finding | None:
    chosen, rejected = run.values("rewards/chosen"), run.values("rewards/rejected")
    if not run.job.needs_reference or not chosen or not rejected:
        return None
    fall = -_late(chosen) / run.job.loss_option("beta")
    before = -_late(run.values("logps/chosen")) - fall
    if fall <= FALLEN_SHARE * before or _late(rejected) >= 0:
        return None
    remedy = "raise loss.desirable_weight" if run.job.type == "kto" else "add an SFT term with loss.type=[sigmoid,sft]"
    return Finding(
        "Both log-probabilities are falling",
        f"Chosen answers fell from {-before:.1f} under the reference to {-before - fall:.1f}, and rejected ones fell "
        "too. The model is moving to text that is in neither.",
        f"Lower train.learning_rate, raise loss.beta, or {remedy}.",
    )


def _nothing_learned(run: RunView) -> Finding | None:
    losses = run.values("loss")
    if len(losses) < 2 or _late(losses) < (1 - LEAST_GAIN) * losses[0]:
        return None
    return Finding(
        "Nothing was learned",
        f"The loss went from {losses[0]:.4f} to {_late(losses):.4f}.",
        "Try another train.learning_rate (LoRA usually wants 1e-5 to 5e-4) or more steps, and check the labels "
        "with `neuron-po plan --show 3`.",
    )


def _overfitting(run: RunView) -> Finding | None:
    losses, (steps, held_out) = run.values("loss"), run.series("eval_loss")
    if len(losses) < 2 or not held_out or _late(losses) * OVERFIT_RATIO >= min(losses[0], held_out[-1]):
        return None
    # With one evaluation, the first training loss stands for the untuned model's.
    best = min(held_out) if held_out[1:] else losses[0]
    if held_out[-1] <= OVERFIT_RATIO * best:
        return None
    when = f"at step {steps[held_out.index(best)]}" if held_out[1:] else "at the start"
    return Finding(
        "The model is overfitting",
        f"The held-out loss rose from {best:.3f} {when} to {held_out[-1]:.3f}, "
        f"while the training loss fell to {_late(losses):.3f}.",
        "Train for fewer steps or on more data, or set train.eval_steps and train.load_best_model_at_end=true.",
    )


def _follows_length(run: RunView) -> Finding | None:
    correlation = run.insights.get("length_correlation")
    if (
        correlation is None
        or abs(correlation) < LENGTH_CORRELATION
        or run.insights["data"]["eval_examples"] < LEAST_HELD_OUT
    ):
        return None
    remedy = " or use loss.type=sigmoid_norm or loss.ld_alpha=0.5" if run.job.type == "dpo" else ""
    return Finding(
        "The margin only follows length",
        f"On held-out pairs the margin and the difference in length correlate at {correlation:.2f}: the model prefers "
        f"whichever answer is {'longer' if correlation > 0 else 'shorter'}.",
        f"Add pairs in which length points the other way{remedy}.",
    )


def _baseline_stuck(run: RunView) -> Finding | None:
    clamped, raw = run.values("kl"), run.values("kl_unclamped")
    if len(clamped) < 2 or any(clamped[len(clamped) // 2 :]) or _late(raw) * run.job.loss_option("beta") > STUCK_REWARD:
        return None
    return Finding(
        "KTO's baseline is stuck at zero",
        f"Before its clamp it is {_late(raw):.1f}: even unrelated answers keep losing probability, "
        "so it holds nothing back.",
        "Lower train.learning_rate or loss.undesirable_weight. A baseline that is only a little below zero is normal.",
    )
