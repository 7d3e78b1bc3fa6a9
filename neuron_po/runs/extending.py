"""A run can be made longer if a longer run would have taken the same steps so far."""

import math
import shlex

from neuron_po import console
from neuron_po.errors import Refused
from neuron_po.runs.folder import RunFolder
from neuron_po.runs.starting import Start
from neuron_po.runs.view import JOB, RunView
from neuron_po.storage.bucket import is_url

_LENGTH_KEYS = {"train.num_train_epochs", "train.max_steps"}
_WARMUP_KEYS = {"train.warmup_ratio", "train.warmup_steps"}


def extends(start: Start, changed: set[str], steps: int, steps_per_epoch: int, folder: RunFolder) -> bool:
    """Whether the job only asks for more steps than the run has. Refused if the run cannot take them."""
    record, now = start.previous, start.job.train
    if record is None or not changed & _LENGTH_KEYS or changed - _LENGTH_KEYS - _WARMUP_KEYS:
        return False
    then = now.model_copy(update={key.removeprefix("train."): record.identity[key] for key in changed})
    planned = then.max_steps or math.ceil(then.num_train_epochs * steps_per_epoch)
    if steps <= planned:
        return False
    chooses = now.load_best_model_at_end or now.early_stopping_patience
    if not now.lr_scheduler_type.startswith("constant"):
        obstacle = f"its {now.lr_scheduler_type} schedule was laid out for {planned} steps"
    elif now.warmup(steps) != then.warmup(planned):
        obstacle = (
            f"its warm-up would change, unless you add train.warmup_ratio=0 train.warmup_steps={then.warmup(planned)}"
        )
    elif chooses and now.intervals(steps, steps_per_epoch).eval != now.intervals(planned, steps_per_epoch).eval:
        obstacle = "it chooses among evaluations, which would fall on other steps"
    elif record.finished and RunView.read(folder.path).state["global_step"] < planned:
        obstacle = "it stopped early, as its held-out loss no longer fell"
    else:
        console.say(f"The run is extended from {planned} steps to {steps}.")
        return True
    location = start.job.output_dir.rstrip("/")
    job = "JOB" if is_url(location) or start.job.dataset.train is None else f"{location}/{JOB}"
    words = [job, f"adapter={location}", f"output_dir={location}-continued", f"train.max_steps={steps - planned}"]
    state, first = ("finished", "") if record.finished else ("stopped", " once it is finished")
    raise Refused(
        f"{location} holds a {state} run that cannot be made longer: {obstacle}.\n"
        f"To train on from its adapter{first}: neuron-po train {shlex.join(words)}"
    )
