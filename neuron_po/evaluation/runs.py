"""A run, checkpoint or adapter that is evaluated: the models that it descends from, and what it has seen."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash
from torch import Tensor

from neuron_po.files import digest_json
from neuron_po.learner.open import Model
from neuron_po.model.weights.adapter import unflatten
from neuron_po.reports.findings import findings
from neuron_po.runs.prompts import Seen, seen_prompts
from neuron_po.runs.view import RunView

TRAINED, START, BASE = range(3)
"""Places in a lineage."""


@dataclass
class EvaluatedRun:
    name: str
    model: Model

    @property
    def is_reward_model(self) -> bool:
        return self.model.job.objective.is_reward_model

    def model_at(self, place: int) -> Model:
        return self.model if place == TRAINED else self.model.before

    def adapter(self, place: int) -> Tensor:
        model = self.model_at(place)
        if place != BASE:
            return model.adapter if place == TRAINED else model.start
        model_spec, bare = model.model_spec, model.start.clone()
        views = unflatten(model_spec.trainable(), bare)
        for target in model_spec.targets:
            views[target.b].zero_()
        return bare

    @cached_property
    def lineage(self) -> list[str]:
        """A key for the trained model, its start and the bare base model. A reward model has only the first."""
        places = [TRAINED] if self.is_reward_model else [TRAINED, START, BASE]
        return [model_key(self.model_at(place), self.adapter(place)) for place in places]

    @cached_property
    def reference_key(self) -> str:
        separate = self.model.reference
        return model_key(separate, separate.adapter) if separate else self.lineage[START]

    @cached_property
    def seen(self) -> Seen:
        return seen_prompts(self.model.run) if self.model.run else Seen(complete=False)

    def has_seen(self, prompts: np.ndarray) -> np.ndarray:
        return np.isin(prompts, self.seen.trained) | np.isin(prompts, self.seen.chosen_on)

    def damage_in_training(self) -> list[str]:
        return damage_found(self.model.run.view()) if self.model.run else []

    @property
    def baseline_key(self) -> object:
        """All that the objective's own accuracy is relative to."""
        job, objective = self.model.job, self.model.job.objective
        if objective.needs_reference:
            return job.type, self.reference_key, objective.needs_baseline, objective.tail_weight
        return job.type, None if objective.is_reward_model else objective.losses


def damage_found(view: RunView) -> list[str]:
    return [f"{one.title} in training. {one.evidence}" for one in findings(view) if one.is_damage]


def model_key(model: Model, adapter: Tensor) -> str:
    """By what the model computes: a LoRA whose B is zero leaves no trace, whatever its seed and rank."""
    model_spec, digest = model.model_spec, xxhash.xxh3_128()
    tensors = unflatten(model_spec.trainable(), adapter)
    for target in model_spec.targets:
        if tensors[target.b].any():
            digest.update(f"{target.module} {target.size.scaling:g}".encode())
        else:
            del tensors[target.a], tensors[target.b]
    for name in sorted(tensors):
        digest.update(tensors[name].numpy().tobytes())
    base, start_adapter, *_ = model.identity()
    return digest_json([base, model_spec.changes_frozen_weights and start_adapter, digest.hexdigest()])
