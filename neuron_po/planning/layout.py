"""Choose a layout that fits the device and keeps its ranks fed, or say what would fit."""

import copy
from dataclasses import dataclass, replace

from neuron_po import console
from neuron_po.backends.layout import tensor_sizes, worlds
from neuron_po.backends.selection import Choice
from neuron_po.data.pack.format import BatchFormat
from neuron_po.distributed.mesh import Layout
from neuron_po.errors import Refused
from neuron_po.job import Job
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.weights.quantization import choose
from neuron_po.planning.instructions import MOST_INSTRUCTIONS, estimate_instructions
from neuron_po.planning.memory import Memory, estimate

EXAMPLES_A_RANK = 8
# The rest is for the runtime, the loaded graphs and the estimate's error.
USABLE_SHARE = 0.9
LEAST_SUGGESTED_ROW = 256


@dataclass(frozen=True)
class Sizer:
    choice: Choice
    model_spec: ModelSpec
    reference: ModelSpec | None
    format: BatchFormat
    checkpointing: bool

    @property
    def unsharded(self) -> ModelSpec | None:
        return next((model for model in (self.model_spec, self.reference) if model and not model.shardable), None)

    def format_of(self, model: ModelSpec) -> BatchFormat:
        """A separate reference may need a row for each sequence where the policy packs."""
        return replace(self.format, kind=model.packing_mode.rows) if self.format.kind == "trees" else self.format

    def options(self, world: Layout, proven: bool = True) -> list[Layout]:
        sizes = [1] if self.unsharded else tensor_sizes(world, self.choice, proven)
        return [replace(world, tensor=size) for size in sizes]

    def memory(self, layout: Layout) -> Memory:
        return estimate(self.model_spec, self.choice, layout.tensor, self.format, self.checkpointing)

    def usable_bytes(self, layout: Layout) -> float:
        return USABLE_SHARE * self.choice.memory() / (layout.per_node if self.choice.shares_memory else 1)

    def needed_bytes(self, layout: Layout) -> int:
        """A separate reference is unloaded before the policy loads, and keeps no activations."""
        needs = [self.memory(layout)]
        if self.reference:
            needs.append(estimate(self.reference, self.choice, layout.tensor, self.format_of(self.reference), True))
        return max(need.total for need in needs)

    def instructions(self, layout: Layout) -> int | None:
        """None where no graph holds a whole batch's work for neuronx-cc."""
        if self.choice.chip is None or self.choice.name != "xla":
            return None
        return estimate_instructions(self.model_spec, layout.tensor, self.format, self.checkpointing)

    def problem(self, layout: Layout) -> str | None:
        """Why the job does not fit."""
        where = f"at tensor_parallel_size {layout.tensor}"
        if (needed := self.needed_bytes(layout)) > (usable := self.usable_bytes(layout)):
            return f"The job needs about {console.size(needed)} a rank {where}, and {console.size(usable)} is usable."
        if (instructions := self.instructions(layout) or 0) > MOST_INSTRUCTIONS:
            return (
                f"The job's largest graph has about {instructions / 1e6:.1f} million instructions {where}, "
                f"and the compiler takes {MOST_INSTRUCTIONS / 1e6:.0f} million."
            )
        return None

    def _fitting(self, layout: Layout, overrides: list[str]) -> list[str]:
        """The overrides as a line, with gradient checkpointing if it takes that; nothing if neither fits."""
        if not self.problem(layout):
            return [" ".join(overrides)]
        if not replace(self, checkpointing=True).problem(layout):
            return [" ".join(["train.gradient_checkpointing=true", *overrides])]
        return []

    def _shorter_rows(self, layout: Layout) -> list[str]:
        format, lines = self.format, []
        context = format.context_rows * format.tokens
        for halvings in range((format.tokens // LEAST_SUGGESTED_ROW).bit_length()):
            tokens = format.tokens >> halvings
            # A job that has set `context` keeps it.
            context_rows = context // tokens if format.context_rows > 1 else 1
            shorter = replace(format, rows=1, tokens=tokens, context_rows=context_rows)
            if shorter != format and (format.context_rows == 1 or context % tokens == 0):
                lines += replace(self, format=shorter)._fitting(layout, [f"shape=[1,{tokens}]"])
        return lines

    def _more_shards(self, layout: Layout) -> list[str]:
        chip = self.choice.chip
        places: dict[Layout, list[str]] = {layout: []}
        for count, name in chip.instances.items() if chip else ():
            if count > layout.world:
                places[Layout(count, count)] = [f"world_size={count}", f"(a {name})"]
        return [
            line
            for world, where in places.items()
            for option in self.options(world, proven=chip is not None)
            if option.tensor > layout.tensor
            for line in self._fitting(option, [f"tensor_parallel_size={option.tensor}", *where])
        ]

    def _quantized(self, layout: Layout) -> list[str]:
        if self.model_spec.quantization:
            return []
        quantized = copy.copy(self.model_spec)
        try:
            quantized.quantization = choose(quantized.stock(), quantized.stock_config, "nf4")
        except Refused:
            return []
        return replace(self, model_spec=quantized)._fitting(layout, ["quantization=nf4"])

    def remedies(self, layout: Layout) -> list[str]:
        """Checkpointing alone, the longest row that fits, the least sharding that does, and 4-bit weights."""
        alone = self._fitting(layout, [])
        kinds = alone, self._shorter_rows(layout), self._more_shards(layout), [] if alone else self._quantized(layout)
        return [lines[0] for lines in kinds if lines]


def choose_layout(job: Job, sizer: Sizer) -> Layout:
    asked, candidates = job.tensor_parallel_size, worlds(job, sizer.choice)
    if sizer.unsharded and asked not in ("auto", 1):
        raise Refused(
            f"tensor_parallel_size: {sizer.unsharded.config.model_type} models run unsharded only. Set it to 1."
        )
    tried: list[Layout] = []
    for world in candidates:
        options = [one for one in sizer.options(world, proven=asked == "auto") if asked in ("auto", one.tensor)]
        tried += options
        if fitting := [one for one in options if not sizer.problem(one)]:
            return next((one for one in fitting if job.train.batch_size >= EXAMPLES_A_RANK * one.data), fitting[-1])
    if not tried:
        allowed = ", ".join(str(one.tensor) for one in sizer.options(candidates[-1], proven=False))
        raise Refused(f"tensor_parallel_size: {candidates[-1].world} rank(s) can run {allowed}, not {asked}.")
    remedies = "".join(f"\n  {line}" for line in sizer.remedies(tried[-1]))
    advice = f"Any of these would fit:{remedies}" if remedies else "No setting fits here; use a smaller model."
    raise Refused(f"{sizer.problem(tried[-1])} {advice}")
