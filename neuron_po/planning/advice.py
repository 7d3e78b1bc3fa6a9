"""The settings that would speed up a job on fixed shapes the most."""

from dataclasses import replace

from neuron_po.data.schedule import Schedule
from neuron_po.planning.demand import Demand
from neuron_po.planning.placement import Placement
from neuron_po.planning.shapes import Needs, duration, fastest, overrides

# A shape changes nothing but the speed, so a smaller gain is worth a word.
WORTH_ADVISING, SHAPE_WORTH_ADVISING = 1.1, 1.02
EXAMPLES_COMPARED = 512


def advice(placement: Placement, schedule: Schedule) -> str | None:
    """The fastest shape that trains the same tokens; and packing or a larger step, where that saves much."""
    if not placement.has_fixed_shapes:
        return None
    demand = Demand.for_comparing(schedule, EXAMPLES_COMPARED)
    now, gains = duration(placement, demand), {}
    if best := fastest(placement, Needs.of(placement, schedule.examples), demand):
        gains[" ".join(overrides(placement, best))] = now / duration(best, demand), SHAPE_WORTH_ADVISING
    others = {}
    if not placement.job.packing:
        packed = replace(placement, job=placement.job.model_copy(update={"packing": True}))
        others["packing=true"] = now / duration(packed, demand)
    for times in (2, 4):
        if len(demand.train.groups) >= times:
            larger = duration(placement, demand.with_steps_joined(times))
            others[f"train.batch_size={times * schedule.settings.batch_size}"] = now / larger
    if other := max(others, key=others.__getitem__, default=None):
        gains[other] = others[other], WORTH_ADVISING
    worthwhile = sorted(((gain, words) for words, (gain, least) in gains.items() if gain >= least), reverse=True)
    lines = [f"{words} would need {gain:.3g} times less work" for gain, words in worthwhile]
    return f"{', and '.join(lines)}." if lines else None
