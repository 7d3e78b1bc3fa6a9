"""TensorBoard, Weights & Biases and MLflow, through their own clients. A tracker that fails is dropped."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from neuron_po import console
from neuron_po.errors import Refused, first_line
from neuron_po.job import Job

Log = Callable[[dict[str, float], int], None]


def _settings(job: Job) -> dict[str, Any]:
    return {"type": job.type, "loss": "+".join(job.losses)} | job.train.model_dump(exclude={"report_to"})


@contextmanager
def _tensorboard(job: Job, folder: Path, run_id: str, step: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    # Steps that a killed run logged after its last checkpoint are taken again.
    with SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1) as writer:
        yield log


@contextmanager
def _wandb(job: Job, folder: Path, run_id: str, step: int) -> Iterator[Log]:
    import wandb

    with wandb.init(
        project=os.environ.get("WANDB_PROJECT", "neuron-po"),
        name=folder.name,
        id=os.environ.get("WANDB_RUN_ID", run_id),
        resume=None if "WANDB_RESUME" in os.environ else "allow",
        dir=folder,
        config=_settings(job),
    ) as run:
        yield lambda values, step: run.log(values, step=step)


@contextmanager
def _mlflow(job: Job, folder: Path, run_id: str, step: int) -> Iterator[Log]:
    import mlflow

    # MLflow makes its own ids, so the run is found again by a tag.
    earlier = mlflow.search_runs(filter_string=f"tags.neuron_po_run = '{run_id}'", output_format="list")
    with mlflow.start_run(
        run_id=earlier[0].info.run_id if earlier else None,
        run_name=folder.name,
        tags={"neuron_po_run": run_id},
        nested=mlflow.active_run() is not None,
    ):
        # A parameter cannot be changed once it is logged.
        if not earlier:
            mlflow.log_params(_settings(job))
        yield lambda values, step: mlflow.log_metrics(values, step=step)


_CLIENTS = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}


def require_clients(job: Job) -> None:
    for name in job.train.report_to:
        if name in _CLIENTS and find_spec(name) is None:
            raise Refused(f"train.report_to: {name} is not installed. Install the `{name}` extra.")


@contextmanager
def tracking(job: Job, step: int, run_id: str) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a function that sends a log entry to every tracker that still works. `step` is where the run stands."""
    logs: dict[str, Log] = {}

    @contextmanager
    def guarded(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever a tracker does, the run goes on
            logs.pop(name, None)
            console.warn(f"{name} failed, and gets no more metrics: {first_line(error)}")

    def send(entry: dict[str, Any]) -> None:
        values = {
            f"eval/{key[5:]}" if key.startswith("eval_") else f"train/{key}": entry[key]
            for key in entry.keys() - {"step"}
        }
        for name, log in list(logs.items()):
            with guarded(name):
                log(values, entry["step"])

    stacks = {name: ExitStack() for name in job.train.report_to if name in _CLIENTS}
    for name, stack in stacks.items():
        with guarded(name):
            logs[name] = stack.enter_context(_CLIENTS[name](job, Path(job.output_dir), run_id, step))
    try:
        yield send
    finally:
        for name, stack in stacks.items():
            with guarded(name):
                stack.close()
