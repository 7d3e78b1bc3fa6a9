"""`precompile`: fill the compile cache from the job alone."""

from typing import Any

from neuron_po.job import JobLike, Overrides, load_job
from neuron_po.learner.launch import launch
from neuron_po.learner.process import as_guest
from neuron_po.runs.s3.fetching import local_inputs


def precompile(job: JobLike, *, overrides: Overrides = (), push: bool = False) -> dict[str, Any]:
    """Fill the compile cache. Needs no data and no weights."""
    loaded = local_inputs(load_job(job, overrides), weights=False, data=False)
    with as_guest():
        from neuron_po.learner.precompile import fill_cache

        return launch(fill_cache, loaded, push=push)
