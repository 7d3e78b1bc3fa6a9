"""A reward: the weighted sum of its sources."""

import os
import statistics
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from neuron_po.errors import Refused
from neuron_po.job import Overrides, documents, load_job
from neuron_po.job.on_policy import FUNCTION_IN_FILE, Rewards, RewardSource
from neuron_po.rewards.base import Record, Scorer, Scores
from neuron_po.rewards.functions import Bridge, FunctionScorer

if TYPE_CHECKING:
    from neuron_po.distributed.ranks import Ranks
    from neuron_po.learner.learner import Learner
    from neuron_po.learner.open import Model
    from neuron_po.planning.setup import Setup


def reward_sources(reward: Any) -> list[RewardSource]:
    """Whatever a command was given as a reward, as a job's `reward` would hold it."""
    if isinstance(reward, str) and reward.startswith(("{", "[")) and not os.path.exists(reward):
        reward = documents.parse(reward, "The reward")
    entries = reward if isinstance(reward, list | tuple) else [reward]
    # A run on S3 is known by its URL, and not by this machine's copy.
    entries = [getattr(entry, "url", None) or entry if isinstance(entry, os.PathLike) else entry for entry in entries]
    entries = [dict(entry) if isinstance(entry, RewardSource) else entry for entry in entries]
    return load_job({"type": "dpo", "model": "any", "reward": entries}).reward or []


class Reward:
    def __init__(self, scorers: list[Scorer], weights: list[float]) -> None:
        self.scorers, self.weights = scorers, weights
        counts, seen = Counter(scorer.name for scorer in scorers), Counter[str]()
        self.names = []
        for scorer in scorers:
            seen[scorer.name] += 1
            self.names.append(scorer.name if counts[scorer.name] == 1 else f"{scorer.name}_{seen[scorer.name]}")

    def identity(self) -> list[Any]:
        """JSON that changes when a weight, a function's file or a model does."""
        return [[scorer.identity, weight] for scorer, weight in zip(self.scorers, self.weights, strict=True)]

    def __call__(
        self, records: Sequence[Record], where: Sequence[str] | None = None, state: Mapping[str, Any] | None = None
    ) -> Scores:
        """Every rank calls this with the same records, and gets the same result.

        `where` names each record in a message, and `state` holds fields of transformers' TrainerState.
        """
        total = Scores([[] for _ in records], {}, [{} for _ in records])
        if not any(record["responses"] for record in records):
            return total
        named = list(where or (f"record {number}" for number in range(1, len(records) + 1)))
        parts = [scorer.score(list(records), named, dict(state or {})) for scorer in self.scorers]
        for place, lists in enumerate(zip(*(part.values for part in parts), strict=True)):
            total.values[place] = [self._sum(values) for values in zip(*lists, strict=True)]
        for name, part in zip(self.names, parts, strict=True):
            total.metrics |= part.metrics
            if numbers := [value for values in part.values for value in values if value is not None]:
                total.metrics[f"rewards/{name}/mean"] = statistics.fmean(numbers)
                total.metrics[f"rewards/{name}/std"] = statistics.stdev(numbers) if len(numbers) > 1 else 0.0
            for extras, more in zip(total.extras, part.extras, strict=False):
                extras |= more
        return total

    def _sum(self, values: Sequence[float | None]) -> float | None:
        if any(value is None and not scorer.is_function for value, scorer in zip(values, self.scorers, strict=True)):
            return None
        terms = [value * weight for value, weight in zip(values, self.weights, strict=True) if value is not None]
        return sum(terms) if terms else None


@contextmanager
def open_reward(
    sources: Sequence[Any],
    ranks: "Ranks",
    *,
    bridge: Bridge | None = None,
    columns: Collection[str] | None = None,
    policy: "Learner | None" = None,
    overrides: Overrides = (),
) -> Iterator[Reward]:
    """Import the functions and open the models, on every rank.

    `sources` are RewardSources or their JSON, and `columns` all that the data has. Reward models load beside
    `policy`, on its device, if there is one. `overrides` change how a reward model is run.
    """
    entries = TypeAdapter(Rewards).validate_python(list(sources))
    # Functions first: a mistake in one is then found before any model loads.
    scorers: dict[int, Scorer] = {
        place: FunctionScorer(entry, place, ranks, bridge, columns)
        for place, entry in enumerate(entries)
        if entry.is_function
    }
    with ExitStack() as stack:
        if len(scorers) < len(entries):
            scorers |= _model_scorers(entries, ranks, policy, overrides, stack)
        yield Reward([scorers[place] for place in range(len(entries))], [entry.weight for entry in entries])


def require_sources(sources: Sequence[RewardSource] | None) -> None:
    """Refuse a source that is missing or is no reward, without running or loading any."""
    for entry in sources or ():
        if not entry.is_function:
            from neuron_po.rewards.models import open_reward_model

            open_reward_model(str(entry.source))
        elif (found := FUNCTION_IN_FILE.fullmatch(str(entry.source))) and not os.path.isfile(found["file"]):
            raise Refused(f"reward: there is no file {found['file']}.")


def engine_models(
    sources: Sequence[RewardSource], overrides: Overrides = (), policy: "Setup | None" = None
) -> dict[int, "Model"]:
    """The sources that run on the engine, by their place. They share the policy's device, or else the first one's."""
    from neuron_po.rewards.models import beside, open_reward_model

    models: dict[int, Model] = {}
    for place, entry in enumerate(sources):
        if not entry.is_function and (model := open_reward_model(str(entry.source), overrides)):
            host = policy or next((first.setup for first in models.values()), None)
            models[place] = beside(model, host, takes_its_shape=policy is not None) if host else model
    return models


def _model_scorers(
    entries: list[RewardSource], ranks: "Ranks", policy: "Learner | None", overrides: Overrides, stack: ExitStack
) -> dict[int, Scorer]:
    from neuron_po.learner.device import Device, open_device
    from neuron_po.learner.graphs import Graphs
    from neuron_po.rewards.classifier import HostClassifier
    from neuron_po.rewards.models import ModelScorer, require_room, shares_weights

    models = engine_models(entries, overrides, policy.model.setup if policy else None)
    device, scorers = policy.device if policy else None, dict[int, Scorer]()
    for place, entry in enumerate(entries):
        source = str(entry.source)
        if place in models:
            device = device or stack.enter_context(open_device(Graphs(models[place].setup, ranks)))
            sibling = policy.engine if policy and shares_weights(models[place], policy.model) else None
            if policy and not sibling:
                require_room(models[place], policy.model)
            own = Device(device.backend, ranks, device.graphs, sibling)
            scorers[place] = ModelScorer(models[place], Path(source).name, own)
        elif not entry.is_function:
            scorers[place] = HostClassifier(source, ranks)
    return scorers
