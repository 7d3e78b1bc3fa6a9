"""What each machine of a submitted job does: precompile, then train or resume without compiling."""

import resource
from collections.abc import Callable, Mapping
from typing import Any

from neuron_po.backends.selection import choose_backend
from neuron_po.commands.precompile import precompile
from neuron_po.commands.train import train
from neuron_po.distributed.nodes import Node
from neuron_po.distributed.spawning import Launcher
from neuron_po.job import Job, JobLike

OnLog = Callable[[dict[str, float]], None]

EFA_VARIABLES = {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1", "FI_EFA_FORK_SAFE": "1"}
OPEN_FILES = 65535


def precompile_and_train(job: Job, node: Node, push: bool = False, on_log: OnLog | None = None) -> None:
    if node.count == 1:
        _precompile(job, push)
        _train(job, on_log)
        return
    # AWS's collectives open a socket for each pair of ranks.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(OPEN_FILES, hard)), hard))
    per_node = choose_backend(job).devices or 1
    phases: Mapping[str, dict[str, Any]] = {"_precompile": {"push": push}, "_train": {"on_log": on_log}}
    with Launcher(node) as launcher:
        for name, arguments in phases.items():
            launcher.run(f"{__name__}:{name}", arguments | {"job": job.given()}, per_node, {"USE_TORCH_XLA": "0"})


def _precompile(job: JobLike, push: bool) -> None:
    precompile(job, push=push)


def _train(job: JobLike, on_log: OnLog | None) -> None:
    train(job, require_cache=True, on_log=on_log)
