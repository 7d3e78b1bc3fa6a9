"""The job file: its schema, loading, overrides and the Foundry import. Imports nothing heavy."""

from neuron_po.job.loading import JobLike, load_job
from neuron_po.job.schema import Job

__all__ = ["Job", "JobLike", "load_job"]
