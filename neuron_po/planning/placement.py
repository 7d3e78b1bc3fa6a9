"""A job's models and batches on a set of devices: whether they fit, and how long their work takes at the least."""

import math
from dataclasses import dataclass, replace
from typing import Self

from neuron_po import console
from neuron_po.backends.eager import Backend
from neuron_po.backends.layout import tensor_sizes
from neuron_po.backends.selection import Choice
from neuron_po.data.pack.format import BatchFormat
from neuron_po.distributed.mesh import Layout
from neuron_po.engine.spec import DecodeFormat
from neuron_po.job import Job
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.planning.cost import Cost, CostModel
from neuron_po.planning.memory import Memory, estimate_memory, sampling_bytes
from neuron_po.planning.prices import price_list

MOST_INSTRUCTIONS = 5_000_000
# The rest is for the runtime, the loaded graphs and the estimate's error.
USABLE_SHARE = 0.9
# With fewer in a step, a data-parallel rank runs mostly padding.
EXAMPLES_A_RANK = 8


@dataclass(frozen=True)
class Rates:
    """What all ranks together can do in a second, by the chip's documentation."""

    flops: float
    elementwise: float
    bytes: float

    def seconds(self, cost: Cost) -> dict[str, float]:
        """By engine. They run side by side, so the largest bounds the time."""
        return {
            "matmul": cost.flops / self.flops,
            "elementwise": cost.elementwise / self.elementwise,
            "memory": cost.bytes / self.bytes,
        }


@dataclass
class Placement:
    job: Job
    choice: Choice
    model_spec: ModelSpec
    reference: ModelSpec | None
    format: BatchFormat
    layout: Layout

    @property
    def models(self) -> list[ModelSpec]:
        return [self.model_spec, *filter(None, [self.reference])]

    @property
    def has_fixed_shapes(self) -> bool:
        return not Backend(self.choice).skips_padding

    @property
    def cannot_chain_rows(self) -> bool:
        """torch.compile hands no keys and values from row to row, and only our own attention takes them."""
        return self.choice.compile or not all(model.takes_forest for model in self.models)

    @property
    def rates(self) -> Rates | None:
        """None for a device that is not listed."""
        chip = self.choice.chip
        if chip is None or (listed := price_list().rates.get(chip.name)) is None:
            return None
        devices = self.layout.world / chip.workers_per_device
        return Rates(
            devices * listed.flops[self.choice.precision], devices * listed.elementwise, devices * listed.bytes
        )

    def format_of(self, model: ModelSpec) -> BatchFormat:
        """A separate reference may need a row for each sequence where the policy packs."""
        if self.format.kind != "trees" or model.packing_mode.rows == "trees":
            return self.format
        return replace(self.format, kind=model.packing_mode.rows, scored_tokens=None)

    def cost_model(self, model: ModelSpec) -> CostModel:
        checkpointing = self.job.train.gradient_checkpointing
        return CostModel(model, self.layout.tensor, self.format_of(model), self.choice, checkpointing)

    @property
    def decoding(self) -> DecodeFormat | None:
        """None unless the job samples, and its model does so on the device."""
        job = self.job
        if not (job.rollout or job.train.generate_during_eval) or not self.model_spec.takes_forest:
            return None
        return DecodeFormat.of(self.format, job.sampling.slots, job.sampling.max_new_tokens)

    @property
    def memory(self) -> Memory:
        job, choice, tensor = self.job, self.choice, self.layout.tensor
        memory = estimate_memory(self.model_spec, choice, tensor, self.format, job.train.gradient_checkpointing)
        if decoding := self.decoding:
            # Whether a trn1 writes the cache in place is not known, so a second copy is counted.
            cached = 2 * decoding.tokens if self.has_fixed_shapes else job.sampling.max_new_tokens
            sampling = sampling_bytes(self.model_spec, choice, tensor, decoding.slots, cached, self.pool_tokens)
            memory = replace(memory, sampling=sampling)
        if self.reference and job.reward:
            # It scores each step's new answers, and so stays loaded.
            memory = replace(memory, reference=self._reference_memory(self.reference).weights)
        return memory

    @property
    def pool_tokens(self) -> int:
        """The prompts' tokens whose keys and values `decode` reads."""
        decoding, format = self.decoding, self.format
        return decoding.pool_chains * format.context_rows * math.prod(format.shape) if decoding else 0

    def _reference_memory(self, model: ModelSpec) -> Memory:
        """It keeps no activations."""
        return estimate_memory(model, self.choice, self.layout.tensor, self.format_of(model), checkpointing=True)

    @property
    def graph_instructions(self) -> dict[str, int]:
        """Of each program's largest graph. Empty where no graph holds a whole batch's work for neuronx-cc."""
        if self.choice.chip is None or self.choice.name != "xla":
            return {}
        chains, policy = self.format.context_rows > 1, self.cost_model(self.model_spec)
        size = policy.fixed_size(chains)
        graphs = {"score": policy.score(size), "accumulate": policy.accumulate(size), "update": policy.update()}
        if self.reference:
            reference = self.cost_model(self.reference)
            graphs["reference"] = reference.score(reference.fixed_size(chains))
        if decoding := self.decoding:
            graphs["decode"] = policy.decode(decoding.slots, decoding.tokens, self.pool_tokens)
        return {program: cost.instructions for program, cost in graphs.items()}

    @property
    def instructions(self) -> int | None:
        return max(self.graph_instructions.values(), default=None)

    @property
    def problem(self) -> str | None:
        """Why the job does not fit."""
        choice, layout, needed = self.choice, self.layout, self.memory.total
        if self.reference:
            # It is unloaded before the policy loads.
            needed = max(needed, self._reference_memory(self.reference).total)
        where = f"at tensor_parallel_size {layout.tensor}"
        if needed > (usable := USABLE_SHARE * choice.memory() / (layout.per_node if choice.shares_memory else 1)):
            return (
                f"The job needs about {console.size(needed)} a process {where}, and {console.size(usable)} is usable."
            )
        if (instructions := self.instructions or 0) > MOST_INSTRUCTIONS:
            return (
                f"The job's largest graph has about {instructions / 1e6:.1f} million instructions {where}, "
                f"and the compiler takes {MOST_INSTRUCTIONS / 1e6:.0f} million."
            )
        return None

    def tensor_sizes(self, proven: bool) -> list[int]:
        """Those that its ranks can run."""
        return tensor_sizes(self.layout, self.choice, proven) if all(one.shardable for one in self.models) else [1]

    def sharded(self, tensor: int) -> Self:
        return replace(self, layout=replace(self.layout, tensor=tensor))

    def with_rows(self, tokens: int, longest: int, rows: int = 1) -> Self:
        """Rows of `tokens`, with as much context as an example of `longest` tokens needs."""
        chained = max(math.ceil((longest + self.format.spare_tokens) / tokens), 1)
        job = self.job.model_copy(
            update={"shape": (rows, tokens), "context": chained * tokens if chained > 1 else None}
        )
        format = replace(self.format, rows=rows, tokens=tokens, context_rows=chained)
        return replace(self, job=job, format=format).with_scored_tokens(None)

    def with_scored_tokens(self, tokens: int | None) -> Self:
        job = self.job.model_copy(update={"scored_tokens": tokens})
        return replace(self, job=job, format=replace(self.format, scored_tokens=tokens))

    def with_answers(self, answers: int) -> Self:
        """With room for so many in one example."""
        if answers <= self.format.answers:
            return self
        job = self.job.model_copy(update={"dataset": self.job.dataset.model_copy(update={"answers": answers})})
        return replace(self, job=job, format=replace(self.format, answers=answers))

    def with_train(self, **settings: object) -> Self:
        return replace(self, job=self.job.model_copy(update={"train": self.job.train.model_copy(update=settings)}))

    def laid_out(self) -> Self | None:
        """On its ranks, with the least sharding that fits and keeps them busy, or the job's own. None if none fits."""
        asked, batch = self.job.tensor_parallel_size, self.job.train.batch_size
        options = [self.sharded(size) for size in self.tensor_sizes(asked == "auto") if asked in ("auto", size)]
        fitting = [one for one in options if not one.problem]
        busy = [one for one in fitting if batch >= EXAMPLES_A_RANK * one.layout.data]
        return next(iter(busy or reversed(fitting)), None)
