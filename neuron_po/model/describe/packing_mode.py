"""The three ways in which a model can run."""

from dataclasses import dataclass
from typing import Literal

Rows = Literal["trees", "sequences", "encoder"]


@dataclass(frozen=True)
class Logits:
    """What a model does to its head's products z: softcap * tanh(scale * z / softcap), or scale * z with no cap."""

    scale: float = 1.0
    softcap: float | None = None


@dataclass(frozen=True)
class PackingMode:
    rows: Rows
    """What a row holds: a tree of sequences, one sequence, or one answer whose prompt goes to an encoder."""
    reason: str
    shards: bool = False
    logits: Logits = Logits()

    @property
    def name(self) -> str:
        if self.rows != "trees":
            return "one sequence a row"
        return "packed and sharded" if self.shards else "packed, whole on each core"

    @property
    def cost(self) -> str:
        if self.shards:
            return "nothing"
        memory = "each core holds the whole model"
        if self.rows == "trees":
            return memory
        prompt = "a prompt is computed again for each answer, " if self.rows == "sequences" else ""
        return f"each answer is padded to a whole row, {prompt}and {memory}"
