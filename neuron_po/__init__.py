"""LoRA preference tuning on packed fixed shapes, for AWS Trainium."""

from typing import TYPE_CHECKING, Any

from neuron_po.commands.arguments import TrainResult
from neuron_po.commands.cache import cache_list, cache_prune, cache_pull, cache_push, cache_show, cache_verify
from neuron_po.commands.convert import convert
from neuron_po.commands.doctor import doctor
from neuron_po.commands.estimate import estimate
from neuron_po.commands.evaluate import evaluate
from neuron_po.commands.export import export
from neuron_po.commands.generate import generate
from neuron_po.commands.plan import plan
from neuron_po.commands.precompile import precompile
from neuron_po.commands.rank import rank
from neuron_po.commands.report import report
from neuron_po.commands.sample import sample
from neuron_po.commands.schema import job_schema
from neuron_po.commands.score import score
from neuron_po.commands.sweep import sweep
from neuron_po.commands.train import train
from neuron_po.errors import Interrupted, NeuronPoError, Refused, RunFailed
from neuron_po.job import Job, load_job
from neuron_po.objectives.answers import Answers
from neuron_po.training.callbacks import Event
from neuron_po.version import __version__

if TYPE_CHECKING:
    from neuron_po.learner.learner import Learner

__all__ = [
    "Answers",
    "Event",
    "Interrupted",
    "Job",
    "Learner",
    "NeuronPoError",
    "Refused",
    "RunFailed",
    "TrainResult",
    "__version__",
    "cache_list",
    "cache_prune",
    "cache_pull",
    "cache_push",
    "cache_show",
    "cache_verify",
    "convert",
    "doctor",
    "estimate",
    "evaluate",
    "export",
    "generate",
    "job_schema",
    "load_job",
    "plan",
    "precompile",
    "rank",
    "report",
    "sample",
    "score",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    """`Learner` brings torch with it, which the command line can often do without."""
    if name != "Learner":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from neuron_po.learner.process import as_guest

    with as_guest():
        from neuron_po.learner.learner import Learner
    return Learner
