"""The device work that a job's data makes on fixed shapes, and the changes that would save the most."""

import math
from dataclasses import dataclass, replace

import numpy as np

from neuron_po.data.examples import Example
from neuron_po.data.pack.format import BatchFormat
from neuron_po.data.pack.packing import Packer, Round
from neuron_po.data.pack.paths import paths_of, trie_size
from neuron_po.data.schedule import Schedule
from neuron_po.planning.flops import FlopCounter
from neuron_po.planning.setup import Setup

# Packing needs the tokens, so a large set's figures are scaled up from its first steps.
EXAMPLES_PACKED, EXAMPLES_FOR_ADVICE = 8192, 1024
# A shape changes nothing but the speed, so a smaller gain is worth a word.
WORTH_ADVISING, SHAPE_WORTH_ADVISING = 1.1, 1.02
# The tensor engine's tiles are 128 wide.
ADVISED_ROWS = (*range(128, 1024, 128), 1024, 1536, 2048, 3072, 4096, 8192)
# Shorter rows keep a core too little busy to be worth chaining.
LEAST_CHAINED_ROW = 1024


@dataclass(frozen=True)
class Workload:
    """For one epoch, over all data-parallel ranks."""

    batches: int
    written: int
    """Tokens, with a prompt counted once for each answer."""
    shared: int
    """Tokens, with every shared opening counted once in a row."""
    slots: int


def workload(setup: Setup, schedule: Schedule) -> Workload:
    examples, packer, format = schedule.examples, setup.packer, setup.format
    steps = min(schedule.steps_per_epoch, math.ceil(EXAMPLES_PACKED / schedule.settings.batch_size))
    packed = batches = written = shared = 0
    for number in range(steps):
        step = [examples[member] for member in schedule[number].examples]
        packed += len(step)
        written += sum(len(example.prompt) + len(answer) for example in step for answer in example.answers)
        for one in packer.rounds(step):
            batches += one.length * packer.data_ranks
            shared += sum(_laid_down([step[member] for member in row.members], format) for row in one.bins)
    batches, written, shared = (round(count * len(examples.train) / packed) for count in (batches, written, shared))
    return Workload(batches, written, shared, batches * math.prod(format.shape))


def _laid_down(examples: list[Example], format: BatchFormat) -> int:
    paths = [path for example in examples for path in paths_of(example, format)]
    return trie_size(paths) if format.kind == "trees" else sum(len(path.ids) for path in paths)


def advice(setup: Setup, schedule: Schedule) -> str | None:
    """The shape and context that cost least and cut nothing more; and a batch size or packing that saves much."""
    examples, now, batch = schedule.examples, setup.packer, schedule.settings.batch_size
    drawn = np.random.RandomState(0).permutation(examples.train)[: max(EXAMPLES_FOR_ADVICE, 4 * batch)]
    sample = [examples[number] for number in drawn]
    counter = FlopCounter(setup.model_spec, setup.layout.tensor, setup.sizer.checkpointing, now.format.answers)

    def work(packer: Packer, batch: int) -> float:
        steps = (sample[start : start + batch] for start in range(0, len(sample), batch))
        return sum(_flops(one, packer.format, counter) for step in steps for one in packer.rounds(step))

    formats = _formats(setup, examples.longest_row() + setup.format.spare_tokens)
    shapes = {words: work(replace(now, format=format), batch) for words, format in formats.items()}
    others = {f"train.batch_size={batch * times}": work(now, batch * times) for times in (2, 4) if batch < len(sample)}
    if not now.packing:
        others["packing=true"] = work(replace(now, packing=True), batch)
    current, gains = work(now, batch), []
    for options, least_gain in ((shapes, SHAPE_WORTH_ADVISING), (others, WORTH_ADVISING)):
        best = min(options, key=options.__getitem__, default=None)
        if best and (gain := current / options[best]) >= least_gain:
            gains.append((gain, best))
    where = "" if setup.choice.compiles else " on a backend with fixed shapes"
    lines = [f"{words} would need {gain:.3g} times less work" for gain, words in sorted(gains, reverse=True)]
    return f"{', and '.join(lines)}{where}." if lines else None


def _formats(setup: Setup, longest: int) -> dict[str, BatchFormat]:
    """The formats that fit the device and hold the longest example, by their overrides."""
    formats = {}
    for tokens in ADVISED_ROWS:
        format = replace(setup.format, rows=1, tokens=tokens, context_rows=math.ceil(longest / tokens))
        chains = format.context_rows > 1
        if chains and (tokens < LEAST_CHAINED_ROW or setup.cannot_chain_rows):
            continue
        if not replace(setup.sizer, format=format).problem(setup.layout):
            context = f" context={format.context_rows * tokens}" if chains or setup.job.context else ""
            formats[f"shape=[1,{tokens}]{context}"] = format
    return formats


def _flops(one: Round, format: BatchFormat, counter: FlopCounter) -> float:
    """A long round is scored before its gradient is taken."""
    sizes = (counter.fixed_size(format, sees_earlier_rows=row > 0) for row in range(one.length))
    return sum(counter.with_gradient(size) + one.is_long * counter.forward(size) for size in sizes)
