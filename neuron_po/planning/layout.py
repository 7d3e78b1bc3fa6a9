"""Choose a layout of ranks that fits the job, or say what would fit."""

import copy
from collections.abc import Iterator
from dataclasses import replace

from neuron_po.backends.layout import worlds
from neuron_po.distributed.mesh import Layout
from neuron_po.errors import Refused
from neuron_po.model.describe.quantization import choose
from neuron_po.planning.placement import Placement
from neuron_po.planning.shapes import Needs, fitted, holding, overrides


def choose_layout(placement: Placement) -> Layout:
    candidates = [replace(placement, layout=world) for world in worlds(placement.job, placement.choice)]
    if found := next(filter(None, (one.laid_out() for one in candidates)), None):
        return found.layout
    tried = most_sharded(candidates[-1])
    # Each remedy is the first of its kind.
    kinds = _checkpointing(tried), _shorter_rows(tried), _more_shards(tried), quantized(tried)
    remedies = "".join(f"\n  {' '.join(words)}" for kind in kinds if (words := next(kind, None)))
    advice = f"Any of these would fit:{remedies}" if remedies else "No setting fits here; use a smaller model."
    raise Refused(f"{tried.problem} {advice}")


def most_sharded(placement: Placement) -> Placement:
    """On its ranks, as far as the job allows."""
    asked = placement.job.tensor_parallel_size
    sizes = placement.tensor_sizes(proven=asked == "auto")
    if asked == "auto" or asked in sizes:
        return placement.sharded(sizes[-1] if asked == "auto" else asked)
    if whole := [model.config.model_type for model in placement.models if not model.shardable]:
        raise Refused(f"tensor_parallel_size: {whole[0]} models run unsharded only. Set it to 1.")
    allowed = ", ".join(map(str, sizes))
    raise Refused(f"tensor_parallel_size: {placement.layout.world} process(es) can run {allowed}, not {asked}.")


def _checkpointing(tried: Placement) -> Iterator[list[str]]:
    if found := fitted(tried):
        yield overrides(tried, found)


def _shorter_rows(tried: Placement) -> Iterator[list[str]]:
    """A job that has set `context` keeps it."""
    format = tried.format
    needs = Needs(format.example_tokens if format.context_rows > 1 else 1)
    for shorter in reversed(holding(tried, needs)):
        if shorter.format.tokens < format.rows * format.tokens and (found := fitted(shorter)):
            yield overrides(tried, found)


def _more_shards(tried: Placement) -> Iterator[list[str]]:
    chip, layout = tried.choice.chip, tried.layout
    places: dict[Layout, list[str]] = {layout: []}
    for count, name in chip.instances.items() if chip else ():
        if count > layout.world:
            places[Layout(count, count)] = [f"world_size={count}", f"(a {name})"]
    for world, where in places.items():
        moved = replace(tried, layout=world)
        for size in moved.tensor_sizes(proven=chip is not None):
            job = tried.job.model_copy(update={"tensor_parallel_size": size})
            if size > layout.tensor and (found := fitted(replace(moved, job=job))):
                yield [*overrides(tried, found), f"tensor_parallel_size={size}", *where]


def quantized(tried: Placement) -> Iterator[list[str]]:
    """int8 first: it is the more exact, and on a chip dequantizing nf4 takes nine times the work."""
    if ((own := tried.model_spec.quantization) and own.saved) or fitted(tried):
        return
    for kind in ("int8", "nf4"):
        model = copy.copy(tried.model_spec)
        model.quantization = choose(model.stock(), model.stock_config, kind)
        if found := fitted(replace(tried, model_spec=model)):
            yield [*overrides(tried, found), f"quantization={kind}"]
