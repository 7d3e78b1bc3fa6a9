"""`precompile`: fill the compile cache from the job alone."""

from typing import TYPE_CHECKING, Any

from neuron_po.job import Job, JobLike, Overrides, load_job
from neuron_po.job.loading import in_the_configs_words
from neuron_po.learner.launch import launch
from neuron_po.learner.process import as_guest
from neuron_po.rewards import engine_models
from neuron_po.runs.s3.fetching import local_inputs

if TYPE_CHECKING:
    from neuron_po.distributed.ranks import Ranks
    from neuron_po.planning.setup import Setup


def precompile(job: JobLike, *, overrides: Overrides = (), push: bool = False) -> dict[str, Any]:
    """Fill the compile cache. Needs no data and no weights."""
    loaded = local_inputs(load_job(job, overrides), weights=False, data=False)
    with as_guest(), in_the_configs_words(job, overrides):
        return launch(_fill_cache, loaded, push=push)


def _fill_cache(job: Job, ranks: "Ranks", push: bool) -> dict[str, Any]:
    from neuron_po.learner.precompile import fill_cache

    def reward_models(policy: "Setup") -> list["Setup"]:
        return [model.setup for model in engine_models(job.reward or [], policy=policy).values()]

    return fill_cache(job, ranks, push, reward_models)
