"""`schema`: the job file's JSON Schema."""

from typing import Any

from neuron_po.job import Job


def job_schema() -> dict[str, Any]:
    """The job file's JSON Schema, for editors."""
    return Job.model_json_schema()
