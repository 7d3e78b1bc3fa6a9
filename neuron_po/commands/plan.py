"""`plan`: what would be trained, and what looks wrong with it. No weights and no device."""

from typing import Any

from neuron_po.commands.arguments import held_out_split, require_data
from neuron_po.job import JobLike, Overrides, load_job
from neuron_po.job.loading import in_the_configs_words
from neuron_po.learner.process import as_guest
from neuron_po.rewards import require_sources
from neuron_po.runs.s3.fetching import local_inputs


def plan(
    job: JobLike, train_dataset: Any = None, eval_dataset: Any = None, *, overrides: Overrides = (), show: int = 0
) -> dict[str, Any]:
    """What would be trained, as `plan --json` prints it."""
    loaded = load_job(job, overrides)
    require_data(loaded, train_dataset)
    with as_guest(), in_the_configs_words(job, overrides):
        from neuron_po.planning import summary as planning

        require_sources(loaded.reward)
        held_out = held_out_split(loaded, train_dataset, eval_dataset)
        return planning.plan(local_inputs(loaded, weights=False), train_dataset, held_out, show)
