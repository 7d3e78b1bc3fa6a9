"""Successive halving: which trial trains next, and which one wins."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from neuron_po.sweeping.grid import rounds


@dataclass
class Standing:
    """A trial at one step, on the prompts that choose."""

    step: int
    decided_by: str | None = None
    figure: dict[str, Any] | None = None
    merit: list[float] = field(default_factory=list)
    """The figure's lead over the start, and then what breaks ties. Higher is better."""
    damage: list[str] = field(default_factory=list)
    """With any, it cannot win. A trial that diverged has that here, and no figure."""


def search(trials: int, halving: bool, turn: Callable[[int, float], Standing]) -> tuple[list[int], dict[int, Standing]]:
    """`turn` trains a trial to a share of its steps. Returns the trials, best first, and where each stopped.

    The first is the winner, unless every trial is damaged.
    """
    standings: dict[int, Standing] = {}
    reached: dict[int, float] = {}

    def ranked() -> list[int]:
        # Those that went further come first: figures of different rounds cannot be compared.
        return sorted(
            range(trials), key=lambda one: (not standings[one].damage, reached[one], standings[one].merit), reverse=True
        )

    def advance(trial: int, share: float) -> None:
        standings[trial], reached[trial] = turn(trial, share), share

    for count, share in rounds(trials, halving):
        going_on = [one for one in ranked() if not standings[one].damage][:count] if standings else range(trials)
        for trial in sorted(going_on):
            advance(trial, share)
    while not standings[leader := ranked()[0]].damage and reached[leader] < 1:
        advance(leader, 1.0)
    return ranked(), standings
