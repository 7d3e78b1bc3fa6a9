"""The shape of a device batch. It follows from the job alone, so the graphs do too."""

import math
from dataclasses import dataclass, replace
from typing import Literal

# A row has a slot for one answer in so many tokens.
TOKENS_PER_SLOT = 8
# A token that several answers share is scored for each, so a row has more entries than tokens.
ENTRIES_PER_TOKEN = 2
RowKind = Literal["trees", "sequences", "encoder"]


@dataclass(frozen=True)
class BatchFormat:
    rows: int
    tokens: int
    answers: int = 2
    """The most answers in one example."""
    context_rows: int = 1
    """The most rows that one example spans."""
    kind: RowKind = "trees"
    """`sequences` gives each answer a row of its own, prompt included; `encoder` also keeps the prompt apart."""
    reads_last_token: bool = False
    """A reward is read at a sequence's last token; a language model predicts each token from the one before."""
    keeps_last_token: bool = False
    """A last token predicts nothing, and is left out unless a router's load must count it."""
    scored_tokens: int | None = None
    """The most in a row that the head sees. None for all of them."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows if self.kind == "trees" else self.rows * self.answers, self.tokens

    @property
    def examples_per_row(self) -> int:
        return max(self.tokens // TOKENS_PER_SLOT // self.answers, 1) if self.kind == "trees" else 1

    @property
    def examples(self) -> int:
        return self.rows * self.examples_per_row

    @property
    def entries(self) -> int:
        return self.shape[0] * self.tokens * (ENTRIES_PER_TOKEN if self.kind == "trees" else 1)

    @property
    def spare_tokens(self) -> int:
        """What an example needs beyond its own tokens: the token before each fork is laid once for each branch."""
        forks = self.kind == "trees" and self.keeps_last_token and not self.reads_last_token
        return self.answers - 1 if forks else 0

    @property
    def example_tokens(self) -> int:
        """The most in one example, prompt and all answers."""
        return self.context_rows * self.tokens - self.spare_tokens

    def grown_for(self, answers: int, example_tokens: int, sequence_tokens: int, can_chain: bool) -> "BatchFormat":
        """For a backend that tolerates changing shapes: room for the largest example and the longest sequence."""
        format = replace(self, answers=answers)
        needed = example_tokens + format.spare_tokens if self.kind == "trees" else sequence_tokens
        if needed <= self.tokens:
            return format
        if self.kind != "trees" or not can_chain:
            return replace(format, tokens=needed)
        # Twice the rows that one needs, so that long examples can share an opening.
        return replace(format, context_rows=max(self.context_rows, 2 * math.ceil(needed / self.tokens)))

    def as_one_row(self) -> "BatchFormat":
        """For a backend that tolerates changing shapes, where one long row shares more than several short ones."""
        if self.kind != "trees":
            return self
        return replace(
            self, rows=1, tokens=self.tokens * (self.rows if self.context_rows == 1 else 1), scored_tokens=None
        )
