"""Run a command on its ranks: in this process, under torchrun, or in processes of our own."""

import gc
import os
import pkgutil
import shlex
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from neuron_po import console
from neuron_po.backends.layout import worlds
from neuron_po.backends.selection import choose_backend, keep_libraries_off_xla
from neuron_po.distributed.mesh import is_a_rank
from neuron_po.distributed.spawning import spawn
from neuron_po.job import Job, load_job

if TYPE_CHECKING:
    from neuron_po.distributed.ranks import Ranks
    from neuron_po.learner.open import Model

OnRanks = Callable[..., dict[str, Any]]

# The arguments that may hold a caller's data, and the job keys that they stand for.
_DATA_KEYS = {"train_dataset": "dataset.train", "eval_dataset": "dataset.eval"}

# XLA and torch.compile take their settings once a process. The command line has a process to spare; a caller does not.
process_is_ours = False


def claim_process() -> None:
    global process_is_ours
    process_is_ours = True
    console.quiet_libraries()
    keep_libraries_off_xla()
    # Importing torch and transformers makes millions of objects, and the default would scan them again and again.
    gc.set_threshold(200_000)


def launch(function: OnRanks, job: Job, /, **arguments: Any) -> dict[str, Any]:
    """Call `function(job, ranks, **arguments)` on every rank, and return the first rank's result.

    The arguments are JSON, a caller's data, or functions from JSON to JSON, which always run in this process.
    """
    if not is_a_rank():
        choice = choose_backend(job)
        world = worlds(job, choice)[0].world
        if world > 1 or (choice.compiles and not process_is_ours):
            return launch_apart(function, job, arguments, world, {})
    return _run_here(function, job, arguments)


def launch_on(model: "Model", function: OnRanks, /, **arguments: Any) -> dict[str, Any]:
    """Call `function(model, ranks, **arguments)` on every rank of an opened model.

    A compiler takes its settings once a process, and a command may need it for several models, so it runs apart.
    """
    job, choice = model.job, choose_backend(model.job)
    world = worlds(job, choice)[0].world
    if is_a_rank() or (world == 1 and not choice.compiles):
        return _run_here(lambda _, ranks: function(model, ranks, **arguments), job, {})
    request = {"target": _name_of(function), "model": model.arguments(), "arguments": arguments}
    return launch_apart(_run_on_model, job, request, world, {})


def _run_on_model(job: Job, ranks: "Ranks", target: str, model: dict[str, Any], arguments: dict[str, Any]) -> Any:
    from neuron_po.learner.open import Model

    return pkgutil.resolve_name(target)(Model.reopened(job, **model), ranks, **arguments)


def _name_of(function: OnRanks) -> str:
    return f"{function.__module__}:{function.__name__}"


def launch_apart(
    function: OnRanks, job: Job, arguments: dict[str, Any], world: int, variables: Mapping[str, str]
) -> dict[str, Any]:
    """In new processes, whose environment also has `variables`."""
    from neuron_po.data.sources.snapshots import write_snapshot

    arguments = dict(arguments)
    with tempfile.TemporaryDirectory(prefix="neuron-po-") as folder:
        snapshots = {}
        for name, key in _DATA_KEYS.items():
            data = arguments.pop(name, None)
            if isinstance(data, str | os.PathLike):
                arguments[name] = os.fspath(data)
            elif data is not None:
                snapshots[name] = str(write_snapshot(data, Path(folder, name), key).path)
        request = {
            "function": _name_of(function),
            "job": job.given(),
            "arguments": arguments,
            "snapshots": snapshots,
        }
        return spawn(f"{__name__}:{_run_spawned.__name__}", request, world, variables)


def _run_spawned(
    function: str, job: dict[str, Any], arguments: dict[str, Any], snapshots: dict[str, str]
) -> dict[str, Any]:
    claim_process()
    from neuron_po.data.sources.snapshots import Snapshot

    data = {name: Snapshot(Path(path)) for name, path in snapshots.items()}
    return _run_here(pkgutil.resolve_name(function), load_job(job), arguments | data)


def _run_here(function: OnRanks, job: Job, arguments: dict[str, Any]) -> dict[str, Any]:
    from neuron_po.distributed.ranks import Ranks

    ranks = Ranks()
    with ranks.together():
        if choose_backend(job).name == "xla":
            keep_libraries_off_xla()
        return function(job, ranks, **arguments)


def command_line() -> str | None:
    """The command that resumes this run. None in a caller's process."""
    if not process_is_ours:
        return None
    start = ["neuron-po"]
    if is_a_rank():
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        nodes = int(os.environ["WORLD_SIZE"]) // per_node
        several_nodes = [f"--nnodes={nodes}"] if nodes > 1 else []
        start = ["torchrun", *several_nodes, f"--nproc_per_node={per_node}", "-m", "neuron_po"]
    return shlex.join(start + [word for word in sys.argv[1:] if word != "--overwrite"])
