"""The entry point of a SageMaker training job: precompile, train or resume, and leave the model where it is collected.

The hyperparameters are the job's dotted keys, or overrides of the file that the hyperparameter `job` names.
The hyperparameter `vary`, a list of KEY=A,B,C, makes it a sweep, whose best trial is exported.
"""

import json
import os
import shutil
import sys
import traceback
from pathlib import Path
from typing import Any

from neuron_po.cloud.node import EFA_VARIABLES, run_job
from neuron_po.commands.export import export
from neuron_po.distributed.nodes import Node
from neuron_po.errors import Interrupted, Refused, explain
from neuron_po.job import Job, load_job
from neuron_po.runs.folder import REPORT, RunFolder

DATA_CHANNELS = {"train": "train", "training": "train", "eval": "eval", "validation": "eval"}
FOLDER_CHANNELS = ("model", "adapter")


def folder(variable: str) -> Path:
    return Path(os.environ[variable])


def read_job() -> Job:
    settings: dict[str, Any] = json.loads(os.environ["SM_HPS"])
    if "output_dir" in settings:
        raise Refused("output_dir: on SageMaker a run lives in the checkpoint folder; remove it.")
    source = settings.pop("job", {})
    settings.pop("vary", None)
    for channel in json.loads(os.environ["SM_CHANNELS"]):
        path = folder(f"SM_CHANNEL_{channel.upper()}")
        if channel in FOLDER_CHANNELS:
            settings[channel] = str(path)
        elif channel in DATA_CHANNELS:
            key = f"dataset.{DATA_CHANNELS[channel]}"
            settings[key] = str(data_in(path, settings.get(key)))
        else:
            known = ", ".join([*DATA_CHANNELS, *FOLDER_CHANNELS])
            raise Refused(f"Nothing would read the channel {channel}. The channels are {known}.")
    # SageMaker mirrors this folder to S3, and fills it again when a spot job restarts. All hosts share one prefix.
    checkpoints = folder("SM_MODEL_DIR").parent / "checkpoints"
    settings.setdefault("cache_dir", str(checkpoints / "cache" / os.environ["SM_CURRENT_HOST"]))
    return load_job(source, settings | {"output_dir": str(checkpoints / "run")})


def data_in(channel: Path, named: object) -> Path:
    """A channel is all that starts with a prefix, so beside the file that the job names there may be others."""
    if isinstance(named, str) and not named.endswith("/") and (file := channel / Path(named).name).is_file():
        return file
    entries = list(channel.iterdir())
    return entries[0] if len(entries) == 1 else channel


def print_metrics(entry: dict[str, float]) -> None:
    print("metrics:", *(f"{name}={value:.8g};" for name, value in entry.items()), flush=True)


def this_node() -> Node:
    hosts = sorted(json.loads(os.environ["SM_HOSTS"]))
    return Node(
        hosts.index(os.environ["SM_CURRENT_HOST"]), len(hosts), hosts[0], int(os.environ.get("MASTER_PORT", 7777))
    )


def run() -> None:
    job, node = read_job(), this_node()
    vary = json.loads(os.environ["SM_HPS"]).get("vary", ())
    if node.index == 0:
        # SageMaker mirrors files in no set order, so a checkpoint may have arrived without the list that names it.
        for run_folder in Path(job.output_dir).glob("trial-*/") if vary else [Path(job.output_dir)]:
            RunFolder(run_folder).claim_outputs()
    if node.count > 1:
        interfaces = dict.fromkeys(
            ("GLOO_SOCKET_IFNAME", "CCOM_SOCKET_IFNAME"), os.environ["SM_NETWORK_INTERFACE_NAME"]
        )
        os.environ.update(interfaces | EFA_VARIABLES | dict(os.environ))
    if trained := run_job(job, node, vary, on_log=print_metrics):
        export(trained, to=folder("SM_MODEL_DIR"), overrides={"packaging": job.packaging})
        folder("SM_OUTPUT_DATA_DIR").mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(trained, REPORT), folder("SM_OUTPUT_DATA_DIR"))


def main() -> None:
    try:
        run()
    except Exception as error:
        known = explain(error)
        print(known or traceback.format_exc(), file=sys.stderr)
        if not isinstance(known, Interrupted):
            # Its first 1,024 characters are the job's FailureReason.
            (folder("SM_OUTPUT_DIR") / "failure").write_text(str(known or repr(error)), encoding="utf-8")
        sys.exit(known.exit_status if known else 1)
