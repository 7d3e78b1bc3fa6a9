"""What each machine of a submitted job does: precompile, then train, sweep or resume without compiling."""

import resource
from collections.abc import Callable, Sequence
from typing import Any

from neuron_po import console
from neuron_po.backends.selection import choose_backend
from neuron_po.commands.precompile import precompile
from neuron_po.commands.sweep import sweep
from neuron_po.commands.train import train
from neuron_po.distributed.nodes import Node
from neuron_po.distributed.spawning import Launcher
from neuron_po.errors import RunFailed
from neuron_po.job import Job, JobLike
from neuron_po.reports import sweep_view
from neuron_po.sweeping.grid import grid_of, trial_jobs

OnLog = Callable[[dict[str, float]], None]

EFA_VARIABLES = {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1", "FI_EFA_FORK_SAFE": "1"}
OPEN_FILES = 65535


def run_job(
    job: Job, node: Node, vary: Sequence[str] = (), push: bool = False, on_log: OnLog | None = None
) -> str | None:
    """Train or, with `vary`, sweep. Returns the run, or the best trial, on the first node."""
    console.quiet_libraries()
    compiled = trial_jobs(job, grid_of(vary))[0] if vary else job
    precompiling: dict[str, Any] = {"job": compiled.given(), "push": push}
    training: dict[str, Any] = {"job": job.given(), "vary": list(vary), "on_log": on_log}
    if node.count == 1:
        _precompile(**precompiling)
        return _train(**training)
    # AWS's collectives open a socket for each pair of ranks.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(OPEN_FILES, hard)), hard))
    per_node = choose_backend(job).devices or 1
    with Launcher(node) as launcher:
        launcher.run(f"{__name__}:{_precompile.__name__}", precompiling, per_node, {})
        return launcher.run(f"{__name__}:{_train.__name__}", training, per_node, {})


def _precompile(job: JobLike, push: bool) -> None:
    precompile(job, push=push)


def _train(job: JobLike, vary: list[str], on_log: OnLog | None) -> str:
    if not vary:
        return str(train(job, require_cache=True, on_log=on_log).output_dir)
    result = sweep(job, vary=vary, require_cache=True)
    sweep_view.print_result(result)
    if result["best"] is None:
        raise RunFailed("Every trial of the sweep is damaged, so there is no best one.")
    return result["best"]
