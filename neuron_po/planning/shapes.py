"""The shape and the layout on which an instance does a job with the least work."""

import math
from dataclasses import dataclass, replace

from neuron_po.backends.layout import worlds
from neuron_po.data.pack.format import BatchFormat
from neuron_po.distributed.mesh import Layout
from neuron_po.errors import Refused
from neuron_po.job.schema import MAX_CONTEXT_ROWS
from neuron_po.planning.layout import choose_layout
from neuron_po.planning.setup import Setup
from neuron_po.planning.work import Demand, count

# Short rows have the fewest FLOPs, but keep a core too little busy, so they serve only where no other fits.
BUSY_ROWS, SHORT_ROWS = (8192, 4096, 2048, 1024), (512, 256, 128)
TILE = 128


@dataclass(frozen=True)
class Needs:
    """What a format must hold, so that the same tokens are trained."""

    longest: int
    cuts: bool
    """Whether examples are cut, so that more room would change them."""


def with_format(setup: Setup, format: BatchFormat, checkpointing: bool) -> Setup:
    train = setup.job.train.model_copy(update={"gradient_checkpointing": checkpointing})
    context = format.context_rows * format.tokens if format.context_rows > 1 else None
    job = setup.job.model_copy(update={"shape": (format.rows, format.tokens), "context": context, "train": train})
    return replace(setup, job=job, sizer=replace(setup.sizer, format=format, checkpointing=checkpointing))


def cheapest(setup: Setup, needs: Needs, sample: Demand, keeps_shape: bool) -> Setup:
    """The job's own shape if it names one that fits; otherwise the best of the others. Refused if none fits."""
    own = setup.format
    can_keep = own.example_tokens >= needs.longest and not (own.context_rows > 1 and setup.cannot_chain_rows)
    tiers = [[own] * (keeps_shape and can_keep), *(_formats(setup, needs, rows) for rows in _row_tiers(setup))]
    if not any(tiers):
        room = _room(own, needs)
        tiers = [[replace(own, rows=1, tokens=room if needs.cuts else room + -room % TILE, context_rows=1)]]
    # If the smallest does not fit, nothing else is worth trying.
    smallest = min((format for tier in tiers for format in tier), key=lambda format: math.prod(format.shape))
    most_sharded = _most_sharded(setup)
    if problem := with_format(setup, smallest, checkpointing=True).sizer.problem(most_sharded):
        smaller = "" if setup.model_spec.quantization else " quantization=nf4 needs less memory."
        raise Refused(f"{problem} That is with rows of {smallest.tokens} tokens and gradient checkpointing.{smaller}")
    fitting = ([found for format in tier if (found := _fitted(setup, format, most_sharded))] for tier in tiers)
    return min(next(filter(None, fitting)), key=lambda found: count(found, sample).total)


def _most_sharded(setup: Setup) -> Layout:
    (world,), asked = worlds(setup.job, setup.choice), setup.job.tensor_parallel_size
    options = setup.sizer.options(world, proven=asked == "auto")
    if not (allowed := [layout for layout in options if asked in ("auto", layout.tensor)]):
        sizes = ", ".join(str(layout.tensor) for layout in options)
        raise Refused(f"tensor_parallel_size: {world.world} rank(s) can run this model at {sizes}, not {asked}.")
    return allowed[-1]


def _row_tiers(setup: Setup) -> list[tuple[int, ...]]:
    """A row that holds one sequence is mostly padding unless it is short."""
    return [BUSY_ROWS, SHORT_ROWS] if setup.format.kind == "trees" else [BUSY_ROWS + SHORT_ROWS]


def _room(own: BatchFormat, needs: Needs) -> int:
    return (own.example_tokens if needs.cuts else needs.longest) + own.spare_tokens


def _formats(setup: Setup, needs: Needs, row_lengths: tuple[int, ...]) -> list[BatchFormat]:
    own, room, formats = setup.format, _room(setup.format, needs), []
    for tokens in row_lengths:
        format = replace(own, rows=1, tokens=tokens, context_rows=math.ceil(room / tokens))
        can_hold = format.context_rows <= (1 if setup.cannot_chain_rows else MAX_CONTEXT_ROWS)
        if can_hold and not (needs.cuts and room % tokens):
            formats.append(format)
    return formats


def _fitted(setup: Setup, format: BatchFormat, most_sharded: Layout) -> Setup | None:
    """With the layout that `train` would choose, and gradient checkpointing only if it takes that."""
    for checkpointing in sorted({setup.job.train.gradient_checkpointing, True}):
        found = with_format(setup, format, checkpointing)
        if not found.sizer.problem(most_sharded):
            return replace(found, layout=choose_layout(found.job, found.sizer))
    return None
