"""`plan`: what would be trained, and what looks wrong with it. No weights and no device."""

from dataclasses import asdict
from typing import Any

from neuron_po import console
from neuron_po.cache.key import key_of
from neuron_po.cache.registry import Registry
from neuron_po.data import checks
from neuron_po.data.schedule import Schedule
from neuron_po.job import Job
from neuron_po.model.weights.weights import Weights
from neuron_po.planning.advice import advice
from neuron_po.planning.checks import require_trainable, warnings
from neuron_po.planning.demand import Demand, first_steps
from neuron_po.planning.setup import Setup, prepare
from neuron_po.planning.work import describe_work, measure_fill

LOW_FILL = 0.5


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
    shown = [checks.show(examples, number, setup.renderer.tokenizer) for number in examples.train[:show]]
    return (
        describe_run(setup)
        | describe_data(setup, schedule)
        | cache
        | {"advice": advice(setup, schedule), "shown": shown}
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
        "graph_instructions": setup.graph_instructions,
    }


def describe_data(setup: Setup, schedule: Schedule) -> dict[str, Any]:
    examples = schedule.examples
    setup = setup.with_room_for(examples)
    job = setup.job
    fill = measure_fill(setup, first_steps(schedule))
    return checks.summary(examples) | {
        "template": setup.renderer.name,
        "shape": list(job.shape),
        "batch_size": schedule.settings.batch_size,
        "steps": schedule.steps,
        "context": job.context or job.shape[1],
        "batches": fill.batches,
        "tokens": {"written": fill.written, "shared": fill.shared, "slots": fill.slots},
        "fill": fill.shared / fill.slots,
        "work": describe_work(setup, Demand.of_data(schedule)),
        "warnings": warnings(setup, examples),
    }


def warn_before_training(setup: Setup, schedule: Schedule, data: dict[str, Any], weights: Weights) -> None:
    for warning in data["warnings"]:
        console.warn(warning)
    # Only fixed shapes pay for padding.
    if setup.has_fixed_shapes and data["fill"] < LOW_FILL:
        console.warn(f"only {data['fill']:.0%} of token slots hold text. {advice(setup, schedule) or ''}".strip())
