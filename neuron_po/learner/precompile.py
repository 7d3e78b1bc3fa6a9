"""`precompile`: fill the cache from the job alone, with no data and no weights."""

from collections.abc import Callable
from typing import Any

from neuron_po import console
from neuron_po.cache import sharing
from neuron_po.distributed.ranks import Ranks
from neuron_po.engine.engine import Engine
from neuron_po.engine.sampler import warm_up
from neuron_po.errors import Refused
from neuron_po.job import Job
from neuron_po.learner.graphs import Graphs
from neuron_po.planning.setup import Setup, prepare


def fill_cache(
    job: Job, ranks: Ranks, push: bool = False, reward_models: Callable[[Setup], list[Setup]] = lambda _: []
) -> dict[str, Any]:
    """The graphs of `reward_models` join the policy's entry. Its key omits them, so the run opens without them."""
    if push and not job.cache_remote:
        raise Refused("--push needs cache_remote: a folder, s3://bucket/prefix or hf://owner/repo.")
    setup = prepare(job)
    graphs = Graphs(setup, ranks)
    graphs.require_writable()
    console.say(f"Compile cache: {graphs.state}")
    scorers = reward_models(setup) if graphs.key else []
    if not graphs.hit or scorers:
        with graphs.device(extracting=True) as backend:
            for model_spec in filter(None, (setup.reference, setup.model_spec)):
                warm_up(Engine(setup.spec(model_spec, trains=model_spec is setup.model_spec), backend, None))
            for scorer in scorers:
                warm_up(Engine(scorer.spec(scorer.model_spec, trains=False), backend, None))
            graphs.settle()
    if push and job.cache_remote and graphs.key and ranks.is_main:
        sharing.push(graphs.registry, job.cache_remote, graphs.key)
    return {"key": graphs.key, "graphs": len(graphs.names), "compiled": graphs.compiled, "names": graphs.names}
