"""What is refused before a run begins, and what it is only warned of."""

import json
import shlex

import numpy as np

from neuron_po import console
from neuron_po.data import checks
from neuron_po.data.examples import Examples
from neuron_po.data.schedule import Schedule
from neuron_po.errors import Refused
from neuron_po.model.describe.lora_choice import new_targets
from neuron_po.model.weights.adapter import untrained_tokens
from neuron_po.model.weights.weights import Weights
from neuron_po.planning.setup import Setup

LOW_LEARNING_RATE = 1e-7
EXAMPLES_SAMPLED = 4096


def require_trainable(setup: Setup, examples: Examples) -> None:
    require_sound(setup, examples)
    setup.with_room_for(examples)


def require_sound(setup: Setup, examples: Examples) -> None:
    """What no other shape or device would mend."""
    job, model_spec, tokenizer = setup.job, setup.model_spec, setup.renderer.tokenizer
    examples.require_some()
    job.train.require_learning(Schedule(examples).steps)
    if job.objective.needs_baseline and len(examples.train) == 1 and not examples.prompts_only:
        raise Refused(
            "dataset.train: KTO's baseline needs at least two examples. Add one, or set loss.type=apo_zero_unpaired."
        )
    for key in ("eval_steps", "load_best_model_at_end", "early_stopping_patience", "generate_during_eval"):
        if getattr(job.train, key) and not len(examples.eval):
            raise Refused(f"train.{key}: there is nothing to evaluate on. Set dataset.eval, or remove it.")
    if len(tokenizer) > model_spec.config.vocab_size:
        largest = max(int(store.ids.max(initial=0)) for store in examples.stores)
        if largest >= model_spec.config.vocab_size:
            token = tokenizer.convert_ids_to_tokens(largest)
            raise Refused(
                f"The data holds the token {token}, for which the model has no row. List it in lora.trainable_tokens."
            )
    if job.adapter and not setup.is_of_a_run:
        _require_adapters_layout(setup)


def _require_adapters_layout(setup: Setup) -> None:
    """A start adapter goes on with its own ranks and layers, so a job may not ask for others."""
    settings, model_spec = setup.job.lora, setup.model_spec
    assert model_spec.start is not None
    own = {"rank": model_spec.start.size.r, "alpha": model_spec.start.size.lora_alpha}
    if settings.expert_rank != "auto":
        own["expert_rank"] = max((target.rank for target in model_spec.targets if target.experts), default=0)
    for key, value in own.items():
        if key in settings.model_fields_set and getattr(settings, key) != value:
            raise _other_layout(key, f"{value:g}")
    if settings.target_modules != "auto":
        # The embedding and the head can be added to it.
        asked = new_targets(model_spec.stock(), settings, not model_spec.reward)
        named, held = (
            {one.module for one in targets if one.kind == "linear"} for targets in (asked, model_spec.targets)
        )
        if named and named != held:
            raise _other_layout("target_modules", ", ".join(sorted({name.rpartition(".")[2] for name in held})))


def _other_layout(key: str, own: str) -> Refused:
    return Refused(
        f"lora.{key}: the start adapter has {own}, and that cannot change. Remove the key to continue the adapter. "
        "For a new LoRA on top of it, merge it with `neuron-po export` and give the result as `model`."
    )


def require_trained_rows(setup: Setup, examples: Examples, weights: Weights) -> None:
    """A LoRA cannot teach a model to write a special token whose rows were never trained, such as a base model's."""
    model_spec, tokenizer = setup.model_spec, setup.renderer.tokenizer
    if model_spec.reward or setup.is_of_a_run:
        return
    special = [token for token in sorted(tokenizer.added_tokens_decoder) if token < model_spec.stored_vocabulary]
    sample = examples.train[:: len(examples.train) // EXAMPLES_SAMPLED + 1]
    scored = np.concatenate([[], *(answer for number in sample for answer in examples[number].answers)])
    if not (
        untrained := untrained_tokens(
            model_spec, weights, np.intersect1d(special, scored).astype(int).tolist(), special
        )
    ):
        return

    def override(tokens: list[int]) -> str:
        return shlex.quote(f"lora.trainable_tokens={json.dumps(tokenizer.convert_ids_to_tokens(sorted(tokens)))}")

    names = ", ".join(tokenizer.convert_ids_to_tokens(untrained))
    problem = (
        f"the answers hold {names}, whose rows in the model look untrained, so it may never write them. "
        f"To train those rows, add {override(untrained + model_spec.tokens)}"
    )
    if setup.job.lora.trainable_tokens == "auto":
        raise Refused(f"lora.trainable_tokens: {problem}; to leave them frozen, {override(model_spec.tokens)}.")
    console.warn(f"{problem}.")


def warnings(setup: Setup, examples: Examples) -> list[str]:
    """Advice, costs, and settings that go unused."""
    job = setup.job
    found = checks.warnings(examples, can_chain_rows=not setup.cannot_chain_rows)
    if not examples.prompts_only:
        found += job.objective.prepare(examples.values[examples.train], examples.weights[examples.train])
    if job.loss.loss_weights not in (None, [1]) and not job.objective.combines_losses:
        found.append(f"loss.loss_weights has no effect on the {job.losses[0]} loss.")
    if job.train.learning_rate < LOW_LEARNING_RATE:
        found.append(
            f"train.learning_rate is {job.train.learning_rate:g}; under {LOW_LEARNING_RATE:g} a LoRA barely moves."
        )
    for key in job.train.idle_keys:
        found.append(f"train.{key} does nothing without train.eval_steps, as only the last step is evaluated.")
    if job.replay and not job.replays and setup.choice.name == "xla":
        found.append("replay would repeat one dropout mask, so each batch is traced, and the device may wait for it.")
    return found
