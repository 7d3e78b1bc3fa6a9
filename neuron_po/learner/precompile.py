"""`precompile`: fill the cache from the job alone, with no data and no weights."""

from typing import Any

from neuron_po import console
from neuron_po.cache import sharing
from neuron_po.distributed.ranks import Ranks
from neuron_po.engine.engine import Engine
from neuron_po.engine.sampler import warm_up
from neuron_po.errors import Refused
from neuron_po.job import Job
from neuron_po.learner.graphs import Graphs
from neuron_po.planning.setup import prepare


def fill_cache(job: Job, ranks: Ranks, push: bool = False) -> dict[str, Any]:
    if push and not job.cache_remote:
        raise Refused("--push needs cache_remote: a folder, s3://bucket/prefix or hf://owner/repo.")
    setup = prepare(job)
    graphs = Graphs(setup, ranks)
    graphs.require_writable()
    console.say(f"Compile cache: {graphs.state}")
    if not graphs.hit:
        with graphs.device(extracting=True) as backend:
            for model_spec in filter(None, (setup.reference, setup.model_spec)):
                warm_up(Engine(setup.spec(model_spec, trains=model_spec is setup.model_spec), backend, None))
            graphs.settle()
    if push and job.cache_remote and graphs.key and ranks.leads:
        sharing.push(graphs.registry, job.cache_remote, graphs.key)
    return {"key": graphs.key, "graphs": len(graphs.names), "compiled": graphs.compiled, "names": graphs.names}
