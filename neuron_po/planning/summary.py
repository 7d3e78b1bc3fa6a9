"""`plan`: what would be trained, and what looks wrong with it. No weights and no device."""

from dataclasses import asdict
from typing import Any

import numpy as np

from neuron_po import console
from neuron_po.cache.key import key_of
from neuron_po.cache.registry import Registry
from neuron_po.data import inspection, mistakes
from neuron_po.data.examples import Examples
from neuron_po.data.schedule import Schedule
from neuron_po.errors import Refused
from neuron_po.job import Job
from neuron_po.model.weights.adapter import untrained_tokens
from neuron_po.model.weights.weights import Weights
from neuron_po.planning.advice import advice
from neuron_po.planning.demand import Demand, first_steps
from neuron_po.planning.setup import Setup, prepare
from neuron_po.planning.work import describe_work, measure_fill

LOW_FILL, LOW_LEARNING_RATE = 0.5, 1e-7
TOKENS_SAMPLED = 1_000_000


def plan(job: Job, train_dataset: Any = None, eval_dataset: Any = None, show: int = 0) -> dict[str, Any]:
    setup = prepare(job, planning=True)
    examples = setup.load_examples(train_dataset, eval_dataset)
    require_trainable(setup, examples)
    schedule, record = Schedule(examples), setup.record()
    cache: dict[str, Any] = {"key": None, "cached": False, "cache": "nothing is compiled on this backend"}
    if record:
        registry, key = Registry(job.cache_dir), key_of(record)
        cached = registry.find(key, deep=False) is not None
        cache = {
            "key": key,
            "cached": cached,
            "cache": f"hit, {key}" if cached else f"miss, {key}: {registry.why_missed(record)}",
        }
    shown = [inspection.show(examples, number, setup.renderer.tokenizer) for number in examples.train[:show]]
    return (
        describe_run(setup)
        | describe_data(setup, schedule)
        | cache
        | {"advice": advice(setup, schedule), "shown": shown}
    )


def require_trainable(setup: Setup, examples: Examples) -> None:
    require_sound(setup, examples)
    setup.with_room_for(examples)


def require_sound(setup: Setup, examples: Examples) -> None:
    """What no other shape or device would mend."""
    job = setup.job
    examples.require_some()
    job.train.require_learning(Schedule(examples).steps)
    for key in ("eval_steps", "load_best_model_at_end", "early_stopping_patience", "generate_during_eval"):
        if getattr(job.train, key) and not len(examples.eval):
            raise Refused(f"train.{key}: there is nothing to evaluate on. Set dataset.eval, or remove it.")
    largest = (
        max(int(store.ids.max(initial=0)) for store in examples.stores)
        if len(setup.renderer.tokenizer) > setup.model_spec.config.vocab_size
        else 0
    )
    if largest >= setup.model_spec.config.vocab_size:
        token = setup.renderer.tokenizer.convert_ids_to_tokens(largest)
        raise Refused(
            f"The data holds the token {token}, for which the model has no row. List it in lora.trainable_tokens."
        )


def describe_run(setup: Setup) -> dict[str, Any]:
    job, choice, layout, packing_mode = setup.job, setup.choice, setup.layout, setup.model_spec.packing_mode
    return {
        "type": job.type,
        "losses": job.losses,
        "model": job.model,
        "backend": choice.name,
        "backend_reason": choice.reason,
        "instance": choice.chip.instances.get(layout.per_node) if choice.chip else None,
        "fixed_shapes": setup.has_fixed_shapes,
        "precision": choice.precision,
        "quantization": quantized.kind if (quantized := setup.model_spec.quantization) else None,
        "world_size": layout.world,
        "tensor_parallel_size": layout.tensor,
        "treatment": {"name": packing_mode.name, "reason": packing_mode.reason, "cost": packing_mode.cost},
        "trainable_parameters": setup.model_spec.trainable_count,
        "trained_tokens": setup.renderer.tokenizer.convert_ids_to_tokens(setup.model_spec.tokens),
        "memory": asdict(setup.memory) | {"total": setup.memory.total},
        "instructions": setup.instructions,
    }


def describe_data(setup: Setup, schedule: Schedule) -> dict[str, Any]:
    examples = schedule.examples
    setup = setup.with_room_for(examples)
    job = setup.job
    fill = measure_fill(setup, first_steps(schedule))
    return inspection.summary(examples) | {
        "template": setup.renderer.name,
        "shape": list(job.shape),
        "batch_size": job.train.batch_size,
        "steps": schedule.steps,
        "context": job.context or job.shape[1],
        "batches": fill.batches,
        "tokens": {"written": fill.written, "shared": fill.shared, "slots": fill.slots},
        "fill": fill.shared / fill.slots,
        "work": describe_work(setup, Demand.of_data(schedule)),
        "warnings": _warnings(setup, schedule),
    }


def _warnings(setup: Setup, schedule: Schedule) -> list[str]:
    job, examples = setup.job, schedule.examples
    found = mistakes.warnings(examples, can_chain_rows=not setup.cannot_chain_rows)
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
    if job.adapter and (
        overruled := sorted(job.lora.model_dump(exclude_defaults=True).keys() & {"rank", "alpha", "target_modules"})
    ):
        found.append(f"the start adapter's LoRA layout wins over lora.{', lora.'.join(overruled)}.")
    return found


def warn_before_training(setup: Setup, schedule: Schedule, data: dict[str, Any], weights: Weights) -> None:
    for warning in data["warnings"]:
        console.warn(warning)
    # Only fixed shapes pay for padding.
    if setup.has_fixed_shapes and data["fill"] < LOW_FILL:
        console.warn(f"only {data['fill']:.0%} of token slots hold text. {advice(setup, schedule) or ''}".strip())
    tokenizer = setup.renderer.tokenizer
    special = [token for token in sorted(tokenizer.added_tokens_decoder) if token < setup.model_spec.stored_vocabulary]
    in_use = np.intersect1d(special, schedule.examples.stores[0].ids[:TOKENS_SAMPLED]).tolist()
    if untrained := untrained_tokens(setup.model_spec, weights, in_use, special):
        names = tokenizer.convert_ids_to_tokens(sorted(untrained + setup.model_spec.tokens))
        console.warn(
            f"the rows of {', '.join(tokenizer.convert_ids_to_tokens(untrained))} look untrained, so the tuned model "
            f"may never write them. To train them, add to the job:\n  lora: {{trainable_tokens: {names}}}"
        )
