"""Other tools' configs."""

from neuron_po.job import JobLike, Overrides
from neuron_po.job.loading import convert_job


def convert(config: JobLike, *, overrides: Overrides = ()) -> str:
    """The job, as YAML, that a config of TRL, Axolotl, LLaMA-Factory or Foundry stands for.

    A comment names each key that was changed or left out.
    """
    return convert_job(config, overrides)
