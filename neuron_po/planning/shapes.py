"""The search for a shape: which rows hold a job's examples and fit its devices, and which of those is the fastest."""

from dataclasses import dataclass
from typing import TypeVar

from neuron_po.data.examples import Examples
from neuron_po.errors import Refused
from neuron_po.job.schema import MAX_BATCH_TOKENS, MAX_CONTEXT_ROWS
from neuron_po.planning.cost import TILE_HEIGHT
from neuron_po.planning.demand import Demand
from neuron_po.planning.placement import Placement
from neuron_po.planning.work import count_work, least_seconds

ROW_LENGTHS = (*range(128, 2048, 128), *range(2048, 4096, 256), 4096, 6144, 8192)
CHAINED_ROW_LENGTHS = (128, 256, 512, 1024, 2048, 4096, 8192)
AnyPlacement = TypeVar("AnyPlacement", bound=Placement)


@dataclass(frozen=True)
class Needs:
    """What a shape must hold, so that the same tokens are trained."""

    longest: int
    is_cut: bool = False
    """Whether the shape is what cuts examples to that length, so that more room would change them."""

    @classmethod
    def of(cls, placement: Placement, examples: Examples) -> "Needs":
        room = placement.format.example_tokens
        is_cut = bool((examples.limits.needed(*examples.uncut)[examples.was_cut] > room).any())
        return cls(room if is_cut else examples.longest_row(), is_cut)


def holding(placement: AnyPlacement, needs: Needs) -> list[AnyPlacement]:
    """The job in each shape that is worth trying, shortest row first."""
    tokens = needs.longest + placement.format.spare_tokens
    one_row = tokens if needs.is_cut else tokens + -tokens % TILE_HEIGHT
    lengths = {one_row, *(length for length in ROW_LENGTHS if length >= tokens)}
    if not placement.cannot_chain_rows:
        lengths |= {length for length in CHAINED_ROW_LENGTHS if length * MAX_CONTEXT_ROWS >= tokens}
    lengths = {length for length in lengths if length <= MAX_BATCH_TOKENS and not (needs.is_cut and tokens % length)}
    return [placement.with_rows(length, needs.longest) for length in sorted(lengths)]


def fitted(placement: AnyPlacement) -> AnyPlacement | None:
    """With the layout that `train` would choose, and gradient checkpointing only if it takes that."""
    return placement.laid_out() or placement.with_train(gradient_checkpointing=True).laid_out()


def fastest(placement: AnyPlacement, needs: Needs, demand: Demand) -> AnyPlacement | None:
    """None if no shape fits."""
    fitting = filter(None, map(fitted, holding(placement, needs)))
    return min(fitting, key=lambda one: duration(one, demand), default=None)


def duration(placement: Placement, demand: Demand) -> float:
    """For comparing: seconds at the chip's rates or, for a device with none listed, matmul FLOPs."""
    work, rates = count_work(placement, demand), placement.rates
    return sum(least_seconds(work, rates).values() if rates else (cost.flops for cost in work.values()))


def overrides(before: Placement, after: Placement) -> list[str]:
    """What makes one job of the other."""
    old, new = before.job, after.job
    rows, tokens = new.shape
    changes = {
        f"shape=[{rows},{tokens}]": new.shape != old.shape,
        f"context={new.context or tokens}": new.context != old.context,
        f"dataset.answers={new.dataset.answers}": new.dataset.answers != old.dataset.answers,
        "train.gradient_checkpointing=true": new.train.gradient_checkpointing != old.train.gradient_checkpointing,
    }
    return [override for override, differs in changes.items() if differs]


def with_room(placement: AnyPlacement, longest: int, answers: int) -> AnyPlacement:
    """Large enough for an example of `longest` tokens and one of `answers`. Fixed shapes cannot grow, and refuse."""
    format, grown = placement.format, placement.with_answers(answers)
    if longest > grown.format.example_tokens:
        tokens = longest + grown.format.spare_tokens
        can_chain = not grown.cannot_chain_rows and tokens <= MAX_CONTEXT_ROWS * format.tokens
        grown = grown.with_rows(format.tokens if can_chain else tokens + -tokens % TILE_HEIGHT, longest, format.rows)
    if grown is placement or not (placement.has_fixed_shapes or grown.problem):
        return grown
    is_longer, lacks = longest > format.example_tokens, []
    if is_longer:
        lacks.append(f"an example has {longest} tokens, and a batch holds {format.example_tokens}")
    if answers > format.answers:
        lacks.append(f"a ranking has {answers} answers, and a batch holds {format.answers}")
    key = "shape" if is_longer else "dataset.answers"
    # The job's own rows if they will do, and otherwise the longest that fit.
    others = [one for one in holding(grown, Needs(longest)) if one.format.tokens < grown.format.tokens * format.rows]
    if found := next(filter(None, map(fitted, [grown, *reversed(others)])), None):
        raise Refused(f"{key}: {', and '.join(lacks)}. Add {' '.join(overrides(placement, found))} to train it whole.")
    limit = "dataset.max_length" if is_longer else "dataset.answers"
    raise Refused(f"{key}: {', and '.join(lacks)}. {grown.problem} Use larger devices, or cut it with {limit}.")
