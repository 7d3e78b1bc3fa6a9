"""What every source of rewards takes and gives."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from neuron_po.errors import RunFailed

Record = dict[str, Any]
"""`prompt`, `responses`, optionally `token_ids` and `finish_reasons` (an item an answer), and any other columns."""


class RewardFailed(RunFailed):
    """Raised on every rank, before the step has changed anything."""


@dataclass
class Scores:
    values: list[list[float | None]]
    """[records][answers]"""
    metrics: dict[str, float] = field(default_factory=dict)
    extras: list[dict[str, list[Any]]] = field(default_factory=list)
    """For each record, the columns that a function gave to `log_extra`, with a value for each answer."""


class Scorer(Protocol):
    name: str
    identity: Any
    """JSON that changes when the source does."""
    is_function: bool
    """A function's None means "does not apply", and a sum goes on without it. A model's means "too long"."""

    def score(self, records: list[Record], where: list[str], state: dict[str, Any]) -> Scores:
        """Every rank calls this with the same records, and gets the same result."""


def by_record(flat: list[Any], records: list[Record]) -> list[list[Any]]:
    """One value for each answer, as a list for each record."""
    values = iter(flat)
    return [[next(values) for _ in record["responses"]] for record in records]


def as_completion(prompt: Any, answer: Any) -> Any:
    """As in TRL: text after a plain prompt, and a list of turns after a conversation."""
    if isinstance(prompt, str) or isinstance(answer, list):
        return answer
    return [answer if isinstance(answer, dict) else {"role": "assistant", "content": answer}]
