"""A reward model on the engine: a reward run, a reward job, or a published decoder with one label."""

import math
import os
import tempfile
from pathlib import Path
from typing import Any

from transformers.models.auto import modeling_auto

from neuron_po import console
from neuron_po.engine.programs import SCORE
from neuron_po.errors import Refused
from neuron_po.files import digest_json
from neuron_po.job import Job, Overrides
from neuron_po.learner.data import DataSource, reading_settings
from neuron_po.learner.device import Device
from neuron_po.learner.learner import Learner
from neuron_po.learner.open import Model, open_model
from neuron_po.model.describe.config import CONFIG, stored_settings
from neuron_po.planning.placement import USABLE_SHARE
from neuron_po.planning.setup import Setup
from neuron_po.rewards.base import Record, RewardFailed, Scores

_READ = ("prompt", "responses", "tools", "chat_template_kwargs")
_DEVICE_KEYS = ("backend", "target", "compile", "replay", "compiler_flags", "cache_dir", "cache_remote")


def open_reward_model(source: str, overrides: Overrides = ()) -> Model | None:
    """None for a classifier that the engine cannot run."""
    if (os.path.exists(source) or "://" in source) and not os.path.isfile(os.path.join(source, CONFIG)):
        model = open_model(source, overrides)
        if not model.job.objective.is_reward_model:
            raise Refused(f"{source} is of type {model.job.type}, and this needs a reward model: one of type reward.")
        return model
    try:
        settings = stored_settings(source)
    except Refused as refusal:
        raise Refused(
            f"reward: {source} is no function (file.py:name), reward run or classifier: "
            f"{str(refusal).removeprefix('model: ')}"
        ) from None
    if not any(name.endswith("ForSequenceClassification") for name in settings.get("architectures") or ()):
        found = " or ".join(settings.get("architectures") or ["model with no `architectures`"])
        raise Refused(f"reward: {source} is a {found}, and this needs a reward model: a classifier with one label.")
    if (labels := len(settings.get("id2label") or range(settings.get("num_labels", 2)))) != 1:
        raise Refused(f"reward: {source} has {labels} labels, and a reward is one number. Call it from a function.")
    family = settings.get("model_type")
    is_decoder = family in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not (
        family in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or settings.get("is_encoder_decoder")
    )
    return open_model({"type": "reward", "model": source}, overrides) if is_decoder else None


def beside(model: Model, host: Setup, takes_its_shape: bool) -> Model:
    """The model, set to run on the ranks and the device that `host` has."""
    job, layout = host.job, host.layout
    changes = {key: getattr(job, key) for key in _DEVICE_KEYS}
    if takes_its_shape:
        changes |= {"shape": job.shape, "context": job.context, "packing": job.packing, "scored_tokens": None}
    changes |= {"precision": host.choice.precision, "world_size": layout.world, "tensor_parallel_size": layout.tensor}
    return with_job(model, model.job.model_copy(update=changes))


def shares_weights(model: Model, policy: Model) -> bool:
    """Whether it is one more adapter on the policy's frozen weights."""
    changes_them = any(one.model_spec.changes_frozen_weights for one in (model, policy))
    return not changes_them and model.identity()[0] == policy.identity()[0]


def require_room(model: Model, policy: Model) -> None:
    """For its own weights. It scores while the policy holds no activations."""
    choice, layout = policy.setup.choice, policy.setup.layout
    needed = policy.setup.memory.total + model.setup.memory.weights
    if needed > (usable := USABLE_SHARE * choice.memory() / (layout.per_node if choice.shares_memory else 1)):
        raise Refused(
            f"reward: with {model.job.model} beside the policy, a rank needs about {console.size(needed)}, and "
            f"{console.size(usable)} is usable. Raise tensor_parallel_size, or use a reward model with the same base."
        )


def with_job(model: Model, job: Job) -> Model:
    return Model.reopened(job, **model.arguments())


class ModelScorer:
    is_function = False

    def __init__(self, model: Model, name: str, device: Device) -> None:
        # The records come with the usual names, and each of them is wanted.
        dataset = model.job.dataset.model_copy(update={"drop": [], "on_error": "refuse"})
        self.model = with_job(model, model.job.model_copy(update={"dataset": dataset}))
        self.model.columns_are_given = False
        self.model.require_trained_head()
        self.name, self.learner = name, Learner.on(self.model, device)
        limits = self.model.job.dataset.model_dump(mode="json", include={"max_length", "max_prompt_length"})
        self.identity = digest_json([self.model.identity(), reading_settings(self.model.job), limits])

    def score(self, records: list[Record], where: list[str], state: dict[str, Any]) -> Scores:
        """The packer lays a prompt down once for all of its answers."""
        values: list[list[float | None]] = [[None] * len(record["responses"]) for record in records]
        places = [place for place, record in enumerate(records) if record["responses"]]
        read = [{key: records[place][key] for key in _READ if key in records[place]} for place in places]
        with tempfile.TemporaryDirectory(prefix="neuron-po-") as scratch:
            source = DataSource.of(read, f"the answers for {self.name}", Path(scratch))
            examples = self.model.read(source, each_answer=True, cache=False)
            # A cut answer's reward is not the answer's, unless the job says that it is.
            keeps_cut = self.model.job.dataset.overlong in ("truncate", "cut_end")
            numbers = examples.train if keeps_cut else examples.train[~examples.was_cut[examples.train]]
            if not len(numbers):
                return Scores(values)
            passes = self.learner.passes
            work = passes.prepare([examples[number] for number in numbers.tolist()])
            rewards = passes.score(self.learner.state, work).sums[:, 0, SCORE]
            for number, reward in zip(numbers.tolist(), map(float, rewards), strict=True):
                place = places[examples.rows[number]]
                if not math.isfinite(reward):
                    raise RewardFailed(
                        f"The reward model {self.name} gave {where[place]} a reward that is not finite. "
                        "Check its weights, or set precision=float32."
                    )
                values[place][examples.places[number][0]] = reward
        return Scores(values)
