"""`estimate`: the hours and dollars that a job would take on each instance. No weights and no device."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from neuron_po.backends.hardware import CHIPS, find_chip, instance_workers
from neuron_po.backends.layout import worlds
from neuron_po.backends.selection import choose_backend
from neuron_po.data.cutting import LengthLimits
from neuron_po.data.schedule import Schedule
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.distributed.mesh import Layout
from neuron_po.errors import Refused
from neuron_po.job import Job, load_job
from neuron_po.job.schema import MAX_BATCH_TOKENS
from neuron_po.model.describe.config import load_config
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.probe.probe import with_packing_mode
from neuron_po.planning.checks import require_sound
from neuron_po.planning.cost import Cost
from neuron_po.planning.demand import Demand, Sweep
from neuron_po.planning.layout import most_sharded, quantized
from neuron_po.planning.prices import price_list
from neuron_po.planning.setup import Setup, prepare
from neuron_po.planning.shapes import Needs, fastest, fitted, holding, require_answers_fit
from neuron_po.planning.spent import Spent
from neuron_po.planning.work import Work, count_work, least_seconds

# On each instance, shapes are compared on so many.
EXAMPLES_COMPARED = 128
# How far from its own rate a like run may be.
MEASURED_SPREAD = 1.15


@dataclass(frozen=True)
class Sizes:
    examples: int
    prompt_tokens: int
    answer_tokens: int
    eval_examples: int | None = None


@dataclass
class _Subject:
    """The job and its examples, on no machine in particular."""

    setup: Setup
    demand: Demand
    sample: Demand
    needs: Needs
    notes: list[str]


def estimate(
    job: Job,
    source: Sizes | tuple[Any, Any],
    prices: Mapping[str, float] | float,
    measured: Spent | None,
    keeps_shape: bool,
    sweep: Sweep | None = None,
) -> dict[str, Any]:
    """`source` is the data's sizes, or the Datasets, if any, that take the place of the job's."""
    machines = _machines(job, measured)
    hourly = _hourly(prices, list(machines))
    first = load_job(job, next(iter(machines.values())))
    subject = _from_sizes(first, source) if isinstance(source, Sizes) else _from_data(first, *source)
    demand, options, unfit = replace(subject.demand, sweep=sweep), [], []
    for name, placing in machines.items():
        try:
            setup = _place(subject, load_job(job, placing), keeps_shape)
        except Refused as error:
            unfit.append({"instance": name, "reason": str(error)})
        else:
            overrides = list(dict.fromkeys([*placing, *_overrides(job, setup)]))
            options.append(_option(name, overrides, setup, demand, hourly[name], measured))
    listed = price_list()
    return {
        "model": job.model,
        "steps": subject.demand.steps,
        "sweep": sweep and {"trials": sweep.trials, "runs_of_steps": sweep.runs_of_steps},
        "options": sorted(options, key=lambda option: (sum(option["total_dollars"]), option["total_hours"])),
        "does_not_fit": unfit,
        "rate": {
            "measured": measured is not None,
            "share_of_peak": [measured.share_of_rates] * 2 if measured else list(listed.share_of_peak),
            "source": "the run that --calibrate names" if measured else listed.share_of_peak_source,
        },
        "prices_date": listed.prices_date,
        "notes": subject.notes,
    }


def _machines(job: Job, measured: Spent | None) -> dict[str, list[str]]:
    """Each machine's name, and the overrides that put the job on it."""
    if measured and job.precision not in ("auto", measured.work["precision"]):
        raise Refused(f"--calibrate: the run is in {measured.work['precision']}, and the job in {job.precision}.")
    if measured and not measured.work["peak"]:
        work = measured.work
        same = [f"{key}={work[key]}" for key in ("backend", "precision", "world_size", "tensor_parallel_size")]
        return {work["backend"]: [*_off(job, work["backend"], "target", "compiler_flags"), *same]}
    names = [
        name for chip in CHIPS.values() for name in chip.instances.values() if job.target in ("auto", chip.name, name)
    ]
    machines = {}
    for name in names:
        chip = find_chip(name)
        assert chip is not None
        is_measured = measured is None or find_chip(measured.work["instance"]) == chip
        if is_measured and (job.target != "auto" or job.backend in ("auto", "cpu", "cuda", chip.backend)):
            elsewhere = ["backend=auto"] if job.backend not in ("auto", chip.backend) else []
            machines[name] = [f"target={name}", *elsewhere, *_off(job, chip.backend)]
            machines[name] += [f"precision={measured.work['precision']}"] if measured else []
    if not machines:
        kind = measured.work["instance"] if measured else job.target
        raise Refused(
            f"--calibrate: a run on a {kind} says nothing of the chip that the job's target or backend names."
        )
    return machines


def _off(job: Job, backend: str, *keys: str) -> list[str]:
    """Overrides that reset `keys`, and whatever `backend` would refuse."""
    defaults = {"target": "auto", "compiler_flags": [], "replay": "auto", "compile": "auto"}
    refused = "compile" if backend == "xla" else "replay"
    reset = [key for key in keys if getattr(job, key) != defaults[key]] + [refused] * (getattr(job, refused) is True)
    return [f"{key}={str(defaults[key]).lower()}" for key in reset]


def _hourly(given: Mapping[str, float] | float, names: list[str]) -> dict[str, float]:
    """A machine of one's own costs nothing, unless it is given a price."""
    if not isinstance(given, Mapping):
        if names[1:]:
            raise Refused(f"--price: say whose it is, as {names[0]}={given:g}, or set `target` to one instance.")
        given = {names[0]: given}
    listed = {name: price.dollars for name, price in price_list().prices.items()}
    if unknown := [name for name in given if name not in names and name not in listed]:
        raise Refused(f"--price: {unknown[0]} is none of {', '.join(names)}.")
    return dict.fromkeys(names, 0.0) | listed | dict(given)


def _from_data(job: Job, train_dataset: Any, eval_dataset: Any) -> _Subject:
    setup = prepare(job, planning=True, layout=Layout())
    examples = setup.load_examples(train_dataset, eval_dataset)
    require_sound(setup, examples)
    require_answers_fit(setup, examples.most_answers)
    setup = setup.with_answers(examples.most_answers)
    schedule = Schedule(examples)
    cut, notes = int(examples.was_cut.sum()), []
    if cut:
        notes.append(f"{cut} examples are too long for the job, and count as it cuts or drops them. See `plan`.")
    if examples.prompts_only:
        notes.append("Every answer is taken to reach rollout.max_new_tokens. The reward's own time is not counted.")
    demands = Demand.of_data(schedule), Demand.for_comparing(schedule, EXAMPLES_COMPARED)
    return _Subject(setup, *demands, Needs.of(setup, examples), notes)


def _from_sizes(job: Job, sizes: Sizes) -> _Subject:
    no_tokenizer = Renderer(None, None, wraps_text=False, date="", bos=[], added=[], trained=[], stop_ids=[])
    setup = prepare(job.model_copy(update={"reference": None}), planning=True, renderer=no_tokenizer, layout=Layout())
    if job.reference:
        model = job.reference.model or job.model
        setup.reference = with_packing_mode(
            ModelSpec(model, load_config(model), None, None, None, False, job.quantization, job.ignore_files)
        )
    limits = LengthLimits.of(job, MAX_BATCH_TOKENS, setup.model_spec.longest_sequence, setup.format.kind)
    # Sampled answers need not fit a batch together.
    count = 1 if job.reward else job.answers
    prompts, answers = limits.fit(np.array([sizes.prompt_tokens]), np.full((1, count), sizes.answer_tokens))
    prompt, lengths = int(prompts[0]), answers[0].tolist()
    notes = ["Every example is taken to be of the given sizes, and to share nothing with another."]
    if (prompt, min(lengths)) != (sizes.prompt_tokens, sizes.answer_tokens):
        notes.append(f"The job's or the model's limits cut a prompt to {prompt} tokens, and an answer to {lengths[0]}.")
    train, held_out = sizes.examples, sizes.eval_examples or 0
    if sizes.eval_examples is None and isinstance(job.dataset.eval, float):
        held_out = min(math.ceil(job.dataset.eval * train), train - 1)
        train -= held_out
    elif sizes.eval_examples is None and job.dataset.eval:
        notes.append("Evaluation is not counted. Give the size of dataset.eval with --eval-examples.")
    demand = Demand.of_sizes(job, train, held_out, prompt, lengths)
    return _Subject(
        setup,
        demand,
        demand,
        Needs(int(limits.needed(prompts, answers)[0]), scored=0 if job.reward else sum(lengths)),
        notes,
    )


def _place(subject: _Subject, job: Job, keeps_shape: bool) -> Setup:
    """The job's own shape if it names one that fits; otherwise the fastest. Refused if none fits."""
    choice, needs = choose_backend(job, planning=True), subject.needs
    if choice.chip and job.world_size == "auto":
        job = job.model_copy(update={"world_size": instance_workers(job.target)})
    (world,) = worlds(job, choice)
    job = job.model_copy(update={"dataset": subject.setup.job.dataset})
    setup = replace(subject.setup, job=job, choice=choice, layout=world)
    setup.layout = most_sharded(setup).layout
    if not choice.chip:
        # On the measured run's own machine the job stays as it is, with room for its examples.
        return setup.with_rows(setup.format.tokens, needs.longest, setup.format.rows)
    own = setup.format
    holds = own.example_tokens >= needs.longest and (own.scored_tokens or own.example_tokens) >= needs.scored
    can_keep = holds and not (own.context_rows > 1 and setup.cannot_chain_rows)
    if found := (keeps_shape and can_keep and fitted(setup)) or fastest(setup, needs, subject.sample):
        return found
    smallest = holding(setup, needs)[0].with_train(gradient_checkpointing=True)
    words = f"That is with rows of {smallest.format.tokens} tokens and gradient checkpointing."
    fits = "".join(f" It would fit with {found[-1]}." for found in islice(quantized(smallest), 1))
    raise Refused(f"{smallest.problem} {words}{fits}")


def _option(
    name: str, overrides: list[str], setup: Setup, demand: Demand, hourly: float, measured: Spent | None
) -> dict[str, Any]:
    work, nodes = count_work(setup, demand), setup.layout.world // setup.layout.per_node
    total = sum(work.values(), Cost())
    hours = {"": _training_hours(setup, work, measured), "compile_": [0.0, 0.0], "load_": [0.0, 0.0]}
    if setup.choice.chip:
        hours |= {"compile_": [minutes / 60 for minutes in price_list().compile_minutes], "load_": _load_hours(setup)}
    hours["total_"] = [sum(bounds) for bounds in zip(*hours.values(), strict=True)]
    return {
        "instance": name,
        "nodes": nodes,
        "overrides": overrides,
        "memory": asdict(setup.memory) | {"total": setup.memory.total},
        "flops": total.flops,
        "flops_by_phase": {phase: cost.flops for phase, cost in work.items()},
        "least_seconds": setup.rates and least_seconds(work, setup.rates),
        "seconds_by_engine": setup.rates and setup.rates.seconds(total),
        **{f"{part}hours": bounds for part, bounds in hours.items()},
        **{f"{part}dollars": [nodes * hourly * bound for bound in bounds] for part, bounds in hours.items()},
        "dollars_an_hour": hourly,
    }


def _training_hours(setup: Setup, work: Work, measured: Spent | None) -> list[float]:
    """The least time, over the share of the documented rates that a real run reaches."""
    rates = setup.rates
    least = sum(least_seconds(work, rates).values()) if rates else 0.0
    if measured is None:
        return [least / share / 3600 for share in reversed(price_list().share_of_peak)]
    share = measured.share_of_rates
    seconds = least / share if share else sum(cost.flops for cost in work.values()) / measured.rate
    return [seconds / MEASURED_SPREAD / 3600, seconds * MEASURED_SPREAD / 3600]


def _load_hours(setup: Setup) -> list[float]:
    """Checkpoints are taken to be in bfloat16."""
    listed = price_list()
    size = sum(2 * math.prod(shape) for model in setup.models for shape in model.stored_shapes().values())
    bounds = zip(listed.start_minutes, listed.disk_bytes_a_second, strict=True)
    return [minutes / 60 + size / rate / 3600 for minutes, rate in bounds]


def _overrides(given: Job, setup: Setup) -> list[str]:
    job, layout, (rows, tokens) = setup.job, setup.layout, setup.job.shape
    overrides = [f"world_size={layout.world}", f"tensor_parallel_size={layout.tensor}", f"shape=[{rows},{tokens}]"]
    if job.context or given.context:
        overrides.append(f"context={job.context or tokens}")
    if job.scored_tokens or given.scored_tokens:
        overrides.append(f"scored_tokens={job.scored_tokens or 'null'}")
    if job.dataset.answers != given.dataset.answers:
        overrides.append(f"dataset.answers={job.dataset.answers}")
    return overrides + ["train.gradient_checkpointing=true"] * job.train.gradient_checkpointing
