"""Harm that a run did beside its gain. A measured rise is enough: on a small set, doubt must not pass a gate."""

import numpy as np

from neuron_po.evaluation.figures import PolicyScores
from neuron_po.evaluation.verdicts import Measured
from neuron_po.reports.findings import FALLEN_SHARE

# In nats per token. Of answers that were nearly certain, a quarter is no harm.
LEAST_RISE = 0.05


def _losses(scores: PolicyScores, records: np.ndarray) -> tuple[float, float] | None:
    """Per token of the best answers, before and after."""
    before, after = (
        scores.per_token(-one, scores.table.ranks == 0).only(records) for one in (scores.before, scores.after)
    )
    return (before.value, after.value) if before else None


def fallen_likelihood(name: str, run: Measured) -> list[str]:
    """A run can win every pair by making both answers unlikely, and then writes something else."""
    scores = run.scores
    if not isinstance(scores, PolicyScores) or scores.kind != "preferences":
        return []
    before, after = _losses(scores, run.unseen) or (0, 0)
    if after - before <= max(FALLEN_SHARE * before, LEAST_RISE):
        return []
    return [
        f"The preferred answers of {name} became much less likely: their loss per token rose from {before:.2f} to "
        f"{after:.2f}."
    ]


def forgetting(name: str, run: Measured, tolerance: float) -> list[str]:
    """Prompts that were trained on count here: an earlier round's data is a fair thing to retain."""
    scores = run.scores
    assert isinstance(scores, PolicyScores)
    before, after = _losses(scores, scores.table.records) or (0, 0)
    if after <= before + tolerance:
        return []
    return [f"The loss per token on {name} rose from {before:.2f} to {after:.2f}, by more than {tolerance:g}."]
