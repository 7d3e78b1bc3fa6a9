"""The search for a shape: which rows hold a job's examples and fit its devices, and which of those is the fastest."""

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from neuron_po.data.examples import Examples
from neuron_po.errors import Refused
from neuron_po.job.data import MAX_ANSWERS
from neuron_po.job.schema import MAX_BATCH_TOKENS, MAX_CONTEXT_ROWS
from neuron_po.planning.cost import TILE_HEIGHT
from neuron_po.planning.demand import Demand
from neuron_po.planning.placement import Placement
from neuron_po.planning.work import count_work, least_seconds, measure_fill

ROW_LENGTHS = (*range(128, 4096, 128), 4096, 6144, 8192)
CHAINED_ROW_LENGTHS = (128, 256, 512, 1024, 2048, 4096, 8192)
# All shapes are compared on a few steps, and so many of the best on the whole sample.
FINALISTS = 6
AnyPlacement = TypeVar("AnyPlacement", bound=Placement)


@dataclass(frozen=True)
class Needs:
    """What a shape must hold, so that the same tokens are trained."""

    longest: int
    is_cut: bool = False
    """Whether the shape is what cuts examples to that length, so that more room would change them."""
    scored: int = 0
    """The most answer tokens in one example; 0 where answers are yet to be sampled."""

    @classmethod
    def of(cls, placement: Placement, examples: Examples) -> "Needs":
        room, limits = placement.format.example_tokens, examples.limits
        is_cut = limits.cuts_to_row and bool((limits.needed(*examples.uncut)[examples.was_cut] > room).any())
        scored = examples.answers[np.concatenate([examples.train, examples.eval])].sum(1).max()
        return cls(room if is_cut else examples.longest_row(), is_cut, 0 if examples.prompts_only else int(scored))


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
    fitting, first_steps = filter(None, map(fitted, holding(placement, needs))), demand.first_steps_only()
    finalists = sorted(fitting, key=lambda one: duration(one, first_steps))[:FINALISTS]
    timed = [found for one in finalists for found in _with_smaller_heads(one, needs, demand)]
    return min(timed, key=lambda found: found[0])[1] if timed else None


def _with_smaller_heads(placement: AnyPlacement, needs: Needs, demand: Demand) -> list[tuple[float, AnyPlacement]]:
    """Durations: as it is, and with `scored_tokens` from the rows' mean upwards, for as long as that gains."""
    timed, format = [(duration(placement, demand), placement)], placement.format
    if not needs.scored or format.context_rows > 1 or format.kind != "trees" or placement.model_spec.reward:
        return timed
    fill = measure_fill(placement, demand.first_steps_only().train)
    least = max(needs.scored, math.ceil(fill.scored / fill.batches))
    for scored in range(least + -least % TILE_HEIGHT, format.tokens, TILE_HEIGHT):
        smaller = placement.with_scored_tokens(scored)
        timed.append((duration(smaller, demand), smaller))
        if len(timed) > 2 and timed[-1][0] > timed[-2][0]:
            break
    return timed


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
        f"scored_tokens={new.scored_tokens or 'null'}": new.scored_tokens != old.scored_tokens,
        f"dataset.answers={new.dataset.answers}": new.dataset.answers != old.dataset.answers,
        "train.gradient_checkpointing=true": new.train.gradient_checkpointing != old.train.gradient_checkpointing,
    }
    return [override for override, differs in changes.items() if differs]


def with_room(placement: AnyPlacement, longest: int, answers: int, scored: int = 0) -> AnyPlacement:
    """Large enough for the most tokens, answers and scored tokens in an example. Fixed shapes refuse to grow."""
    require_answers_fit(placement, answers)
    format, grown = placement.format, placement.with_answers(answers)
    if longest > grown.format.example_tokens:
        tokens = longest + grown.format.spare_tokens
        can_chain = not grown.cannot_chain_rows and tokens <= MAX_CONTEXT_ROWS * format.tokens
        grown = grown.with_rows(format.tokens if can_chain else tokens + -tokens % TILE_HEIGHT, longest, format.rows)
    if placement.has_fixed_shapes and grown is placement and scored > (format.scored_tokens or scored):
        raise Refused(
            f"scored_tokens: an example's answers have {scored} tokens. "
            f"Add scored_tokens={min(scored + -scored % TILE_HEIGHT, format.tokens)}."
        )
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


def require_answers_fit(placement: Placement, answers: int) -> None:
    if placement.has_fixed_shapes and answers > MAX_ANSWERS:
        raise Refused(
            f"dataset.answers: a ranking has {answers} answers, and a compiled graph holds at most {MAX_ANSWERS}. "
            f"Add dataset.answers={MAX_ANSWERS} to keep the best, the worst and an even spread between."
        )
